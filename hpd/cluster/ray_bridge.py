"""The one process that speaks to Ray. It keeps an actor on each node, and offers the daemon a
socket that leads through that actor to the node's agent.

It is a process of its own because Ray takes over signals, and ends a process that has lost its
cluster. The actor is sent to the nodes by value, so a node that lacks hpd can still say so.
"""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import os
import socket
import sys
from typing import Any

from msgspec import msgpack

from hpd.cluster.messages import Offer
from hpd.protocol.errors import Refusal
from hpd.trial import prctl

_LARGEST_READ = 2**22
_POLL = 1.0  # seconds between listings of Ray's nodes
_LONGEST_PAUSE = 15.0
_LACKS_HPD = "the Python that runs Ray there lacks hpd. Install it there, with its `ray` extra"
#: Ray lowers its workers' priority, and trials would inherit that.
_ACTOR_VARIABLES = {"RAY_worker_niceness": "0"}


class Pipe:
    """The actor. It holds nothing that Ray schedules by, so it is never left pending."""

    _writer: asyncio.StreamWriter

    def __init__(self) -> None:
        self._session = -1
        self._agent: asyncio.subprocess.Process | None = None

    async def open(self, session: int) -> None:
        if session < self._session:
            return  # a call that a broken link has held up
        self._session = session
        if self._agent:
            self._writer.close()
            with contextlib.suppress(ProcessLookupError):
                self._agent.kill()
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=_LARGEST_READ)
        self._errors = open(os.memfd_create("errors"), "rb")  # noqa: SIM115
        command = sys.executable, "-P", "-m", "hpd.cluster.agent_server"
        with theirs:
            self._agent = await asyncio.create_subprocess_exec(
                *command, stdin=theirs.fileno(), stdout=self._errors, stderr=self._errors
            )

    async def send(self, session: int, data: bytes) -> None:
        if session == self._session:
            with contextlib.suppress(OSError):
                self._writer.write(data)
                await self._writer.drain()

    async def receive(self, session: int) -> bytes | str:
        """Returns bytes from the agent, or once that has ended, the end of its stderr as text."""
        if session != self._session or self._agent is None:
            return ""
        agent, errors = self._agent, self._errors
        with contextlib.suppress(OSError):
            if data := await self._reader.read(_LARGEST_READ):
                return data
        await agent.wait()
        errors.seek(0)
        return errors.read().decode(errors="replace")[-4000:]


class _Bridge:
    def __init__(self, ray: Any, control: socket.socket) -> None:
        self._ray, self._control = ray, control
        self._actor_class = ray.remote(Pipe)
        self._own = ray.get_runtime_context().get_node_id()
        self._alive: list[str] = []

    async def run(self) -> None:
        tasks: dict[str, asyncio.Task[None]] = {}
        while True:
            nodes = [x for x in await asyncio.to_thread(self._ray.nodes) if x["Alive"]]
            nodes.sort(key=lambda node: node["NodeID"] != self._own)
            if (alive := [node["NodeID"] for node in nodes]) != self._alive:
                self._alive = alive
                _offer(self._control, Offer(alive=alive))
            for id in tasks.keys() - set(alive):
                tasks.pop(id).cancel()
            for node in nodes:
                if node["NodeID"] not in tasks:
                    tasks[node["NodeID"]] = asyncio.create_task(self._serve(node))
                elif tasks[node["NodeID"]].done():
                    tasks[node["NodeID"]].result()
            await asyncio.sleep(_POLL)

    async def _serve(self, node: dict[str, Any]) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        id, host, address = node["NodeID"], node["NodeManagerHostname"], node["NodeManagerAddress"]
        cpus = int(node["Resources"].get("CPU", 0))

        def offer(fault: str | None, *sockets: socket.socket) -> None:
            made = Offer(id, host, address, cpus, id == self._own, fault, self._alive)
            _offer(self._control, made, *sockets)

        if fault := _encryption_fault(address):
            offer(fault)
            return
        actor_class = self._actor_class.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(id, soft=False),
            runtime_env={"env_vars": _ACTOR_VARIABLES},
        )
        actor, pause = None, 0.0
        for session in itertools.count():
            actor, has_opened = actor or actor_class.remote(), False
            try:
                await actor.open.remote(session)
                has_opened = True
                ours, theirs = socket.socketpair()
                with theirs:
                    offer(None, theirs)
                stderr = (await _carry(actor, session, ours)).strip()
            except self._ray.exceptions.RayError as error:
                logging.info("the actor on %s has gone: %s", address, error)
                with contextlib.suppress(self._ray.exceptions.RayError):
                    self._ray.kill(actor)
                actor, stderr = None, ""
            if "\n" in stderr:
                logging.warning("the agent on %s failed: %s", address, stderr)
            if stderr:
                offer(_LACKS_HPD if "No module named" in stderr else stderr.splitlines()[-1])
            pause = min(pause * 2 + 1, _LONGEST_PAUSE) if stderr or not has_opened else 0
            await asyncio.sleep(pause + 0.2)


async def _carry(actor: Any, session: int, connection: socket.socket) -> str:
    """Copies bytes both ways until either end hangs up. Returns the end of the agent's stderr."""
    reader, writer = await asyncio.open_connection(sock=connection, limit=_LARGEST_READ)

    async def outward() -> str:
        while data := await reader.read(_LARGEST_READ):
            await actor.send.remote(session, data)
        return ""

    async def inward() -> str:
        while isinstance(data := await actor.receive.remote(session), bytes):
            writer.write(data)
            await writer.drain()
        return str(data)

    tasks = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with contextlib.suppress(ConnectionError):
            return max(task.result() for task in done)
        return ""
    finally:
        for task in tasks:
            task.cancel()
        writer.close()


def _encryption_fault(host: str) -> str | None:
    """Says why nothing may be sent to this host. With TLS on here, all nodes must have it."""
    if "--trust-network" in sys.argv or os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return None
    if all(ipaddress.ip_address(x[4][0]).is_loopback for x in socket.getaddrinfo(host, None)):
        return None
    return (
        f"Ray's link to {host} is not encrypted, so your environment, tokens included, would cross "
        "the network in the clear. Turn on Ray's TLS, for `ray start` and for `hpd start`, as "
        "docs/cluster.md shows. If you trust the network, add --trust-network"
    )


def _offer(control: socket.socket, offer: Offer, *sockets: socket.socket) -> None:
    socket.send_fds(control, [msgpack.encode(offer)], [sock.fileno() for sock in sockets])


def _connect(address: str) -> Any:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if fault := _encryption_fault(host := host.strip("[]")):
            raise Refusal(fault)
        socket.create_connection((host, int(port)), 10).close()  # Ray would try for many minutes
    import ray

    ray.init(address, namespace="hpd", log_to_driver=False, logging_level=logging.ERROR)
    for node in ray.nodes():
        if node["Alive"] and (fault := _encryption_fault(node["NodeManagerAddress"])):
            raise Refusal(fault)
    return ray


def main() -> None:
    prctl.die_with_parent()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    address, control = sys.argv[1], socket.socket(fileno=0)
    try:
        ray = _connect(address)
    except Refusal as refusal:
        _offer(control, Offer(fault=str(refusal)))
    except Exception as error:
        cause = " ".join(str(error).split())[:500].rstrip(".")
        fault = f"Ray cannot be reached at {address} ({cause}). See `ray status` on this machine"
        _offer(control, Offer(fault=fault))
    else:
        asyncio.run(_Bridge(ray, control).run())


if __name__ == "__main__":
    main()
