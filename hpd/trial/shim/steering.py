"""The shim's part in changing a trial's course: pruning, pausing, and a driver's waiting."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from typing import Any, Protocol

from hpd.trial.shim.journal import Journal
from hpd.trial.shim.prune_wait import Verdicts, answer
from hpd.trial.shim.reports import Reports
from hpd.trial.shim.script_updates import NewsDesk

LEAVING_TIME = 30.0  # for a pruned or paused script's own clean-up
_VERDICT_TIME = 10.0  # a daemon that is stuck must not hold the trial up


class Helm(Protocol):
    @property
    def has_daemon(self) -> bool: ...

    def drain_output(self) -> None: ...

    def publish(self) -> None: ...

    def stop(self, cause: str) -> None: ...

    def set_waiting(self, is_waiting: bool) -> None: ...

    def set_timer(self, action: Callable[[], None], delay: float) -> None: ...


class Steering:
    def __init__(self, journal: Journal, reports: Reports, helm: Helm) -> None:
        self._journal, self._reports, self._helm = journal, reports, helm
        self._news, self._verdicts = NewsDesk(), Verdicts()
        #: The first rank is ending by itself, and the others are to follow.
        self.is_leaving = False

    def obey(self, peer: socket.socket, message: dict[str, Any]) -> None:
        kind, steps = message["type"], self._journal.steps
        if message.get("waits") or kind in ("returned", "stage"):
            self._helm.drain_output()  # what was printed before it belongs before it
        if kind == "verdict":
            was_held = self._verdicts.release(message["is_pruned"])
            if message["is_pruned"] and not self.is_leaving:
                self._let_leave() if was_held else self._insist()
        elif kind == "may pause":
            steps.offer(int(message["step"]), bool(message["is_round"]))
            answer(peer, self._pause_if_due())
        elif kind == "saving":
            steps.before_next_checkpoint()
            answer(peer, self._pause_if_due())
        elif kind == "news":
            self._news.post(message)
        elif kind == "listen":
            self._news.listen(peer)
        elif kind == "returned":
            self._helm.set_waiting(False)
        else:
            if not self._reports.take(message):
                self._journal.take(message)
            self._follow_up(message)
            if message.get("waits"):
                self._answer_or_ask(peer, message)

    def on_output(self) -> None:
        if self._journal.steps.due and not self.is_leaving:  # it has printed what was awaited
            self._pause_if_due()
            self._insist()

    def let_go(self) -> None:
        """No verdict is coming."""
        self._verdicts.release(is_pruned=False)

    def _follow_up(self, message: dict[str, Any]) -> None:
        kind = message["type"]
        if kind == "searching":
            self._helm.set_waiting(True)
        if kind in ("searching", "wanted", "returning"):
            self._helm.publish()  # trials wait for it
        elif kind == "stage" and message["name"] == "resumable":
            self._journal.steps.on_resumable()
        elif kind == "pausing" or (kind == "concluded" and message["state"] == "pruned"):
            self._let_leave()
        elif kind == "fault" and message["cause"] in ("setup", "overruled"):
            self._insist()
        elif kind == "checkpoint":
            self._journal.steps.on_checkpoint()
            if not self._helm.has_daemon and self._journal.flush():
                os.fsync(self._journal.fd)

    def _answer_or_ask(self, peer: socket.socket, message: dict[str, Any]) -> None:
        if message.get("may_pause") and self._pause_if_due():
            answer(peer, True)
        elif self._verdicts.hold(peer, self._helm.has_daemon and bool(message.get("is_judged"))):
            self._journal.flush(everything=True)
            self._journal.add("asking")
            self._helm.publish()
            self._helm.set_timer(self._lose_patience, _VERDICT_TIME)

    def _lose_patience(self) -> None:
        left = _VERDICT_TIME - self._verdicts.waited()
        self.let_go() if left <= 0 else self._helm.set_timer(self._lose_patience, left)

    def _pause_if_due(self) -> bool:
        due = self._journal.steps.due
        if due and not self.is_leaving:
            self._journal.take({"type": "pausing", **due})
            self._let_leave()
        return due is not None

    def _let_leave(self) -> None:
        self.is_leaving = True
        self._helm.set_timer(self._insist, LEAVING_TIME)

    def _insist(self) -> None:
        self._helm.stop("request")
