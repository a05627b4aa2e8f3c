"""Tells whether the process that reports the objective is among those that a script has left.

A pipe does not say who wrote a line, but /proc says who has written anything since the last look.
A parent is credited with what its ended children wrote.
"""

from __future__ import annotations

import collections
import select
from collections.abc import Iterable

from hpd.trial.shim import process_tree


class Reporters:
    def __init__(self) -> None:
        self._written: dict[int, int | None] = {}
        self._reports = 0
        #: Each of these holds a process that has reported.
        self._suspects: collections.deque[set[int]] = collections.deque(maxlen=100)

    def look(self, reports: int, pipes: Iterable[int]) -> None:
        """`reports` counts the objective's values so far."""
        written = {pid: process_tree.bytes_written(pid) for pid in process_tree.descendants()}
        unread = select.poll()
        for pipe in pipes:
            unread.register(pipe, select.POLLIN)
        if unread.poll(0):  # its writer would be missed at the next look
            return
        if reports > self._reports:
            writers = {x for x, count in written.items() if count != self._written.get(x, 0)}
            self._suspects.append(writers)
        self._written, self._reports = written, reports

    def on_report(self, pid: int, reports: int) -> None:
        """A report through hpd's own channel says exactly who made it."""
        self._suspects.append({pid})
        self._reports = reports

    def is_among(self, pids: list[int]) -> bool:
        return any(x and x.issubset(pids) for x in self._suspects)
