"""The rounds of population-based training.

Each member trains to the round's step, saves and ends, so it waits without a lease. Once every live
member is there, the worst are replaced by clones of the best, and all go on.
"""

import math
from itertools import chain

from msgspec.structs import replace

from hpd.model.actions import Action, Decide, SaveStudy, SaveTrial
from hpd.model.events import Decided, Standing
from hpd.model.records import JOB, Completed, Failed, Parent, Paused, Phase, Pruned, Trial, Waiting
from hpd.policies.pruners import cost
from hpd.protocol.attempts import Note
from hpd.scheduler import checkpoint_retention, objectives, results
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import Study

_NO_ROUNDS = (
    "A member ended before its first round, so nothing was copied or perturbed. Lower "
    "`pbt.interval`, or see that the script uses a Trainer, or hpd.last_checkpoint and "
    "hpd.checkpoint."
)


def on_arrival(study: Study, trial: Trial, step: int) -> Phase:
    """What becomes of a member that has ended at a round."""
    objective = study.spec.policy_objective
    assert objective is not None
    if trial.resume is None or step <= trial.judged_at:
        return Failed(
            f"made no progress since its last round, at step {trial.judged_at}. "
            "A member must resume from hpd.last_checkpoint(), and count on from there"
        )
    if objective.name not in trial.metrics:
        return objectives.never_reported(objective.name, list(trial.metrics))
    pbt, first = study.spec.pbt, study.spec.objectives[0]
    if pbt and step // pbt.interval >= pbt.rounds and first.name in trial.metrics:
        return objectives.result(study, trial, {})
    return Paused(step)


def after_attempt(study: Study, trial: Trial) -> list[Action]:
    if study.spec.pbt is None or trial.member is None:
        return []
    if isinstance(trial.phase, Failed):
        study.progress.vacant.append(trial.member)
    if isinstance(trial.phase, Completed) and trial.parent and _has_not_trained(study, trial):
        trial.params = trial.parent.params  # the round came at the last step
    if isinstance(trial.phase, Completed) and trial.attempts[-1].paused:
        text = (
            f"Members ended after {study.spec.pbt.rounds} rounds, before their script did. "
            "For more, raise `pbt.rounds`."
        )
        return add_note(study, Note("rounds", text))
    if isinstance(trial.phase, Completed) and not study.progress.round and not study.paused:
        return add_note(study, Note("no rounds", _NO_ROUNDS))
    return []


def call(studies: list[Study]) -> list[Action]:
    """Asks for a decision wherever no live member is still on its way."""
    actions: list[Action] = []
    for study in studies:
        if (
            not study.paused
            or study.is_deciding
            or (objective := study.spec.policy_objective) is None
        ):
            continue
        has_founders_left = study.has_budget and not study.progress.halt
        is_on_its_way = study.sampling or any(x != JOB for x in chain(study.running, study.waiting))
        if is_on_its_way or (has_founders_left and not results.is_hopeless(study)):
            continue
        standings = []
        for trial in _at_the_round(study):
            assert isinstance(trial.phase, Paused)
            series = trial.metrics[objective.name]
            is_fresh = series.count > trial.judged_reports
            score = math.nan if trial.attempts[-1].diverged else series.last
            value = cost(objective, score) if is_fresh else None
            standings.append(Standing(trial.number, trial.phase.step, value, trial.params))
        study.is_deciding = True
        vacant = len(study.progress.vacant) * (len(standings) == len(study.paused))
        actions.append(Decide(study, standings, vacant))
    return actions


def apply(study: Study, event: Decided) -> list[Action]:
    progress, objective = study.progress, study.spec.policy_objective
    assert objective is not None
    study.is_deciding = False
    members = _at_the_round(study)
    for trial in members:
        assert isinstance(trial.phase, Paused)
        trial.judged_at, trial.judged_reports = (
            trial.phase.step,
            trial.metrics[objective.name].count,
        )
    clones = []
    for clone in event.clones if not progress.halt else ():
        donor, loser = study.paused.get(clone.donor), study.paused.get(clone.replaces or 0)
        if donor is None or (clone.replaces is not None and loser is None):
            continue
        if clone.replaces is None or loser is None:
            member = progress.vacant.pop(0)
        else:
            member = loser.member or 0
            why = f"replaced at step {loser.judged_at} by a clone of trial {donor.number}"
            study.move(loser, Pruned(why))
            checkpoint_retention.conclude(study, loser)
        clones.append(_clone(study, donor, member, clone.params))
    for trial in members:
        if trial.number in study.paused:
            study.move(trial, Waiting())
    progress.round += 1
    saves = [SaveTrial(trial) for trial in (*members, *clones)]
    return [SaveStudy(study), *saves, *checkpoint_retention.tidy(study)]


def _has_not_trained(study: Study, clone: Trial) -> bool:
    objective = study.spec.policy_objective
    assert objective is not None
    assert clone.parent is not None
    series = clone.metrics.get(objective.name)
    is_silent = series is not None and series.count == clone.judged_reports
    return is_silent and clone.judged_at == clone.parent.step and not study.progress.driver


def _at_the_round(study: Study) -> list[Trial]:
    """A member that has got a round ahead of the others, through a retry, waits for them."""
    assert study.spec.pbt is not None
    interval = study.spec.pbt.interval
    steps = {n: x.phase.step for n, x in study.paused.items() if isinstance(x.phase, Paused)}
    first = min(steps.values(), default=0) // interval
    return [study.paused[n] for n in sorted(steps) if steps[n] // interval == first]


def _clone(study: Study, donor: Trial, member: int, params: dict[str, object]) -> Trial:
    progress = study.progress
    assert donor.resume is not None
    # Its best so far is what it has been given, and not what its ancestors once reached.
    metrics = {k: replace(x, low=x.last, high=x.last) for k, x in donor.resume.metrics.items()}
    resume = replace(donor.resume, metrics=metrics)
    trial = Trial(study.id, progress.made, params, member=member, resume=resume)
    trial.parent = Parent(donor.number, donor.judged_at, donor.founder, donor.params)
    trial.judged_at, trial.judged_reports = donor.judged_at, donor.judged_reports
    trial.setbacks = replace(donor.setbacks, losses=0, stalls=0)  # it will need as much memory
    progress.made += 1
    progress.budget = max(progress.budget or 0, progress.made)
    progress.counts["waiting"] = progress.counts.get("waiting", 0) + 1
    study.admit(trial)
    return trial
