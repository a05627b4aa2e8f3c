"""Builds what clients are shown from the scheduler's records."""

import functools
import os
from itertools import islice

import anyio
from msgspec.structs import asdict

from hpd.agent.snapshot import create
from hpd.daemon import rerun_command, saved_model, shared_files, ties
from hpd.daemon.engine import Engine
from hpd.model.reasons import Closed, InLine, OnHold
from hpd.model.records import (
    JOB,
    Attempt,
    Cancelled,
    Completed,
    Failed,
    Paused,
    Pruned,
    Running,
    Trial,
    Waiting,
)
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
from hpd.scheduler import accounting, checkpoint_retention
from hpd.scheduler.exit_classification import signature
from hpd.scheduler.run_queue import LOOKAHEAD
from hpd.scheduler.state import Study

_MOST_LEADERS = 1000


def study_view(engine: Engine, study: Study) -> StudyView:
    progress = study.progress
    state, reason = _standing(study)
    counts = dict(progress.counts)
    if progress.paused:
        counts["paused"] = counts.get("paused", 0) + counts.pop("waiting", 0)
    leader = engine.db.trial(study.id, progress.front[0].trial) if progress.front else None
    return StudyView(
        id=study.id,
        name=study.spec.name,
        state=state,
        reason=reason,
        dir=engine.folders.study(study.id),
        best=trial_view(engine, study, leader) if leader else None,
        method=progress.driver.method if progress.driver else study.spec.method,
        metrics=study.spec.objectives,
        planned=progress.budget,
        counts={state: count for state, count in counts.items() if count},
        notes=list(progress.notes.values()),
        submitted=progress.submitted,
        ended=progress.end.at if progress.end else None,
        checkpoints_size=checkpoint_retention.used(study),
        checkpoints_budget=engine.disk_shares.promised(study),
        round=progress.round if study.spec.pbt else None,
        priority=study.spec.priority,
        on_end_running=bool(progress.end) and engine.on_end.is_running(study),
        git_commit=progress.code.commit if progress.code else None,
        git_dirty=progress.code.dirty if progress.code else None,
    )


def trial_view(engine: Engine, study: Study, trial: Trial) -> TrialView:
    values = trial.phase.values if isinstance(trial.phase, Completed) else None
    reason, output, checkpoint = None, "", checkpoint_retention.scored_checkpoint(trial)
    match trial.phase:
        case Failed():
            reason, output = trial.phase.reason, trial.phase.output
        case Paused(step=step):
            reason = f"waits at step {step} for the other members"
        case Running(stopping="prune"):
            reason = trial.attempts[-1].pruned_for
        case Running(stopping=None) if silence := _silence(engine, trial):
            reason = silence
        case Running(stopping=None) if (attempt := trial.attempts[-1]).pausing:
            how = (
                "ends at its next checkpoint"
                if attempt.is_resumable
                else "runs on, as it has not shown that it can resume"
            )
            reason = f"{how}: {attempt.pausing}"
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
                if study.progress.driver
                else "cancelled by request"
            )
    return TrialView(
        number=trial.shown_number,
        state="paused" if trial.state == "waiting" and study.progress.paused else trial.state,  # type: ignore[arg-type]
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
        member=trial.member,
        parent=ParentView(trial.parent.trial, trial.parent.step) if trial.parent else None,
    )


async def best_view(engine: Engine, study: Study, runtime: str) -> BestView:
    stored = (engine.db.trial(study.id, x.trial) for x in study.progress.front[:_MOST_LEADERS])
    leaders = list(filter(None, stored))
    front = [trial_view(engine, study, trial) for trial in leaders]
    best, cwd = front[0], engine.db.submitter(study.id)[0].cwd
    params_file = engine.folders.params_file(study.id, best.number)
    # A driver's command would run its whole search, and a clone's would start from nothing.
    may_rerun = not (study.progress.driver or best.parent)
    tied, differing = await ties.find(engine, leaders[0])
    checkpoints = {*study.progress.kept, leaders[0].checkpoint}
    picked = (
        x.name
        for x in study.spec.objectives[:1]
        if saved_model.is_from_earlier_model(x, leaders[0])
    )
    run = functools.partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
    outside = await run(shared_files.find, engine.folders.study(study.id), best.number, tied)
    wanted = best.dir, checkpoints, next(picked, None), set(outside.written)
    model = await run(saved_model.find, *wanted)
    code = study.progress.code
    place = engine.folders.code(
        study.id, leaders[0].attempts[-1].code or (code.digest if code else "")
    )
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


def card_views(engine: Engine) -> list[CardView]:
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
            leased=account.leased + account.kept_by_drivers,
            foreign=account.foreign,
            free=account.free,
            utilization=account.card.utilization,
            temperature=account.card.temperature,
            trials=[tenant.holder.label for tenant in (*account.tenants, *account.parked.values())],
        )
        for node, books in accounting.accounts(engine.state).items()
        for account in books.cards.values()
    ]


def _silence(engine: Engine, trial: Trial) -> str | None:
    machine = engine.state.machines.get(trial.attempts[-1].lease.node)
    if machine and machine.away:
        return f"its node {machine.node} {machine.away}. If that lasts, it runs again elsewhere"
    return None


def _why_waiting(study: Study, trial: Trial) -> str | None:
    if study.progress.paused:
        return study.progress.paused
    first = next((x for x in study.waiting if x not in study.parked), trial.number)
    reason = study.reasons.get(trial.number) or (
        study.blocked if trial.number == first else InLine(first)
    )
    return str(reason) if reason else None


def why_view(engine: Engine, study: Study) -> WhyView:
    state, reason = _standing(study)
    line = list(islice((x for x in study.waiting.values() if not study.is_driver(x)), LOOKAHEAD))
    waiting = [Explanation(trial.shown_number, _why_waiting(study, trial) or "") for trial in line]
    if not line and study.blocked and not _is_for_the_script(study):
        waiting = [Explanation(study.progress.made, str(study.blocked))]
    silent = ((x.shown_number, _silence(engine, x)) for x in study.running.values())
    waiting += islice((Explanation(number, why) for number, why in silent if why), LOOKAHEAD)
    failures: dict[str, Explanation] = {}
    for trial in engine.db.latest_trials(study.id, "failed"):
        assert isinstance(trial.phase, Failed)
        if study.is_driver(trial):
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
    driver = study.progress.driver
    return driver is not None and (driver.stage == "returning" or JOB in study.waiting)


def _standing(study: Study) -> tuple[StudyState, str | None]:
    progress = study.progress
    if progress.end:
        return progress.end.state, progress.end.reason
    if progress.paused and not (progress.halt and progress.halt.state == "cancelled"):
        if left := len(study.running) - bool(study.waiting_driver):
            return "running", f"pausing, once {counted(left, 'trial')} can end; {progress.paused}"
        return "paused", progress.paused
    if study.blocked and _is_for_the_script(study):
        return "waiting", f"its script waits to go on: {study.blocked}"
    if len(study.running) == bool(study.waiting_driver and study.blocked) and not study.sampling:
        return "waiting", str(study.blocked) if study.blocked else None
    if progress.halt:
        return "running", progress.halt.reason or "being cancelled"
    return "running", str(study.blocked) if isinstance(study.blocked, OnHold | Closed) else None


def _attempt_view(engine: Engine, trial: Trial, attempt: Attempt) -> AttemptView:
    return AttemptView(
        number=attempt.number,
        node=attempt.lease.node,
        gpus=[share.index for share in attempt.lease.cards],
        gpu_uuids=[share.uuid for share in attempt.lease.cards],
        gpu_memory=max((share.memory for share in attempt.lease.cards), default=None),
        gpu_peak=attempt.use.gpu,
        strayed_to=attempt.strayed,
        cpus=attempt.lease.cpus,
        memory=attempt.lease.memory,
        memory_peak=attempt.use.ram,
        outcome=attempt.outcome,
        start=None if attempt.started is None else "cold" if attempt.cold else "warm",
        cold_reason=attempt.cold,
        exit_status=attempt.status,
        started=attempt.started,
        ended=attempt.ended,
        log=engine.folders.log(AttemptId(trial.study, trial.number, attempt.number)),
        code_changed=attempt.changed,
    )
