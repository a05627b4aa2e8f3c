"""A clock for timeouts, which stands still while its process is stopped.

The monotonic clock leaves out a suspended machine, but runs on through SIGSTOP, a frozen cgroup
and a paused virtual machine. A process can tell those only by waking late.
"""

from __future__ import annotations

import time

#: Whoever keeps such a clock waits no longer than this between readings.
TICK = 0.25


class RunningClock:
    def __init__(self, tick: float = TICK) -> None:
        self._longest_wait = 2 * tick
        self._read_at, self._cpu = time.monotonic(), time.process_time()
        self._stopped = 0.0

    def now(self) -> float:
        now, cpu = time.monotonic(), time.process_time()
        self._stopped += max(now - self._read_at - (cpu - self._cpu) - self._longest_wait, 0)
        self._read_at, self._cpu = now, cpu
        return now - self._stopped

    def set_back(self, seconds: float) -> None:
        """Leaves out time in which the trial was held up, though this process was not."""
        self._stopped += seconds


def uptime() -> float:
    """A clock for durations. Nobody can set it, and it runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
