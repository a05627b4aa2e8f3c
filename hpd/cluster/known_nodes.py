"""Remembers the nodes' names and hardware across restarts.

A node keeps its name when Ray is restarted there, so that its trials are found. Its hardware still
counts for a while after it has left, so that a reboot doesn't shrink the pool.
"""

import contextlib
import itertools
import re
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hpd.cluster.messages import Offer
from hpd.protocol.hardware import LOCAL, Hardware, Machine
from hpd.protocol.home import Home
from hpd.trial.fsync import replace_file

#: Seconds for which a node that has left is expected back.
EXPECTED_FOR = 24 * 3600.0


class _Node(Struct, frozen=True):
    ray_id: str
    host: str
    address: str
    hardware: Hardware | None = None
    left: float | None = None


class KnownNodes:
    def __init__(self, home: Home) -> None:
        self._path = home.roster
        self._nodes: dict[str, _Node] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            self._nodes = msgspec.json.decode(file.read(), type=dict[str, _Node])

    def name(self, offer: Offer) -> str:
        name = self._choose(offer)
        old = self._nodes.get(name, _Node("", "", ""))
        self._put(name, replace(old, ray_id=offer.ray_id, host=offer.host, address=offer.address))
        return name

    def on_joining(self, machine: Machine) -> None:
        if old := self._nodes.get(machine.node):
            hardware = old.hardware if machine.gpus.fault else machine.hardware
            self._put(machine.node, replace(old, hardware=hardware, left=None))

    def on_leaving(self, name: str) -> float:
        """Returns the seconds for which the node is still expected back."""
        if (old := self._nodes.get(name)) is None:
            return 0
        left = old.left or time.time()
        self._put(name, replace(old, left=left))
        return left + EXPECTED_FOR - time.time()

    def expected(self) -> dict[str, Hardware]:
        since = time.time() - EXPECTED_FOR
        return {
            name: node.hardware
            for name, node in self._nodes.items()
            if node.hardware and (node.left is None or node.left > since)
        }

    def _put(self, name: str, node: _Node) -> None:
        if self._nodes.get(name) != node:
            self._nodes[name] = node
            with contextlib.suppress(OSError):
                replace_file(self._path, msgspec.json.encode(self._nodes))

    def _choose(self, offer: Offer) -> str:
        for name, old in self._nodes.items():
            if (old.ray_id, old.host, old.address) == (offer.ray_id, offer.host, offer.address):
                return name
        vacant = {name: x for name, x in self._nodes.items() if x.ray_id not in offer.alive}
        if offer.is_own and (LOCAL in vacant or LOCAL not in self._nodes):
            return LOCAL
        for name, old in vacant.items():
            if name != LOCAL and (old.host, old.address) == (offer.host, offer.address):
                return name
        host = re.sub(r"[^\w-]", "-", offer.host.partition(".")[0], flags=re.ASCII)[:40] or "node"
        names = (host if count == 1 else f"{host}-{count}" for count in itertools.count(1))
        return next(name for name in names if name not in self._nodes and name != LOCAL)
