"""Calls functions when descriptors can be read, or when their time has come."""

from __future__ import annotations

import select
from collections.abc import Callable

from hpd.trial.timeout_clock import TICK, RunningClock


class EventLoop:
    def __init__(self) -> None:
        self.clock = RunningClock()
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._timers: dict[Callable[[], None], float] = {}

    def watch(self, fd: int, reader: Callable[[], object]) -> None:
        self._poll.register(fd, select.POLLIN)
        self._readers[fd] = reader

    def forget(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._readers[fd]

    def call_later(self, delay: float, action: Callable[[], None]) -> None:
        """An action that is already due keeps its time."""
        if action not in self._timers:
            self._timers[action] = self.clock.now() + delay

    def cancel(self, action: Callable[[], None]) -> None:
        self._timers.pop(action, None)

    def run_once(self) -> None:
        """Calls the actions that are due. If there are none, it waits for something to read."""
        now = self.clock.now()
        wait = min(self._timers.values(), default=now + TICK) - now
        self.read(min(max(wait, 0), TICK))
        for action in list(self._timers) if wait <= 0 else ():
            if self._timers.get(action, now + 1) <= now:  # an earlier one may have cancelled it
                del self._timers[action]
                action()

    def read(self, timeout: float) -> None:
        for fd, _ in self._poll.poll(timeout * 1000):
            if fd in self._readers:
                self._readers[fd]()
