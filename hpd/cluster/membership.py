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
from hpd.cluster.messages import Offer, Setup
from hpd.cluster.remote_agent import Nodes
from hpd.protocol.daemon_options import Options
from hpd.protocol.home import Home

log = logging.getLogger(__name__)

_BRIDGE_RESTART_DELAY = 3.0
#: Seconds for which the daemon's start waits for one more node, which may be dead.
_WAIT_FOR_NEXT_NODE = 10.0


class Cluster(Nodes):
    def __init__(
        self, engine: Engine, home: Home, options: Options, runtimes: Runtimes, tasks: TaskGroup
    ) -> None:
        super().__init__(engine, home, options, tasks)
        #: Why Ray cannot be reached.
        self.fault: str | None = None
        self._home, self._runtimes = home, runtimes
        self._names: dict[str, str] = {}  # by Ray's ids
        self._alive: list[str] | None = None
        self._waits_until = math.inf
        self._cannot_join: set[str] = set()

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
