"""Builds what clients are shown from the scheduler's records."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice

from hpd.daemon.dispatcher import Dispatcher
from hpd.model.attempt import Attempt
from hpd.model.phase import Cancelled, Completed, Failed, Paused, Pruned, Running, Waiting
from hpd.model.reasons import Closed, InLine, MetricMissing, OnHold
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.policies.pbt import PopulationBasedTraining
from hpd.protocol.hardware import AttemptId
from hpd.protocol.messages import Curves, Studies
from hpd.protocol.units import counted
from hpd.protocol.views import (
    AttemptView,
    CardView,
    Curve,
    Explanation,
    ParentView,
    StudyState,
    StudyView,
    TrialView,
    WhyView,
)
from hpd.scheduler import checkpoint_scores, node_accounting
from hpd.scheduler.exit_classification import signature
from hpd.scheduler.run_queue import LOOKAHEAD

_PAGE_POINTS = 10_000


def studies(engine: Dispatcher, *shown: Study) -> Studies:
    engine.settle()
    return Studies([study_view(engine, study) for study in shown])


def study_view(engine: Dispatcher, study: Study) -> StudyView:
    record = study.record
    state, reason = _standing(study)
    counts = dict(record.counts)
    if record.paused:
        counts["paused"] = counts.get("paused", 0) + counts.pop("waiting", 0)
    leader = engine.db.trial(study.id, record.front[0].trial) if record.front else None
    return StudyView(
        id=study.id,
        name=study.spec.name,
        state=state,
        reason=reason,
        dir=engine.folders.study(study.id),
        best=trial_view(engine, study, leader) if leader else None,
        method=study.source.method(study),
        metrics=study.spec.objectives,
        planned=record.planned,
        counts={state: count for state, count in counts.items() if count},
        notes=list(record.notes.values()),
        submitted=record.submitted,
        ended=record.end.at if record.end else None,
        checkpoints_size=record.disk.used,
        checkpoints_budget=engine.disk_shares.promised(study),
        round=study.policy.round if isinstance(study.policy, PopulationBasedTraining) else None,
        priority=study.spec.priority,
        on_end_running=engine.on_end.is_running(study),
        git_commit=record.code.commit if record.code else None,
        git_dirty=record.code.dirty if record.code else None,
    )


def trial_view(engine: Dispatcher, study: Study, trial: Trial) -> TrialView:
    values = trial.phase.values if isinstance(trial.phase, Completed) else None
    output = trial.phase.output if isinstance(trial.phase, Failed) else None
    checkpoint = checkpoint_scores.scored_checkpoint(trial)
    is_held = trial.state == "waiting" and study.record.paused
    return TrialView(
        number=trial.shown_number,
        state="paused" if is_held else trial.state,  # type: ignore[arg-type]
        params=trial.params,
        value=values[0] if values else None,
        values=values or None,
        reason=_reason(engine, study, trial),
        output_tail=output or None,
        step=trial.step,
        metrics={name: series.last for name, series in trial.metrics.items()},
        dir=engine.folders.trial(study.id, trial.number),
        checkpoint=checkpoint if os.path.exists(checkpoint or "") else None,
        attempts=[_attempt_view(engine, trial, attempt) for attempt in trial.attempts],
        member=trial.member.slot if trial.member else None,
        parent=ParentView(trial.parent.trial, trial.parent.step) if trial.parent else None,
    )


def _reason(engine: Dispatcher, study: Study, trial: Trial) -> str | None:
    match trial.phase:
        case Failed(reason) | Pruned(reason):
            return reason
        case Paused(step):
            return f"waits at step {step} for the other members"
        case Waiting():
            return _why_waiting(study, trial)
        case Cancelled() if study.controller:
            return "cancelled, or its script's search ended"
        case Cancelled() if study.record.halt and study.record.halt.state == "failed":
            return "cancelled, as its study has stopped"
        case Cancelled():
            return "cancelled by request"
        case Running(stopping="prune") if trial.attempt.pruned:
            return trial.attempt.pruned.reason
        case Running(stopping="cancel"):
            return "being cancelled"
        case Running(stopping=str(why)):
            return f"being stopped ({why}), to run again"
        case Running() if silence := _silence(engine, trial):
            return silence
        case Running() if (cause := trial.attempt.pause_reason) and trial.attempt.is_resumable:
            return f"ends at its next checkpoint: {cause}"
        case Running() if cause := trial.attempt.pause_reason:
            return f"runs on, as it has not shown that it can resume: {cause}"
    return None


def curve_pages(
    engine: Dispatcher, trials: Iterable[Trial], names: list[str] | None
) -> Iterator[Curves]:
    """The trials' reports, in pages that are small enough not to hold up anything else."""
    page, size = [], 0
    for trial in trials:
        for name in trial.metrics if names is None else names:
            points = engine.db.reports(trial.study, trial.number, name)
            for at in range(0, len(points), _PAGE_POINTS):
                steps, values = zip(*points[at : at + _PAGE_POINTS], strict=True)
                page.append(Curve(trial.shown_number, name, list(steps), list(values)))
                size += len(values) + 10
                if size >= _PAGE_POINTS:
                    yield Curves(page)
                    page, size = [], 0
    yield Curves(page)


def card_views(engine: Dispatcher) -> list[CardView]:
    return [
        CardView(
            node=node,
            index=account.card.index,
            uuid=account.card.uuid,
            name=account.card.name,
            healthy=account.card.fault is None,
            fault=account.card.fault,
            simulated=account.card.simulated,
            total=account.card.total,
            leased=account.leased + account.kept_by_controllers,
            foreign=account.foreign,
            free=account.free,
            utilization=account.card.utilization,
            temperature=account.card.temperature,
            trials=[x.holder.label for x in (*account.tenants, *account.controllers.values())],
        )
        for node, node_account in node_accounting.accounts(engine.state).items()
        for account in node_account.cards.values()
    ]


def _silence(engine: Dispatcher, trial: Trial) -> str | None:
    machine = engine.state.machines.get(trial.attempt.lease.node)
    if machine and machine.away:
        return f"its node {machine.node} {machine.away}. If that lasts, it runs again elsewhere"
    return None


def _why_waiting(study: Study, trial: Trial) -> str | None:
    if study.record.paused:
        return study.record.paused.reason
    first = next((x for x in study.waiting if x not in study.position.set_aside), trial.number)
    by_place = study.blocked if trial.number == first else InLine(first)
    reason = study.reasons.get(trial.number) or by_place
    return str(reason) if reason else None


def why_view(engine: Dispatcher, study: Study) -> WhyView:
    state, reason = _standing(study)
    line = islice((x for x in study.waiting.values() if not study.is_controller(x)), LOOKAHEAD)
    waiting = [Explanation(trial.shown_number, _why_waiting(study, trial) or "") for trial in line]
    if not waiting and study.blocked and not _script_waits(study):  # the next is yet to be created
        waiting = [Explanation(study.record.created, str(study.blocked))]
    silent = ((x.shown_number, _silence(engine, x)) for x in study.running.values())
    waiting += islice((Explanation(number, why) for number, why in silent if why), LOOKAHEAD)
    failures: dict[str, Explanation] = {}
    for trial in engine.db.latest_trials(study.id, "failed"):
        if isinstance(trial.phase, Failed) and not study.is_controller(trial):
            new = Explanation(trial.shown_number, trial.phase.reason, 0)
            failures.setdefault(signature(trial.phase), new).count += 1
    reservation = engine.state.reservation
    return WhyView(
        id=study.id,
        name=study.spec.name,
        state=state,
        reason=reason or (waiting[0].reason if waiting else None),
        waiting=waiting,
        failures=sorted(failures.values(), key=lambda failure: -failure.count),
        reserved=reservation is not None and reservation.study == study.id,
    )


def _script_waits(study: Study) -> bool:
    controller = study.controller
    return controller is not None and (controller.stage == "returning" or JOB in study.waiting)


def _standing(study: Study) -> tuple[StudyState, str | None]:
    record = study.record
    if record.end:
        return record.end.state, record.end.reason
    is_cancelled = record.halt and record.halt.state == "cancelled"
    if record.paused and not is_cancelled:
        why = record.paused.reason
        if left := len(study.running) - bool(study.idle_controller):
            return "running", f"pausing, once {counted(left, 'trial')} can end; {why}"
        return "paused", why
    if study.blocked and _script_waits(study):
        return "waiting", f"its script waits to go on: {study.blocked}"
    only_script_is_left = study.idle_controller and len(study.running) == 1
    is_at_work = study.running and not (only_script_is_left and study.blocked)
    if not is_at_work and not study.sampling:
        return "waiting", str(study.blocked) if study.blocked else None
    if record.halt:
        return "running", record.halt.reason or "being cancelled"
    is_held = isinstance(study.blocked, OnHold | MetricMissing | Closed)
    return "running", str(study.blocked) if is_held else None


def _attempt_view(engine: Dispatcher, trial: Trial, attempt: Attempt) -> AttemptView:
    return AttemptView(
        number=attempt.number,
        node=attempt.lease.node,
        gpus=[share.index for share in attempt.lease.cards],
        gpu_uuids=[share.uuid for share in attempt.lease.cards],
        gpu_memory=max((share.memory for share in attempt.lease.cards), default=None),
        gpu_peak=attempt.usage.gpu,
        strayed_to=attempt.strayed_to,
        cpus=attempt.lease.cpus,
        memory=attempt.lease.memory,
        memory_peak=attempt.usage.ram,
        outcome=attempt.outcome,
        start=None if attempt.started is None else "cold" if attempt.cold_reason else "warm",
        cold_reason=attempt.cold_reason,
        exit_status=attempt.status,
        started=attempt.started,
        ended=attempt.ended,
        log=engine.folders.log(AttemptId(trial.study, trial.number, attempt.number)),
        code_changed=attempt.changed_inputs,
    )
