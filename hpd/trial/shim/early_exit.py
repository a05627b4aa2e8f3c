"""Tells a trial when it is to leave, pruned or paused. hpd.trial.early_exit is the other side."""

from __future__ import annotations

import time
from collections.abc import Callable

from hpd.trial import wire
from hpd.trial.shim.connections import Peer
from hpd.trial.shim.event_loop import EventLoop
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.pause_point import PausePoint

LEAVING_TIME = 30.0  # for a pruned or paused script's own clean-up
_VERDICT_TIME = 10.0  # a daemon that is stuck must not hold the trial up
#: Past this many, reports wait for a verdict only while that takes under this share of the time.
#: The rest are judged just the same, but the trial hears of it by a signal.
_ALWAYS, _SHARE = 200, 0.05


class EarlyExit:
    def __init__(
        self, journal: Journal, loop: EventLoop, metric: str | None, stop: Callable[[], None]
    ) -> None:
        """`stop` signals the attempt's processes."""
        self._journal, self._loop, self._stop = journal, loop, stop
        self.pause_point = PausePoint(metric)
        #: The first rank is ending by itself, and the others are to follow.
        self.is_leaving = False
        self._held: list[Peer] = []  # those that wait for a verdict
        self._verdicts, self._waited = 0, 0.0
        self._began = self._held_at = time.monotonic()

    def pause_if_due(self, peer: Peer | None) -> bool:
        """`peer` has asked whether to leave. It is None when the trial has only printed."""
        due = self.pause_point.due
        if due and not self.is_leaving:
            self._journal.add_in_order(due)
            self.expect_exit()
            if peer is None:
                self._stop()
        if due and peer:
            peer.answer(True)
        return due is not None

    def hold_for_verdict(self, peer: Peer) -> bool:
        """Says whether the trial now waits for the daemon."""
        now = time.monotonic()
        if self._verdicts > _ALWAYS and self._waited > (now - self._began) * _SHARE:
            return False
        peer.is_held = True
        self._held.append(peer)
        self._verdicts, self._held_at = self._verdicts + 1, now
        self._journal.add_in_order(wire.Asking())
        self._loop.cancel(self.go_on)
        self._loop.call_later(_VERDICT_TIME, self.go_on)
        return True

    def go_on(self) -> None:
        """The trial is not pruned, or no verdict is coming."""
        for peer in self._release():
            peer.answer(False)

    def prune(self) -> None:
        """A trial that is waiting for the verdict leaves by itself. Any other is signalled."""
        for peer in self._release():
            peer.answer(True)
            self.expect_exit()
        if not self.is_leaving:
            self._stop()

    def expect_exit(self) -> None:
        self.is_leaving = True
        self._loop.call_later(LEAVING_TIME, self._stop)

    def _release(self) -> list[Peer]:
        held, self._held = self._held, []
        if held:
            self._waited += time.monotonic() - self._held_at
        return held
