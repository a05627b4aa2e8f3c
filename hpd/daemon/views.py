"""Builds what clients are shown from the scheduler's records."""

import functools
import os
from itertools import islice

import anyio
from msgspec.structs import asdict

from hpd.agent.snapshot import create
from hpd.daemon import rerun_command, saved_model, shared_files, ties
from hpd.daemon.dispatcher import Dispatcher
from hpd.model.attempt import Attempt
from hpd.model.phase import Cancelled, Completed, Failed, Paused, Pruned, Running, Waiting
from hpd.model.reasons import Closed, InLine, OnHold
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.policies.pbt import PopulationBasedTraining
from hpd.protocol.machine import AttemptId
from hpd.protocol.units import counted
from hpd.protocol.views import (
    AttemptView,
    BestView,
    CardView,
    Explanation,
    ParentView,
    StudyState,
    StudyView,
    TrialView,
    WhyView,
)
from hpd.scheduler import accounting, checkpoint_scores
from hpd.scheduler.exit_classification import signature
from hpd.scheduler.run_queue import LOOKAHEAD

_MOST_LEADERS = 1000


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
        on_end_running=bool(record.end) and engine.on_end.is_running(study),
        git_commit=record.code.commit if record.code else None,
        git_dirty=record.code.dirty if record.code else None,
    )


def trial_view(engine: Dispatcher, study: Study, trial: Trial) -> TrialView:
    values = trial.phase.values if isinstance(trial.phase, Completed) else None
    reason, output, checkpoint = None, "", checkpoint_scores.scored_checkpoint(trial)
    match trial.phase:
        case Failed():
            reason, output = trial.phase.reason, trial.phase.output
        case Paused(step=step):
            reason = f"waits at step {step} for the other members"
        case Running(stopping="prune") if trial.attempt.pruned:
            reason = trial.attempt.pruned.reason
        case Running(stopping=None) if silence := _silence(engine, trial):
            reason = silence
        case Running(stopping=None) if (attempt := trial.attempt).pause_reason:
            how = (
                "ends at its next checkpoint"
                if attempt.is_resumable
                else "runs on, as it has not shown that it can resume"
            )
            reason = f"{how}: {attempt.pause_reason}"
        case Pruned():
            reason = trial.phase.reason
        case Waiting():
            reason = _why_waiting(study, trial)
        case Running(stopping=str(why)):
            reason = (
                "being cancelled" if why == "cancel" else f"being stopped ({why}), to run again"
            )
        case Cancelled():
            reason = (
                "cancelled, or its script's search ended"
                if study.controller
                else "cancelled by request"
            )
    return TrialView(
        number=trial.shown_number,
        state="paused" if trial.state == "waiting" and study.record.paused else trial.state,  # type: ignore[arg-type]
        params=trial.params,
        value=values[0] if values else None,
        values=values or None,
        reason=reason,
        output_tail=output or None,
        step=trial.step,
        metrics={name: series.last for name, series in trial.metrics.items()},
        dir=engine.folders.trial(study.id, trial.number),
        checkpoint=checkpoint if os.path.isdir(checkpoint or "") else None,
        attempts=[_attempt_view(engine, trial, attempt) for attempt in trial.attempts],
        member=trial.member.slot if trial.member else None,
        parent=ParentView(trial.parent.trial, trial.parent.step) if trial.parent else None,
    )


async def best_view(engine: Dispatcher, study: Study, runtime: str) -> BestView:
    stored = (engine.db.trial(study.id, x.trial) for x in study.record.front[:_MOST_LEADERS])
    leaders = list(filter(None, stored))
    front = [trial_view(engine, study, trial) for trial in leaders]
    best, cwd = front[0], engine.db.submitter(study.id).cwd
    params_file = engine.folders.params_file(study.id, best.number)
    # A script's command would run its whole search, and a clone's would start from nothing.
    may_rerun = not (study.controller or best.parent)
    tied, differing = await ties.find(engine, leaders[0])
    stored_outputs = engine.db.outputs(study.id, leaders[0].number).values()
    checkpoints = {leaders[0].checkpoint, *(path for x in stored_outputs for path in x.checkpoints)}
    picked = (
        x.name
        for x in study.spec.objectives[:1]
        if saved_model.is_from_earlier_model(x, leaders[0])
    )
    run = functools.partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
    outside = await run(shared_files.find, engine.folders.study(study.id), best.number, tied)
    wanted = best.dir, checkpoints, next(picked, None), set(outside.written)
    model = await run(saved_model.find, *wanted)
    code = study.record.code
    place = engine.folders.code(study.id, leaders[0].attempt.code or (code.digest if code else ""))
    edited = await run(create.edited_since, place)
    return BestView(
        **asdict(best),
        command=rerun_command.words(study.spec, leaders[0], best.dir, params_file),
        cwd=cwd,
        rerun=rerun_command.line(study, leaders[0], cwd, params_file, runtime)
        if may_rerun
        else None,
        pareto_front=front,
        tied=tied,
        made_no_difference=differing,
        tie_read=dict(list(outside.borrowed.items())[:_MOST_LEADERS]),
        edited_since=edited,
        model=model,
        model_may_differ=model is not None
        and saved_model.may_differ(
            saved_model.name_of(model, best.dir), study.spec.objectives[0], leaders[0]
        ),
    )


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
            trials=[
                tenant.holder.label for tenant in (*account.tenants, *account.controllers.values())
            ],
        )
        for node, node_account in accounting.accounts(engine.state).items()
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
    reason = study.reasons.get(trial.number) or (
        study.blocked if trial.number == first else InLine(first)
    )
    return str(reason) if reason else None


def why_view(engine: Dispatcher, study: Study) -> WhyView:
    state, reason = _standing(study)
    line = list(
        islice((x for x in study.waiting.values() if not study.is_controller(x)), LOOKAHEAD)
    )
    waiting = [Explanation(trial.shown_number, _why_waiting(study, trial) or "") for trial in line]
    if not line and study.blocked and not _is_for_the_script(study):
        waiting = [Explanation(study.record.created, str(study.blocked))]
    silent = ((x.shown_number, _silence(engine, x)) for x in study.running.values())
    waiting += islice((Explanation(number, why) for number, why in silent if why), LOOKAHEAD)
    failures: dict[str, Explanation] = {}
    for trial in engine.db.latest_trials(study.id, "failed"):
        assert isinstance(trial.phase, Failed)
        if study.is_controller(trial):
            continue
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


def _is_for_the_script(study: Study) -> bool:
    controller = study.controller
    return controller is not None and (controller.stage == "returning" or JOB in study.waiting)


def _standing(study: Study) -> tuple[StudyState, str | None]:
    record = study.record
    if record.end:
        return record.end.state, record.end.reason
    if record.paused and not (record.halt and record.halt.state == "cancelled"):
        if left := len(study.running) - bool(study.idle_controller):
            return (
                "running",
                f"pausing, once {counted(left, 'trial')} can end; {record.paused.reason}",
            )
        return "paused", record.paused.reason
    if study.blocked and _is_for_the_script(study):
        return "waiting", f"its script waits to go on: {study.blocked}"
    if len(study.running) == bool(study.idle_controller and study.blocked) and not study.sampling:
        return "waiting", str(study.blocked) if study.blocked else None
    if record.halt:
        return "running", record.halt.reason or "being cancelled"
    return "running", str(study.blocked) if isinstance(study.blocked, OnHold | Closed) else None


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
