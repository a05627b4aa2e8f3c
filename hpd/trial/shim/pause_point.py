"""Decides whether a script that has just saved may pause, or has yet to report on what it saved.

Scripts report before they save or after, with steps or without, by the API or by printing.
"""

from __future__ import annotations

from hpd.trial import wire


class PausePoint:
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
