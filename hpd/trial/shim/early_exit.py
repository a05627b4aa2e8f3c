"""Tells a trial when it is to leave, pruned or paused. hpd.trial.early_exit is the other side."""

from __future__ import annotations

import time
from collections.abc import Callable

from hpd.trial import wire
from hpd.trial.shim.connections import Peer
from hpd.trial.shim.event_loop import EventLoop
from hpd.trial.shim.journal import Journal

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
        self._answer_held(False)

    def prune(self) -> None:
        """A trial that is waiting for the verdict leaves by itself. Any other is signalled."""
        if self._held:
            self._answer_held(True)
            self.expect_exit()
        elif not self.is_leaving:
            self._stop()

    def expect_exit(self) -> None:
        self.is_leaving = True
        self._loop.call_later(LEAVING_TIME, self._stop)

    def _answer_held(self, is_pruned: bool) -> None:
        if self._held:
            self._waited += time.monotonic() - self._held_at
        while self._held:
            self._held.pop(0).answer(is_pruned)


class PausePoint:
    """Decides whether a script that has just saved may pause, or has yet to report on that. Scripts
    report before they save or after, with steps or without, by the API or by printing."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._step: int | None = None  # of the metric's last report
        self._since = self._before = 0  # its reports since the last checkpoint, and just before it
        self._reports_first: bool | None = None
        #: The pause that is to happen at the metric's next report.
        self._awaited: wire.Pausing | None = None
        #: The pause that is to happen now.
        self.due: wire.Pausing | None = None

    def on_resumable(self) -> None:
        self._since = 0  # anything earlier was a baseline

    def on_report(self, report: wire.Report) -> None:
        if self._metric in report.values:
            self._step, self._since = report.step, self._since + 1
            self.due, self._awaited = self.due or self._awaited, None

    def on_checkpoint(self) -> None:
        if self._reports_first is None:
            self._reports_first = self._since > 0
        self._before, self._since, self._awaited = self._since, 0, None

    def offer(self, offer: wire.MayPause) -> None:
        pause = wire.Pausing(offer.step, offer.is_round)
        if self._step is not None:
            is_reported = self._step >= offer.step and self._before > 0
        else:
            is_reported = bool(self._reports_first) and self._before == 1
        if is_reported or offer.is_reported or not self._metric:
            self.due = pause
        else:
            self._awaited = pause

    def before_next_checkpoint(self) -> None:
        """A round goes on waiting for the metric, but a plain pause does without it."""
        if self._awaited and not self._awaited.is_round:
            self.due = self._awaited
