"""The file in which a shim records what happened, in order, for whichever daemon reads it."""

from __future__ import annotations

import ctypes
import math
import os
import time
from collections.abc import Callable, Sequence

from hpd.trial import codec, wire
from hpd.trial.constants import base_name
from hpd.trial.prctl import libc
from hpd.trial.structs import Message
from hpd.trial.wire import Origin, Report

MOST_NOTES = 50
#: Past this many reports, and more than this many a second, reports are merged. A large one
#: counts once for every ten values.
BURST, RATE = 20_000, 200
_FALLOC_FL_KEEP_SIZE = 1
#: No trial writes this much before the shim's first look, so with this much free, a short one is
#: spared the cost of reserving room.
_PLENTY = 16 * 2**30
_EXERCISED = wire.Stage("exercised")


class Journal:
    def __init__(self, path: str, objectives: Sequence[str]) -> None:
        self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._has_room = False
        disk = os.fstatvfs(self.fd)
        if disk.f_bavail * disk.f_frsize < _PLENTY:
            self.reserve_room()
        self._unwritten = bytearray()
        #: The names under which the objectives may come.
        self.objectives = tuple(dict.fromkeys([*objectives, *map(base_name, objectives)]))
        self._added: set[bytes] = set()
        self._stages: set[str] = set()
        self._latest: dict[type, bytes] = {}
        self.objective_reports = 0
        self.has_trained = False
        #: These are called with every report, whether or not it is merged.
        self.report_watchers: list[Callable[[Report], None]] = []
        self._allowance, self._allowed_at = float(BURST), time.monotonic()
        #: While merging: the lowest, highest and last value of each series, each with the number
        #: of its report in the order of arrival, and that report.
        self._held: dict[tuple[str, Origin], list[tuple[float, int, Report]]] = {}
        self._arrivals = 0

    @property
    def has_objective(self) -> bool:
        return self.objective_reports > 0

    def reserve_room(self) -> None:
        """Keeps room for the exit record, should the trial fill the disk."""
        if not self._has_room:
            libc.fallocate(self.fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(2**18))
            self._has_room = True

    def add(self, entry: Message) -> None:
        self._unwritten += codec.encode(entry)

    def add_in_order(self, entry: Message) -> None:
        """Adds an entry after all earlier reports, even those that are being merged."""
        self.flush(everything=True)
        self.add(entry)

    def add_once(self, entry: Message) -> None:
        if (data := codec.encode(entry)) not in self._added:
            self._added.add(data)
            self._unwritten += data

    def add_latest(self, entry: Message) -> None:
        """Adds an entry that replaces any unwritten one of its kind."""
        self._latest[type(entry)] = codec.encode(entry)

    def add_stage(self, stage: wire.Stage) -> None:
        if stage.name not in self._stages:
            self._stages.add(stage.name)
            self.add(stage)

    def note(self, topic: str, text: str) -> None:
        if len(self._added) < MOST_NOTES:
            self.add_once(wire.Note(topic[:200], text[:2000]))

    def report(self, report: Report) -> None:
        for watcher in self.report_watchers:
            watcher(report)
        values, origin = report.values, report.origin
        if not values.keys().isdisjoint(self.objectives):
            self.objective_reports += 1
            # Without a Trainer to say so, an objective's first value is the sign of an evaluation.
            if self.objective_reports == 1 and "training" not in self._stages:
                self.add_stage(_EXERCISED)
        if not self.has_trained:
            self.has_trained = self.has_objective or any("loss" in name for name in values)
        if not self._held and self._is_allowed():
            self._add_report(report)
            return
        self._arrivals += 1
        for name, value in values.items():
            new = (value, self._arrivals, report)
            low, high, _ = self._held.get((name, origin)) or [new] * 3
            self._held[name, origin] = [
                new if value < low[0] or math.isnan(low[0]) else low,
                new if value > high[0] or math.isnan(high[0]) else high,
                new,
            ]

    def retract(self, name: str, origin: Origin | None = None) -> None:
        self.add_in_order(wire.Retract(name, origin))

    def flush(self, everything: bool = False) -> bool:
        """Says whether all is written. What a full disk refuses is kept for next time."""
        if self._held and (everything or self._is_allowed()):
            self._add_held()
        self._unwritten += b"".join(self._latest.values())
        self._latest.clear()
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self.fd, self._unwritten)]
        except OSError:
            return False
        return not self._held

    def _add_held(self) -> None:
        """An objective keeps its extremes, and any other metric only its last value."""
        merged: dict[int, Report] = {}
        for (name, _), kept in self._held.items():
            for value, arrival, report in kept if name in self.objectives else kept[-1:]:
                part = merged.setdefault(arrival, Report(**{**vars(report), "values": {}}))
                part.values[name] = value
        for arrival in sorted(merged):
            self._add_report(merged[arrival])
        self._held.clear()

    def _add_report(self, report: Report) -> None:
        self._allowance -= max(len(report.values) / 10, 1)
        self.add(report)

    def _is_allowed(self) -> bool:
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._allowed_at) * RATE)
        self._allowed_at = now
        return self._allowance >= 1
