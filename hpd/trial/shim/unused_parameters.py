"""Decides whether a searched parameter has had no effect, from what an attempt's processes say.

One process may doubt that a parameter will arrive, but a receipt from any of them settles it.
"""

from __future__ import annotations

from collections.abc import Collection

from hpd.trial import wire

#: The values of `Doubt.until`, in the order in which they pass.
_DEADLINES = ("now", "training", "refusal", "end")


class UnusedParameters:
    def __init__(self, objectives: Collection[str]) -> None:
        self._objectives = objectives
        self._arrived: set[str] = set()
        self._doubts: dict[str, tuple[int, str]] = {}  # by name: the deadline and the text
        self._passed = "now"

    def take(self, message: wire.Arrived | wire.Doubt) -> None:
        if isinstance(message, wire.Arrived):
            self._arrived.update(message.names)
        else:
            new = _DEADLINES.index(message.until), message.text
            self._doubts[message.name] = min(new, self._doubts.get(message.name, new))

    def on_report(self, report: wire.Report) -> None:
        names = report.values if self._doubts else ()
        for name in names:
            if name in self._objectives or "loss" in name.lower():
                self._passed = "training"

    def on_exit(self, has_finished: bool) -> None:
        """An attempt that was cut short may not have come to where a parameter is read."""
        self._passed = "end" if has_finished else "refusal"
        if not has_finished:
            self._doubts = {x: y for x, y in self._doubts.items() if _DEADLINES[y[0]] == "refusal"}

    def overdue(self) -> str | None:
        """Says once why the study must stop, if it must."""
        passed, self._passed = _DEADLINES.index(self._passed), "now"
        if not self._doubts:
            return None
        self._doubts = {x: y for x, y in self._doubts.items() if x not in self._arrived}
        texts = [text for until, text in self._doubts.values() if until <= passed]
        if texts:
            self._arrived.update(self._doubts)
        return ". Also, ".join(texts[:3]) or None
