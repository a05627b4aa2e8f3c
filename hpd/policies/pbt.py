"""Population-based training.

Each member trains to the round's step, saves and ends, so it waits without a lease. Once every live
member is there, the worst are replaced by clones of the best, and all go on. Every draw follows
from the study's seed and the round, so a restart decides the same.
"""

import math
import random
from itertools import chain, groupby
from typing import Any, ClassVar

from msgspec import field
from msgspec.structs import replace

from hpd.model.actions import Supervision
from hpd.model.phase import Completed, Failed, Paused, Phase, Pruned, Waiting
from hpd.model.study import Policy, Study
from hpd.model.trial import Member, Parent, Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Objective, Pbt
from hpd.protocol.units import format_size
from hpd.samplers.perturbation import explore
from hpd.scheduler import checkpoint_retention, objective_consistency, results, transitions
from hpd.scheduler.metric_series import cost

_NO_ROUNDS = (
    "A member ended before its first round, so nothing was copied or perturbed. Lower "
    "`pbt.interval`, or see that the script uses a Trainer, or hpd.last_checkpoint and "
    "hpd.checkpoint."
)


class PopulationBasedTraining(Policy, tag="pbt"):
    makes_clones: ClassVar[bool] = True

    round: int = 0
    slots: int = 0  # that have been filled so far
    vacant: list[int] = field(default_factory=list)  # left by members that have failed

    def supervision(self, study: Study) -> Supervision:
        return Supervision(interval=_settings(study).interval)

    def on_created(self, study: Study, trial: Trial) -> None:
        trial.member = Member(self.slots)
        self.slots += 1

    def on_checkpoint(self, study: Study, size: int) -> None:
        population, budget = _settings(study).population, checkpoint_retention.budget_of(study)
        if budget is not None and (needed := size * (population + 1)) > budget:
            text = (
                f"A checkpoint takes {format_size(size)}, so a population of {population} needs "
                f"{format_size(needed)} or more, and the budget is {format_size(budget)}. "
                "The study will pause when that is used. "
                f"Raise it: hpctl resume {study.id} --max-size SIZE"
            )
            transitions.add_note(study, "budget", text)

    def on_interval(self, study: Study, trial: Trial, step: int) -> Phase:
        settings, objective, member = _settings(study), _objective(study), _member(trial)
        if trial.resume is None or step <= member.round_step:
            return Failed(
                f"made no progress since its last round, at step {member.round_step}. "
                "A member must resume from hpd.last_checkpoint(), and count on from there"
            )
        if objective.name not in trial.metrics:
            return objective_consistency.never_reported(objective.name, list(trial.metrics))
        is_last_round = step // settings.interval >= settings.rounds
        if is_last_round and study.spec.objectives[0].name in trial.metrics:
            return objective_consistency.result(study, trial, {})
        return Paused(step)

    def after_attempt(self, study: Study, trial: Trial) -> None:
        if isinstance(trial.phase, Failed) and trial.member:
            self.vacant.append(trial.member.slot)
        if not isinstance(trial.phase, Completed) or trial.member is None:
            return
        if trial.parent and _has_not_trained(study, trial, trial.parent):
            trial.params = trial.parent.params  # the round came at the last step
        if trial.attempt.paused:
            text = (
                f"Members ended after {_settings(study).rounds} rounds, before their script "
                "did. For more, raise `pbt.rounds`."
            )
            transitions.add_note(study, "rounds", text)
        elif not self.round and not study.paused:
            transitions.add_note(study, "no rounds", _NO_ROUNDS)

    def advance(self, study: Study) -> bool:
        if not study.paused or _is_anyone_on_the_way(study):
            return False
        members, objective = _at_the_round(study), _objective(study)
        costs = {}  # of those that have reported since their last round
        for trial in members:
            member, series = _member(trial), trial.metrics[objective.name]
            if series.count > member.round_reports:
                value = math.nan if trial.attempt.diverged else series.last
                costs[trial.number] = cost(objective, value)
            member.round_step, member.round_reports = _step(trial), series.count
        if not study.record.halt:
            self._replace_the_worst(study, costs, is_everyone=len(members) == len(study.paused))
        for trial in members:
            if trial.number in study.paused:
                transitions.move(study, trial, Waiting())
        self.round += 1
        checkpoint_retention.enforce_budget(study)
        return True

    def _replace_the_worst(self, study: Study, costs: dict[int, float], is_everyone: bool) -> None:
        """Members are compared only with those at the same step. Vacant slots are filled too, if
        everyone is at this round."""
        settings = _settings(study)
        generator = random.Random(f"{study.spec.seed} round {self.round}")
        members = [study.paused[number] for number in costs]
        members.sort(key=lambda x: (-_step(x), costs[x.number], x.number))
        for _, alike in groupby(members, key=_step):
            group = list(alike)
            share = min(math.ceil(len(group) * settings.quantile), len(group) // 2)
            donors = [x for x in group[: max(share, 1)] if costs[x.number] != math.inf]
            vacancies = len(self.vacant) if is_everyone else 0
            for loser in [*group[len(group) - share :], *[None] * vacancies] if donors else ():
                donor = generator.choice(donors)
                self._add_clone(study, donor, loser, explore(study.spec, donor.params, generator))

    def _add_clone(
        self, study: Study, donor: Trial, loser: Trial | None, params: dict[str, Any]
    ) -> None:
        record = study.record
        if loser is None:
            slot = self.vacant.pop(0)
        else:
            slot, step = _member(loser).slot, _step(loser)
            why = f"replaced at step {step} by a clone of trial {donor.number}"
            transitions.move(study, loser, Pruned(why))
            checkpoint_retention.conclude(study, loser)
        assert donor.resume is not None
        # Its best so far is what it has been given, and not what its ancestors once reached.
        metrics = {k: replace(x, low=x.last, high=x.last) for k, x in donor.resume.metrics.items()}
        parent = Parent(donor.number, _member(donor).round_step, donor.founder, donor.params)
        trial = Trial(
            study.id,
            record.created,
            params,
            member=replace(_member(donor), slot=slot, parent=parent),
            resume=replace(donor.resume, metrics=metrics),
            retries=replace(donor.retries, losses=0, stalls=0),  # it will need as much memory
        )
        transitions.add_trial(study, trial)
        record.planned = max(record.planned or 0, record.created)

    def on_retry(self, study: Study, trial: Trial) -> None:
        if trial.member and trial.member.slot in self.vacant:
            self.vacant.remove(trial.member.slot)

    def forget(self, study: Study, trial: Trial) -> None:
        """So must the clones that were to start from one of its checkpoints."""
        trial.member = trial.member and Member(trial.member.slot)
        own = study.outputs.checkpoints_of(trial.number)
        for clone in study.waiting.values():
            if clone is not trial and clone.resume and clone.resume.path in own:
                checkpoint_retention.drop_progress(study, clone)

    def check_extension(self, study: Study) -> None:
        raise Refusal(
            f"{study.spec.name} has a fixed population. Submit it again with a larger one."
        )


def _is_anyone_on_the_way(study: Study) -> bool:
    has_founders_left = study.has_trials_left and not study.record.halt
    others = chain(study.running.values(), study.waiting.values())
    is_training = study.sampling or not all(map(study.is_controller, others))
    return bool(is_training or (has_founders_left and not results.is_hopeless(study)))


def _at_the_round(study: Study) -> list[Trial]:
    """A member that has got a round ahead of the others, through a retry, waits for them."""
    interval = _settings(study).interval
    rounds = {number: _step(trial) // interval for number, trial in sorted(study.paused.items())}
    first = min(rounds.values())
    return [study.paused[number] for number, round in rounds.items() if round == first]


def _has_not_trained(study: Study, clone: Trial, parent: Parent) -> bool:
    series, member = clone.metrics.get(_objective(study).name), _member(clone)
    is_silent = series is not None and series.count == member.round_reports
    return is_silent and member.round_step == parent.step and study.source.chooses_params


def _settings(study: Study) -> Pbt:
    assert study.spec.pbt is not None
    return study.spec.pbt


def _objective(study: Study) -> Objective:
    assert study.spec.policy_objective is not None
    return study.spec.policy_objective


def _member(trial: Trial) -> Member:
    assert trial.member is not None
    return trial.member


def _step(trial: Trial) -> int:
    assert isinstance(trial.phase, Paused)
    return trial.phase.step
