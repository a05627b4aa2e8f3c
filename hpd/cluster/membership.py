"""Keeps the bridge to Ray running, and gives each station that it offers to its node."""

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
from hpd.cluster.folder_sync import Files
from hpd.cluster.known_nodes import Roster
from hpd.cluster.messages import Dial, Offer, Said, Terms
from hpd.cluster.remote_node import Hub, RemoteNode
from hpd.model.records import JOB
from hpd.protocol.daemon_options import Options
from hpd.protocol.home import Home
from hpd.protocol.machine import LOCAL, Hardware
from hpd.protocol.units import parse_duration

log = logging.getLogger(__name__)

_TIMEOUT = "60s"
_PAUSE = 3.0  # before the bridge is started again
_STRAGGLERS = 10.0  # how long a start waits for one more node, which may be dead


class Cluster:
    def __init__(
        self, hub: Hub, home: Home, options: Options, runtimes: Runtimes, tasks: TaskGroup
    ) -> None:
        self.hub, self.runtimes, self.files = (
            hub,
            runtimes,
            Files(home.studies, LOCAL, is_home=True),
        )
        self.place = shared_fs.of_daemon(home)
        self.timeout = parse_duration(options.node_timeout or _TIMEOUT)
        #: Why Ray cannot be reached.
        self.fault: str | None = None
        self._home, self._options, self._tasks = home, options, tasks
        self.roster = Roster(home)
        self._nodes: dict[str, RemoteNode] = {}
        self._names: dict[str, str] = {}  # by Ray's ids
        self._alive: list[str] | None = None
        self._waits_until = math.inf
        self._excused: set[str] = set()
        self._lines: dict[int, tuple[RemoteNode, RemoteNode]] = {}

    def node(self, name: str) -> RemoteNode:
        if name not in self._nodes:
            self._nodes[name] = RemoteNode(name, self, self._tasks)
            self.hub.attach(name, self._nodes[name])
        return self._nodes[name]

    def expected(self) -> dict[str, Hardware]:
        return self.roster.expected() if self._options.ray else {}

    @property
    def has_met_a_node(self) -> bool:
        return bool(self._names)

    @property
    def is_gathered(self) -> bool:
        """Whether each of Ray's nodes has joined, has said why it won't, or lags far behind."""
        if time.monotonic() > self._waits_until:
            return True
        joined = {id for id, name in self._names.items() if self._nodes[name].has_joined}
        return self._alive is not None and (joined | self._excused).issuperset(self._alive)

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
                    await self._take_offers(ours)
                finally:
                    bridge.kill()  # Ray then ends its actors, and so the stations
                    with anyio.CancelScope(shield=True):
                        await anyio.to_thread.run_sync(bridge.wait)
            if not self.fault:
                self._allow_for_ray()
            self._set_fault(self.fault or "the connection to Ray has ended")
            await anyio.sleep(_PAUSE)

    def welcome(self, offer: Offer, stream: UNIXSocketStream | None) -> None:
        self._alive = offer.alive
        if not offer.ray_id:
            self._set_fault(offer.fault)
            return
        # Ray takes a while to see that a machine which has just rebooted is not there twice.
        heard = [id for id, name in self._names.items() if not self._nodes[name].is_silent]
        alive = [id for id in heard if id in offer.alive]
        if offer.ray_id not in self._names:
            self._waits_until = time.monotonic() + _STRAGGLERS
        name = self._names[offer.ray_id] = self.roster.name(replace(offer, alive=alive))
        if stream is None:
            self._excused.add(offer.ray_id)
            self.node(name).excuse(f"cannot be used, as {offer.fault}")
            return
        options = replace(self._options, cpus=self._options.cpus or offer.cpus)
        proof = shared_fs.new_proof(self._home, name)
        terms = Terms(name, self._home.path, self.place, proof, options, self.timeout / 3)
        self._tasks.start_soon(self.node(name).converse, stream, terms)

    def driver_of(self, study: int) -> RemoteNode | None:
        found = self.hub.state.studies.get(study)
        job = found.running.get(JOB) if found and found.progress.driver else None
        return self._nodes.get(job.attempts[-1].lease.node) if job else None

    def route(self, origin: RemoteNode, message: Dial | Said) -> None:
        """Carries what a trial and its driver say to each other."""
        if isinstance(message, Dial) and self.hub.state.running_trial(message.attempt):
            driver = self.driver_of(message.attempt.study)
            if driver and driver.has_joined:
                self._lines[message.line] = origin, driver
        ends = self._lines.get(message.line)
        if ends is None:
            if origin.link and isinstance(message, Dial):
                origin.link.send(Said(message.line, b""))
            return
        if link := ends[ends[0] is origin].link:
            link.send(message)
        if isinstance(message, Said) and not message.data:
            del self._lines[message.line]

    def hang_up(self, node: RemoteNode) -> None:
        for line in [line for line, ends in self._lines.items() if node in ends]:
            self.route(node, Said(line, b""))
        if [x for x in self._nodes.values() if x.has_joined] == [node]:
            self._allow_for_ray()  # it was the last, and the bridge may take a minute to see why

    def _allow_for_ray(self) -> None:
        for node in self._nodes.values():
            node.allow_for_ray()

    def _set_fault(self, fault: str | None) -> None:
        if fault != self.fault:
            log.warning("%s", fault or "Ray answers again")
        self.fault = fault

    async def _take_offers(self, control: socket.socket) -> None:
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
                self.welcome(msgpack.decode(data, type=Offer), stream)
