"""Tracks which trials a live view has yet to be sent. A trial that has ended is sent once."""

from itertools import islice

from hpd.daemon import views
from hpd.daemon.dispatcher import Dispatcher
from hpd.model.phase import Live
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.live_view import NEWEST, TrialRow
from hpd.protocol.machine import AttemptId

_PAGE = 200
_MOST_WAITING = 40  # a retry can put thousands in line
_CURVE_POINTS = 48


class WatchedTrials:
    def __init__(self, engine: Dispatcher, id: int, everything: bool) -> None:
        self._engine, self.id, self._everything = engine, id, everything
        self._study: Study | None = None
        self._epoch: object = None
        self._queued_up_to = JOB
        self._queue: list[range] = []  # trial numbers, sent from the end
        self._unfinished: set[int] = set()  # sent before they had ended

    @property
    def to_come(self) -> int:
        return sum(map(len, self._queue))

    def changed(self, in_use: dict[AttemptId, int]) -> list[TrialRow]:
        engine = self._engine
        study = self._study = engine.state.studies.get(self.id) or engine.db.study(self.id)
        if study is None:
            self._queue = []
            return []
        record = study.record
        # A retry can change a trial that has ended, and end it again before the next update.
        if (epoch := (record.opened, record.paused)) != self._epoch:
            self._epoch, self._queued_up_to, self._queue = epoch, JOB, []
        first = (
            self._queued_up_to
            if self._everything
            else max(self._queued_up_to, record.created - NEWEST)
        )
        ended = self._unfinished.difference(study.waiting, study.running, study.paused)
        self._unfinished -= ended
        if self._queued_up_to == JOB < first:
            ended.add(JOB)
        self._queue += [range(x, x + 1) for x in sorted(ended) if not first <= x < record.created]
        self._queue.append(range(first, record.created))
        self._queued_up_to = record.created
        rows = {row.key: row for row in self.page()}
        waiting = islice(study.waiting.values(), _MOST_WAITING)
        for trial in (*study.running.values(), *study.paused.values(), *waiting):
            rows[trial.number] = self._row(study, trial, in_use.get(trial.attempt_id))
        return list(rows.values())

    def page(self) -> list[TrialRow]:
        """Takes the next trials off the queue."""
        self._engine.settle()
        numbers: list[int] = []
        while self._queue and (room := _PAGE - len(numbers)):
            span = self._queue.pop()
            numbers += span[-room:]
            self._queue += filter(None, [span[:-room]])
        study = self._study
        assert study is not None
        trials = (self._engine.db.trial(self.id, x) for x in numbers if x not in study.running)
        self._unfinished.update(x for x in numbers if x in study.running)
        return [self._row(study, trial, None) for trial in trials if trial]

    def _row(self, study: Study, trial: Trial, gpu_used: int | None) -> TrialRow:
        if isinstance(trial.phase, Live):
            self._unfinished.add(trial.number)
        metric, curve = _metric(study, trial), []
        if metric and (series := trial.metrics.get(metric)):
            curve = [series.last]
            if series.count > 1 or len(trial.attempts) > 1:
                curve = [
                    x
                    for _, x in self._engine.db.reports(
                        self.id, trial.number, metric, _CURVE_POINTS
                    )
                ]
        view = views.trial_view(self._engine, study, trial)
        return TrialRow(trial.number, view, study.is_controller(trial), metric, curve, gpu_used)


def _metric(study: Study, trial: Trial) -> str | None:
    """The objective, unless the trial has so far reported only other things."""
    wanted = [x.name for x in (*study.spec.objectives[:1], study.spec.judged_by) if x]
    return next((x for x in (*wanted, "loss", *trial.metrics) if x in trial.metrics), None)
