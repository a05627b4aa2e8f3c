"""Keeps the bridge to Ray running, and connects each node that it offers to the daemon."""

import contextlib
import logging
import math
import os
import socket
import subprocess
import sys
import time

import anyio
from anyio.abc import TaskGroup, UNIXSocketStream
from msgspec import msgpack
from msgspec.structs import replace

from hpd.agent.runtime_copy import Runtimes
from hpd.cluster import shared_fs
from hpd.cluster.engine_interface import Engine
from hpd.cluster.folder_sync import FolderSync
from hpd.cluster.known_nodes import KnownNodes
from hpd.cluster.messages import Offer, RelayData, RelayOpen, Setup
from hpd.cluster.remote_agent import RemoteAgent
from hpd.model.trial import JOB
from hpd.protocol.daemon_options import Options
from hpd.protocol.home import Home
from hpd.protocol.machine import LOCAL, Hardware
from hpd.protocol.units import parse_duration

log = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = "60s"
_BRIDGE_RESTART_DELAY = 3.0
#: Seconds for which the daemon's start waits for one more node, which may be dead.
_WAIT_FOR_NEXT_NODE = 10.0


class Cluster:
    def __init__(
        self, engine: Engine, home: Home, options: Options, runtimes: Runtimes, tasks: TaskGroup
    ) -> None:
        self.engine, self.known_nodes = engine, KnownNodes(home)
        self.sync = FolderSync(home.studies, LOCAL, is_home=True)
        self.folder_id = shared_fs.daemon_folder_id(home)
        self.timeout = parse_duration(options.node_timeout or _DEFAULT_TIMEOUT)
        #: Why Ray cannot be reached.
        self.fault: str | None = None
        self._home, self._options, self._runtimes, self._tasks = home, options, runtimes, tasks
        self._agents: dict[str, RemoteAgent] = {}
        self._names: dict[str, str] = {}  # by Ray's ids
        self._alive: list[str] | None = None
        self._waits_until = math.inf
        self._cannot_join: set[str] = set()
        #: By relayed connection, the agents of the trial and of its script.
        self._relayed: dict[int, tuple[RemoteAgent, RemoteAgent]] = {}

    def node(self, name: str) -> RemoteAgent:
        if name not in self._agents:
            self._agents[name] = RemoteAgent(name, self, self._tasks)
            self.engine.attach(name, self._agents[name])
        return self._agents[name]

    def expected(self) -> dict[str, Hardware]:
        return self.known_nodes.expected() if self._options.ray else {}

    @property
    def has_met_a_node(self) -> bool:
        return bool(self._names)

    @property
    def is_gathered(self) -> bool:
        """Whether each of Ray's nodes has joined, has said why it won't, or lags far behind."""
        if time.monotonic() > self._waits_until:
            return True
        joined = {id for id, name in self._names.items() if self._agents[name].has_joined}
        return self._alive is not None and (joined | self._cannot_join).issuperset(self._alive)

    async def run(self, address: str) -> None:
        while True:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with ours:
                with theirs:
                    command = [sys.executable, "-P", "-m", "hpd.cluster.ray_bridge", address]
                    command += ["--trust-network"] if self._options.trust_network else []
                    bridge = subprocess.Popen(
                        command, stdin=theirs.fileno(), start_new_session=True
                    )
                try:
                    await self._read_offers(ours)
                finally:
                    bridge.kill()  # Ray then ends its actors, and so the agents
                    with anyio.CancelScope(shield=True):
                        await anyio.to_thread.run_sync(bridge.wait)
            if not self.fault:
                self._wait_for_ray()
            self._set_fault(self.fault or "the connection to Ray has ended")
            await anyio.sleep(_BRIDGE_RESTART_DELAY)

    def on_offer(self, offer: Offer, stream: UNIXSocketStream | None) -> None:
        self._alive = offer.alive
        if not offer.ray_id:
            self._set_fault(offer.fault)
            return
        # Ray takes a while to see that a machine which has just rebooted is not there twice.
        heard = [id for id, name in self._names.items() if not self._agents[name].has_gone_silent]
        alive = [id for id in heard if id in offer.alive]
        if offer.ray_id not in self._names:
            self._waits_until = time.monotonic() + _WAIT_FOR_NEXT_NODE
        name = self._names[offer.ray_id] = self.known_nodes.name(replace(offer, alive=alive))
        if stream is None:
            self._cannot_join.add(offer.ray_id)
            self.node(name).on_cannot_join(f"cannot be used, as {offer.fault}")
            return
        options = replace(self._options, cpus=self._options.cpus or offer.cpus)
        proof = shared_fs.new_proof(self._home, name)
        runtime, timeout = self._runtimes.current, self.timeout / 3
        setup = Setup(name, self._home.path, self.folder_id, proof, runtime, options, timeout)
        self._tasks.start_soon(self.node(name).run_link, stream, setup)

    def script_agent(self, study: int) -> RemoteAgent | None:
        """The agent that runs the study's script, if that has a search of its own."""
        found = self.engine.state.studies.get(study)
        job = found.running.get(JOB) if found and found.controller else None
        return self._agents.get(job.attempt.lease.node) if job else None

    def relay(self, origin: RemoteAgent, message: RelayOpen | RelayData) -> None:
        """Passes on what a trial and its script say to each other."""
        if isinstance(message, RelayOpen) and self.engine.state.running_trial(message.attempt):
            script = self.script_agent(message.attempt.study)
            if script and script.has_joined:
                self._relayed[message.connection] = origin, script
        ends = self._relayed.get(message.connection)
        if ends is None:
            if origin.link and isinstance(message, RelayOpen):
                origin.link.send(RelayData(message.connection, b""))
            return
        other = ends[1] if ends[0] is origin else ends[0]
        if other.link:
            other.link.send(message)
        if isinstance(message, RelayData) and not message.data:
            del self._relayed[message.connection]

    def on_link_broken(self, agent: RemoteAgent) -> None:
        for connection in [x for x, ends in self._relayed.items() if agent in ends]:
            self.relay(agent, RelayData(connection, b""))
        if [x for x in self._agents.values() if x.has_joined] == [agent]:
            self._wait_for_ray()  # it was the last, and the bridge may take a minute to see why

    def _wait_for_ray(self) -> None:
        for agent in self._agents.values():
            agent.wait_for_ray()

    def _set_fault(self, fault: str | None) -> None:
        if fault != self.fault:
            log.warning("%s", fault or "Ray answers again")
        self.fault = fault

    async def _read_offers(self, control: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                await anyio.wait_readable(control)
                data, fds, _, _ = socket.recv_fds(control, 2**17, 1)
                if not data:
                    return
                stream = None
                for fd in fds:
                    os.set_inheritable(fd, False)
                    stream = await UNIXSocketStream.from_socket(socket.socket(fileno=fd))
                self.on_offer(msgpack.decode(data, type=Offer), stream)
