"""Builds what `hpctl best` shows: the best trial, its ties, its model, and how to run it again."""

import os
from functools import partial

import anyio.lowlevel
from msgspec.structs import asdict

from hpd.agent.snapshot import create
from hpd.daemon import rerun_command, saved_model, shared_file_ledger
from hpd.daemon.dispatcher import Dispatcher
from hpd.daemon.views import trial_view
from hpd.model.phase import Completed
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.params import leaves
from hpd.protocol.views import BestView
from hpd.sources import result_goal

_MOST_LISTED = 1000


async def view(engine: Dispatcher, study: Study, runtime: str) -> BestView:
    name = study.spec.name
    if not study.spec.objectives:
        raise Refusal(f"{name} has no metric, so no trial is best. See: hpctl trials {study.id}")
    if not study.record.front and study.record.counts.get("completed") and study.controller:
        raise Refusal(
            f"No trial of {name} has returned a number, so none is best. Return one from the "
            f"script's function, or compare their metrics with: hpctl trials {study.id}"
        )
    if not study.record.front:
        raise Refusal(f"No trial of {name} has completed. See: hpctl status {study.id}")
    stored = (engine.db.trial(study.id, x.trial) for x in study.record.front[:_MOST_LISTED])
    leaders = list(filter(None, stored))
    front = [trial_view(engine, study, trial) for trial in leaders]
    trial, best, objective = leaders[0], front[0], study.spec.objectives[0]
    cwd = engine.db.submitter(study.id).cwd
    params_file = engine.folders.params_file(study.id, best.number)
    rerun = partial(rerun_command.line, study, trial, cwd, best.dir, params_file, runtime)
    # A script's command would run its whole search, and a clone's would start from nothing.
    may_rerun = not (study.controller or best.parent)
    tied, differing = await _ties(engine, trial)
    outputs = engine.db.outputs(study.id, trial.number).values()
    checkpoints = {trial.checkpoint, *(path for x in outputs for path in x.checkpoints)}
    best_by = objective.name if saved_model.is_from_earlier_model(objective, trial) else None
    folder = engine.folders.study(study.id)
    in_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)
    written, borrowed = await in_thread(shared_file_ledger.find, folder, best.number, tied)
    model = await in_thread(saved_model.find, best.dir, checkpoints, best_by, written)
    file = model and saved_model.name_of(model, best.dir)
    if all(x.endswith(".ckpt") for x in (best.checkpoint or "", model or ".ckpt")):
        model, file = best.checkpoint, None  # of Lightning's files, this one is known to be right
    may_differ = file is not None and saved_model.may_differ(file, objective, trial)
    kept = trial.checkpoint or ""
    if not model and kept.endswith(".ckpt") and os.path.exists(kept):
        model, may_differ = kept, True
    digest = trial.attempt.code or (study.record.code.digest if study.record.code else "")
    edited = await in_thread(create.edited_since, engine.folders.code(study.id, digest))
    return BestView(
        **asdict(best),
        command=rerun_command.words(study.spec, trial, best.dir, params_file),
        cwd=cwd,
        rerun=rerun() if may_rerun else None,
        pareto_front=front,
        tied=tied,
        made_no_difference=differing,
        tie_read=dict(list(borrowed.items())[:_MOST_LISTED]),
        edited_since=edited,
        goal_is_assumed=result_goal.ASSUMED in study.record.notes,
        model=model,
        model_may_differ=may_differ,
    )


async def _ties(engine: Dispatcher, best: Trial) -> tuple[list[int], list[str]]:
    """The trials with exactly the best one's values, and the parameters that differ among them.
    They are read from the store when someone asks, so a tie costs nothing while the study runs."""
    assert isinstance(best.phase, Completed)
    own, numbers = dict(leaves(best.params)), []
    differing: dict[tuple[str, ...], None] = {}
    last = best.number  # of equals the earliest is the best, so the others come after it
    while page := engine.db.completed_with(best.study, best.phase.values, after=last):
        last = page[-1].number
        for trial in page:
            # Such a clone has its donor's value, which is no tie.
            is_untrained_clone = trial.parent and (trial.step or 0) <= trial.parent.step
            if trial.phase == best.phase and not is_untrained_clone:
                numbers.append(trial.number)
                theirs = dict(leaves(trial.params))
                for path in own | theirs:
                    if own.get(path, ...) != theirs.get(path, ...):
                        differing[path] = None
        await anyio.lowlevel.checkpoint()  # a long study must not hold up the others
        engine.settle()
    return numbers, [".".join(path) for path in own | differing if path in differing]
