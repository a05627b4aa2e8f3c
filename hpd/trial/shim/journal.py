"""The file in which a shim records what happened, in order, for whichever daemon reads it."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import time
from collections.abc import Sequence
from typing import Any

from hpd.trial import codec
from hpd.trial.constants import base_name
from hpd.trial.prctl import libc
from hpd.trial.shim import shapes
from hpd.trial.shim.metric_labels import Origin
from hpd.trial.shim.pause_point import Steps
from hpd.trial.shim.receipts import Receipts

MOST_NOTES = 50
#: Past this many reports, and more than this many a second, reports are merged. A large one
#: counts once for every ten values.
BURST, RATE = 20_000, 200
_KEEP_SIZE = 1
#: No trial writes this much before the shim's first look. Short ones are spared the cost of room.
_PLENTY = 16 * 2**30
_STAGES = ("training", "exercised", "resumable", "past resuming")


class Journal:
    def __init__(self, path: str, wanted: Sequence[str]) -> None:
        self.fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._has_room = False
        disk = os.fstatvfs(self.fd)
        if disk.f_bavail * disk.f_frsize < _PLENTY:
            self.reserve_room()
        self._unwritten = bytearray()
        self._wanted = {*wanted, *map(base_name, wanted)}
        self._added: set[tuple[object, ...]] = set()
        self._latest: dict[str, dict[str, Any]] = {}  # only the newest of these kinds matters
        self._peak = 0
        self.has_objective = self.has_trained = False
        self.objective_reports = 0
        #: What the daemon needs of a driver and must not reach the disk, as it may hold tokens.
        self.withheld = b""
        self.steps = Steps(base_name(wanted[-1]) if wanted else None)
        self.receipts = Receipts(self._wanted)
        self._allowance = float(BURST)
        self._allowed_at = time.monotonic()
        # While merging: the last, lowest and highest value of each series, each with its place
        # in the order of arrival and the other fields of its report.
        self._held: dict[tuple[str, Origin], list[tuple[float, int, dict[str, Any]]]] = {}
        self._arrivals = 0

    def reserve_room(self) -> None:
        """For the exit record, should the trial fill the disk. The file's length stays."""
        if not self._has_room:
            libc.fallocate(self.fd, _KEEP_SIZE, ctypes.c_long(0), ctypes.c_long(2**18))
            self._has_room = True

    def add(self, kind: str, **fields: Any) -> None:
        self._unwritten += codec.frame(codec.pack({"type": kind, **fields}))

    def add_once(self, kind: str, **fields: Any) -> None:
        if (kind, *fields.values()) not in self._added:
            self._added.add((kind, *fields.values()))
            self.add(kind, **fields)

    def take(self, message: dict[str, Any]) -> None:
        """From a trial's process. It is rebuilt, so that nothing unreadable gets into the file."""
        kind = message["type"]
        if kind == "note" and len(self._added) < MOST_NOTES:
            self.add_once(kind, topic=str(message["topic"])[:200], text=str(message["text"])[:2000])
        elif kind == "usage":
            self._peak = max(self._peak, shapes.whole(message["torch"]))
            self._latest[kind] = {"torch": self._peak}
        elif kind == "stage" and message["name"] in _STAGES:
            self.add_once(kind, name=message["name"])
        elif kind in ("arrived", "doubt"):
            self.receipts.take(message)
        elif kind == "chosen":
            self._latest[kind] = {"params": shapes.params(message["params"])}
        elif kind in shapes.SHAPES:
            self.flush(everything=True)  # it follows from all that came before
            fields = {name: read(message[name]) for name, read in shapes.SHAPES[kind].items()}
            if kind == "searching":
                self.withheld = codec.frame(codec.pack({x: fields.pop(x) for x in ("argv", "env")}))
            self.add(kind, **fields)
        elif kind == "outofmemory":
            self.add_once(kind)

    def report(
        self,
        step: int | None,
        values: dict[str, float],
        origin: Origin,
        progress: float | None = None,
        unit: str = "",
    ) -> None:
        self.steps.on_report(step, values)
        self.receipts.on_report(values)
        self.objective_reports += not self._wanted.isdisjoint(values)
        self.has_objective = self.objective_reports > 0
        self.has_trained = (
            self.has_trained or self.has_objective or any("loss" in x for x in values)
        )
        # Without a Trainer to say so, an objective's first value is the sign of an evaluation.
        if self._wanted & values.keys() and ("stage", "training") not in self._added:
            self.add_once("stage", name="exercised")
        fields: dict[str, Any] = {"step": step, "origin": origin}
        if unit or progress is not None:
            fields.update(unit=unit, progress=progress)
        if self._is_allowed() and not self._held:
            self._add_report(values, fields)
            return
        self._arrivals += 1
        for name, value in values.items():
            new = (value, self._arrivals, fields)
            low, high, _ = self._held.get((name, origin), [new] * 3)
            self._held[name, origin] = [
                new if value < low[0] or math.isnan(low[0]) else low,
                new if value > high[0] or math.isnan(high[0]) else high,
                new,
            ]

    def retract(self, name: str) -> None:
        self._held = {series: kept for series, kept in self._held.items() if series[0] != name}
        self.add("retract", name=name)

    def flush(self, everything: bool = False) -> bool:
        """Says whether all is written. What a full disk refuses is kept for next time."""
        if self._held and (everything or self._is_allowed()):
            merged: dict[int, tuple[dict[str, float], dict[str, Any]]] = {}
            for (name, _), kept in self._held.items():
                for value, arrival, fields in kept if name in self._wanted else kept[-1:]:
                    merged.setdefault(arrival, ({}, fields))[0][name] = value
            for arrival in sorted(merged):
                self._add_report(*merged[arrival])
            self._held.clear()
        for kind, fields in self._latest.items():
            self.add(kind, **fields)
        self._latest.clear()
        with contextlib.suppress(OSError):
            while self._unwritten:
                del self._unwritten[: os.write(self.fd, self._unwritten)]
        return not self._unwritten and not self._held

    def _add_report(self, values: dict[str, float], fields: dict[str, Any]) -> None:
        self._allowance -= max(len(values) / 10, 1)
        self.add("report", values=values, **fields)

    def _is_allowed(self) -> bool:
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + (now - self._allowed_at) * RATE)
        self._allowed_at = now
        return self._allowance >= 1
