"""Weighs what an attempt's processes say of its parameters: a receipt from any ends all doubt."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

#: Until when a parameter could still arrive. `refusal` is for one that a parser exits over.
_DEADLINES = ("now", "training", "refusal", "end")


class Receipts:
    def __init__(self, objectives: Collection[str]) -> None:
        self._objectives = objectives
        self._arrived: set[str] = set()
        self._doubts: dict[str, tuple[int, str]] = {}
        self._passed = "now"

    def take(self, message: dict[str, Any]) -> None:
        if message["type"] == "arrived":
            self._arrived.update(map(str, message["names"]))
        else:
            name = str(message["name"])
            new = _DEADLINES.index(message["until"]), str(message["text"])[:2000]
            self._doubts[name] = min(new, self._doubts.get(name, new))

    def on_report(self, names: Iterable[str]) -> None:
        if self._doubts and any(x in self._objectives or "loss" in x.lower() for x in names):
            self._passed = "training"

    def on_exit(self, has_finished: bool) -> None:
        """An attempt that was cut short may not have come to where a parameter is read."""
        self._passed = "end" if has_finished else "refusal"
        if not has_finished:
            self._doubts = {x: y for x, y in self._doubts.items() if _DEADLINES[y[0]] == "refusal"}

    def overdue(self) -> str | None:
        """Why the study must stop, if it must. Said once."""
        passed, self._passed = _DEADLINES.index(self._passed), "now"
        self._doubts = {x: y for x, y in self._doubts.items() if x not in self._arrived}
        texts = [text for until, text in self._doubts.values() if until <= passed]
        if texts:
            self._arrived.update(self._doubts)
        return ". Also, ".join(texts[:3]) or None
