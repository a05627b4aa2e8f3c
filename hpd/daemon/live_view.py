"""Pushes updates to a live view. They come each second, not at each change, and hold a bounded
number of trials, so a watcher costs little however large or fast the study is."""

import time
from collections.abc import AsyncIterator, Callable
from itertools import islice

import anyio

from hpd.daemon import views
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.live_view_trials import WatchedTrials
from hpd.model.phase import Completed, Pruned
from hpd.model.study import Study
from hpd.protocol.live_view import CardUse, Focus, Slice, StudyRow, TrialRow, Update
from hpd.protocol.machine import AttemptId
from hpd.protocol.views import PoolView
from hpd.scheduler import accounting

_INTERVAL = 1.0  # seconds
#: The part of the daemon's time that a watcher may take: as a rule, and to load a whole study.
_SHARE, _SHARE_TO_LOAD = 0.02, 0.25
_MOST_AT_ONCE = 2000  # trials
_MOST_ENDED, _FURTHEST_BACK = 30, 1000  # studies
_CACHE_LIFETIME = 5.0  # seconds, since nothing tells of a study's removal
_TRIALS_PER_ESTIMATE = 20


async def updates(
    engine: Dispatcher, focus: Focus, pool: Callable[[], PoolView]
) -> AsyncIterator[Update]:
    studies = _Studies(engine, focus.study)
    watched: WatchedTrials | None = None
    rows: list[TrialRow] = []
    is_first = True
    while True:
        engine.settle()
        began = time.thread_time()
        listed = studies.rows()
        if watched is None or all(row.study.id != watched.id for row in listed):
            ids = [row.study.id for row in listed]
            id = focus.study if focus.study in ids else next(iter(ids), None)
            watched = None if id is None else WatchedTrials(engine, id, focus.everything)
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
    is_paused = bool(study.record.paused)
    return StudyRow(
        views.study_view(engine, study),
        is_paused,
        None if is_paused else _seconds_left(engine, study),
        str(study.blocked) if study.blocked and not is_paused else None,
    )


def _seconds_left(engine: Dispatcher, study: Study) -> float | None:
    """Assumes that the rest take as long as the latest did, with as many running at once."""
    record, now = study.record, time.time()
    running = [trial for trial in study.running.values() if not study.is_controller(trial)]
    if record.planned is None or record.halt or study.policy.makes_clones or not running:
        return None
    latest = engine.db.trials_from(
        study.id, max(record.created - len(running) - _TRIALS_PER_ESTIMATE, 0)
    )
    durations = [
        sum(x.ended - x.started for x in trial.attempts if x.started and x.ended)
        for trial in latest
        if isinstance(trial.phase, Completed | Pruned)
    ]
    if not durations:
        return None
    mean = sum(durations) / len(durations)
    remaining = [max(mean - (now - (x.attempt.started or now)), 0) for x in running]
    unstarted = max(record.planned - record.created, 0) + len(study.waiting)
    return max((sum(remaining) + unstarted * mean) / len(running), *remaining) or None


def _card_uses(engine: Dispatcher) -> tuple[list[CardUse], dict[AttemptId, int]]:
    """Also returns, for each attempt, the most memory that it uses on any one card."""
    uses, most_used = [], dict[AttemptId, int]()
    for node, node_account in accounting.accounts(engine.state).items():
        for account in node_account.cards.values():
            seen, slices = accounting.memory_by_attempt(account.card), []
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
