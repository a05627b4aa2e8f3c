"""Pushes updates to a live view. They come each second, not at each change, and hold a bounded
number of trials, so a watcher costs little however large or fast the study is."""

import time
from collections.abc import AsyncIterator, Callable
from itertools import islice

import anyio

from hpd.daemon import views
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.lookup import by_id
from hpd.model.phase import Completed, Live, Pruned
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.protocol.hardware import AttemptId
from hpd.protocol.views import NEWEST, CardUse, Focus, PoolView, Slice, StudyRow, TrialRow, Update
from hpd.scheduler import node_accounting

_INTERVAL = 1.0  # seconds
#: The part of the daemon's time that a watcher may take: as a rule, and to load a whole study.
_SHARE, _SHARE_TO_LOAD = 0.02, 0.25
_PAGE, _MOST_AT_ONCE = 200, 2000  # trials
_MOST_WAITING = 40  # a retry can put thousands in line
_CURVE_POINTS = 48
_MOST_ENDED, _FURTHEST_BACK = 30, 1000  # studies
_CACHE_LIFETIME = 5.0  # seconds, since nothing tells of a study's removal
_TRIALS_PER_ESTIMATE = 20


async def updates(
    engine: Dispatcher, focus: Focus, pool: Callable[[], PoolView]
) -> AsyncIterator[Update]:
    studies = _Studies(engine, focus.study)
    watched: _Trials | None = None
    rows: list[TrialRow] = []
    is_first = True
    while True:
        engine.settle()
        began = time.thread_time()
        listed = studies.rows()
        ids = [row.study.id for row in listed]
        if watched is None or watched.id not in ids:
            id = focus.study if focus.study in ids else next(iter(ids), None)
            watched = None if id is None else _Trials(engine, id, focus.everything)
            rows = []
        uses, in_use = _card_uses(engine)
        if watched:
            rows += watched.changed(in_use)
        to_come = watched.to_come if watched else 0
        shown = watched.id if watched else None
        update = Update(pool(), uses, listed, shown, rows, to_come, is_first)
        cost, rows, is_first = time.thread_time() - began, [], False
        yield update
        if not to_come:
            await anyio.sleep(max(_INTERVAL, cost / _SHARE))
        while watched and watched.to_come and len(rows) < _MOST_AT_ONCE:
            await anyio.sleep(cost / _SHARE_TO_LOAD)
            began = time.thread_time()
            rows += watched.page()
            cost = time.thread_time() - began


class _Studies:
    def __init__(self, engine: Dispatcher, wanted: int | None) -> None:
        self._engine = engine
        self._wanted = set() if wanted is None else {wanted}
        self._ended: list[StudyRow] = []
        self._cache_key: object = None

    def rows(self) -> list[StudyRow]:
        engine = self._engine
        live = engine.state.studies
        cache_key = set(live), engine.db.next_id(), time.monotonic() // _CACHE_LIFETIME
        if cache_key != self._cache_key:
            self._cache_key, self._ended = cache_key, self._latest_ended()
        return [_study_row(engine, live[id]) for id in sorted(live)] + self._ended

    def _latest_ended(self) -> list[StudyRow]:
        engine = self._engine
        live, last = engine.state.studies, engine.db.next_id() - 1
        ids = (id for id in range(last, max(last - _FURTHEST_BACK, 0), -1) if id not in live)
        found = {x.id: x for x in islice(filter(None, map(engine.db.study, ids)), _MOST_ENDED)}
        # A long study stays in sight when it ends, however many have been submitted since.
        older = (id for id in self._wanted if 0 < id <= last and id not in live and id not in found)
        kept = sorted(filter(None, map(engine.db.study, older)), key=_by_end)[:_MOST_ENDED]
        self._wanted = {*live, *(study.id for study in kept), *(self._wanted & set(found))}
        ended = sorted([*found.values(), *kept], key=_by_end)
        return [StudyRow(views.study_view(engine, study)) for study in ended]


def _by_end(study: Study) -> float:
    return -study.record.end.at if study.record.end else 0


def _study_row(engine: Dispatcher, study: Study) -> StudyRow:
    view = views.study_view(engine, study)
    if study.record.paused:
        return StudyRow(view, True)
    blocked = str(study.blocked) if study.blocked else None
    return StudyRow(view, False, _seconds_left(engine, study), blocked)


def _seconds_left(engine: Dispatcher, study: Study) -> float | None:
    """Assumes that the rest take as long as the latest did, with as many running at once."""
    record, now = study.record, time.time()
    running = [trial for trial in study.running.values() if not study.is_controller(trial)]
    if record.planned is None or record.halt or study.policy.makes_clones or not running:
        return None
    first = max(record.created - len(running) - _TRIALS_PER_ESTIMATE, 0)
    durations = [
        sum(x.ended - x.started for x in trial.attempts if x.started and x.ended)
        for trial in engine.db.trials_from(study.id, first)
        if isinstance(trial.phase, Completed | Pruned)
    ]
    if not durations:
        return None
    mean = sum(durations) / len(durations)
    remaining = [max(mean - (now - (x.attempt.started or now)), 0) for x in running]
    unstarted = max(record.planned - record.created, 0) + len(study.waiting)
    return max((sum(remaining) + unstarted * mean) / len(running), *remaining) or None


class _Trials:
    """Tracks which trials a watcher has yet to be sent. One that has ended is sent once."""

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
        study = self._study = by_id(self._engine, self.id)
        if study is None:
            self._queue = []
            return []
        record = study.record
        # A retry can change a trial that has ended, and end it again before the next update.
        if (epoch := (record.opened, record.paused)) != self._epoch:
            self._epoch, self._queued_up_to, self._queue = epoch, JOB, []
        oldest_wanted = JOB if self._everything else record.created - NEWEST
        first = max(self._queued_up_to, oldest_wanted)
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
                points = self._engine.db.reports(self.id, trial.number, metric, _CURVE_POINTS)
                curve = [value for _, value in points]
        view = views.trial_view(self._engine, study, trial)
        return TrialRow(trial.number, view, study.is_controller(trial), metric, curve, gpu_used)


def _metric(study: Study, trial: Trial) -> str | None:
    """The objective, unless the trial has so far reported only other things."""
    wanted = [x.name for x in (*study.spec.objectives[:1], study.spec.judged_by) if x]
    return next((x for x in (*wanted, "loss", *trial.metrics) if x in trial.metrics), None)


def _card_uses(engine: Dispatcher) -> tuple[list[CardUse], dict[AttemptId, int]]:
    """Also returns, for each attempt, the most memory that it uses on any one card."""
    uses, most_used = [], dict[AttemptId, int]()
    for node, node_account in node_accounting.accounts(engine.state).items():
        for account in node_account.cards.values():
            seen, slices = node_accounting.memory_by_attempt(account.card), []
            for tenant in (*account.tenants, *account.controllers.values()):
                label, attempt = tenant.holder.label, tenant.holder.attempt
                if attempt is None:
                    used = 0 if tenant.share else tenant.memory
                    slices.append(Slice(label, None, None, tenant.memory, used))
                    continue
                used = seen.get(attempt, 0)
                found = engine.state.running_trial(attempt)
                if found and not seen and node not in engine.state.traceable_nodes:
                    # Where processes can't be told apart, its peak is all that is known.
                    used = min(found[1].attempt.usage.gpu or 0, tenant.memory)
                most_used[attempt] = max(most_used.get(attempt, 0), used)
                slices.append(Slice(label, attempt.study, attempt.trial, tenant.memory, used))
            others = (
                f"{x.program} ({x.user})" if x.program else f"pid {x.pid}" for x in account.others
            )
            uses.append(CardUse(slices, list(dict.fromkeys(others))))
    return uses, most_used
