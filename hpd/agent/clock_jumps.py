"""Keeps the daemon's timeouts right when it is stopped, and its dates when the clock is set."""

import asyncio
import selectors
import time

from hpd.trial.timeout_clock import RunningClock, uptime

_TICK = 0.5
#: A smaller difference between the two clocks may be no more than a delay between their readings.
_LEAST_STEP = 1.0


class WallClock:
    def __init__(self) -> None:
        self._booted = time.time() - uptime()

    def step(self) -> float:
        """Seconds by which the clock has been set forward since the last call, or 0."""
        before, now, after = uptime(), time.time(), uptime()
        step = now - before - self._booted
        if abs(step) < _LEAST_STEP + after - before:
            return 0.0
        self._booted += step
        return step


class _Selector(selectors.EpollSelector):
    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        return super().select(timeout and min(timeout, _TICK))


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = RunningClock(_TICK)
        super().__init__(_Selector())

    def time(self) -> float:
        return self._clock.now()


#: With these options for `anyio.run`, no deadline passes while the process is stopped. It would
#: otherwise wake to blame the cards, a template or a node for its own silence.
LOOP_OPTIONS = {"loop_factory": _Loop}
