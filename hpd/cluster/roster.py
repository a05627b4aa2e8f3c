"""Names the nodes. One keeps its name when Ray is restarted there, so its trials are found."""

import contextlib
import itertools
import os
import re

import msgspec
from msgspec import Struct

from hpd.cluster.messages import Offer
from hpd.protocol.home import Home
from hpd.protocol.machine import LOCAL
from hpd.trial import durable


class _Holder(Struct, frozen=True):
    ray_id: str
    host: str
    address: str


class Roster:
    def __init__(self, home: Home) -> None:
        self._path = home.roster
        self._holders: dict[str, _Holder] = {}
        with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
            self._holders = msgspec.json.decode(file.read(), type=dict[str, _Holder])

    def name(self, offer: Offer) -> str:
        holder = _Holder(offer.ray_id, offer.host, offer.address)
        name = self._choose(offer, holder)
        if self._holders.get(name) != holder:
            self._holders[name] = holder
            with contextlib.suppress(OSError):
                with open(f"{self._path}.new", "wb") as file:
                    file.write(msgspec.json.encode(self._holders))
                durable.sync(file.name)
                os.replace(file.name, self._path)
        return name

    def _choose(self, offer: Offer, holder: _Holder) -> str:
        for name, old in self._holders.items():
            if old == holder:
                return name
        vacant = {name: x for name, x in self._holders.items() if x.ray_id not in offer.alive}
        if offer.is_own and (LOCAL in vacant or LOCAL not in self._holders):
            return LOCAL
        for name, old in vacant.items():
            if name != LOCAL and (old.host, old.address) == (offer.host, offer.address):
                return name
        host = re.sub(r"[^\w-]", "-", offer.host.partition(".")[0], flags=re.ASCII)[:40] or "node"
        names = (host if count == 1 else f"{host}-{count}" for count in itertools.count(1))
        return next(name for name in names if name not in self._holders and name != LOCAL)
