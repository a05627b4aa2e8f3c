"""Holds an attempt's clock while its processes are stopped, so that no limit passes meanwhile."""

from __future__ import annotations

from collections.abc import Collection

from hpd.trial import wire
from hpd.trial.shim import process_tree
from hpd.trial.shim.journal import Journal
from hpd.trial.timeout_clock import RunningClock

#: Seconds after which a stop is too long to be a profiler's, and may have been forgotten.
_WORTH_A_NOTE = 60.0


class StoppedClock:
    def __init__(self, clock: RunningClock, journal: Journal) -> None:
        self._clock, self._journal = clock, journal
        self._looked_at, self._cpu = clock.now(), 0.0
        self._seconds = 0.0

    def look(self, pids: list[int], ranks: Collection[int]) -> bool:
        """Says whether it is stopped: a rank is, for which the others may spin, or another process
        while the rest do nothing."""
        passed = self._clock.now() - self._looked_at
        stopped = process_tree.stopped(pids)
        cpu = process_tree.cpu_seconds([pid for pid in pids if stopped and pid not in stopped])
        is_idle, self._cpu = cpu - self._cpu < passed / 4, cpu
        is_stopped = bool(stopped) and (is_idle or any(pid in ranks for pid in stopped))
        if is_stopped:
            self._clock.set_back(passed)
            self._seconds += passed
        else:
            self._looked_at += passed
            self._seconds = 0.0
        if self._seconds > _WORTH_A_NOTE:
            text = (
                f"A trial's process {stopped[0]} has been stopped by a signal or a debugger. Its "
                f"timeouts wait, and it keeps its lease. To let it go on: kill -CONT {stopped[0]}"
            )
            self._journal.add_once(wire.Note("stopped", text))
        return is_stopped
