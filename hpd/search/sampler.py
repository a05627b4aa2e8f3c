"""One study's search, on an Optuna study in memory.

A suggestion depends only on the spec and the memos, which the daemon stores. So a search that is
rebuilt after a restart goes on exactly as it would have, and does not repeat its first points.
"""

import json
import math
from typing import Any

import numpy as np
import optuna
from optuna import samplers
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from hpd.protocol import space
from hpd.protocol.spec import Choice, Constant, Domain, FloatRange, IntRange, StudySpec
from hpd.search.messages import Past, Suggestion


class Search:
    def __init__(self, spec: StudySpec, memo: bytes) -> None:
        self._spec = spec
        self._space = {
            str(position): _distribution(parameter.domain)
            for position, parameter in enumerate(spec.parameters)
            if not isinstance(parameter.domain, Constant)
        }
        self._storage = optuna.storages.InMemoryStorage()
        goals = [objective.goal for objective in spec.objectives] or ["minimize"]
        self._study = optuna.create_study(storage=self._storage, directions=goals)
        self._id = self._storage.get_study_id_from_name(self._study.study_name)
        self._known = 0
        self._worst = [math.inf if goal == "minimize" else -math.inf for goal in goals]
        for key, value in json.loads(memo or b"{}").items():
            self._storage.set_study_system_attr(self._id, key, value)

    def learn(self, past: Past) -> None:
        if past.number == self._known:
            memo = json.loads(past.memo)
            self._study.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.RUNNING,
                    params=memo["params"],
                    distributions=self._space,
                    system_attrs=memo["attrs"],
                )
            )
            self._known += 1
        if past.over:
            trial = self._storage.get_trial_id_from_study_id_trial_number(self._id, past.number)
            # Optuna ignores a failed trial, and so would go on proposing its neighbours.
            values = self._worst if past.failed else past.values
            state = TrialState.COMPLETE if values else TrialState.FAIL
            if past.reached and (last := past.reached.get(self._spec.objectives[0].name)):
                self._storage.set_trial_intermediate_value(trial, *last)
                # Only TPE learns from a pruned trial. To the rest it is as good as it had got.
                state = TrialState.PRUNED if self._spec.method == "bayes" else TrialState.COMPLETE
                values = self._worst if math.isnan(last[1]) else [last[1]]
            self._storage.set_trial_state_values(trial, state, values or None)

    def suggest(self) -> Suggestion:
        self._study.sampler = self._sampler(self._known)
        trial = self._study.ask(self._space)
        self._known += 1
        drawn = trial.params
        values = [
            _value(parameter.domain, drawn.get(str(position)))
            for position, parameter in enumerate(self._spec.parameters)
        ]
        id = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
        memo = {"params": drawn, "attrs": self._storage.get_trial_system_attrs(id)}
        return Suggestion(
            space.nest(self._spec.parameters, values),
            json.dumps(memo).encode(),
            json.dumps(self._storage.get_study_system_attrs(self._id)).encode(),
        )

    def _sampler(self, number: int) -> samplers.BaseSampler:
        spec = self._spec
        seed = _seed(spec, number)
        match spec.method:
            case "bayes":
                return samplers.TPESampler(seed=seed)
            case "gp":
                return samplers.GPSampler(seed=seed)
            case "cmaes":
                return samplers.CmaEsSampler(seed=seed)
            case "qmc":
                # One sequence for the whole study, so its seed stays the same.
                return samplers.QMCSampler(
                    scramble=True,
                    seed=_seed(spec, 0),
                    independent_sampler=samplers.RandomSampler(seed),
                )
            case "nsga2":
                # With Optuna's population of 50, a short study would never get past random.
                population = min(max((spec.run_cap or 250) // 5, 4), 50)
                return samplers.NSGAIISampler(seed=seed, population_size=population)
        return samplers.RandomSampler(seed)


def _seed(spec: StudySpec, number: int) -> int:
    return int(np.random.SeedSequence([(spec.seed or 0) % 2**64, number]).generate_state(1)[0])


def _distribution(domain: Domain) -> BaseDistribution:
    match domain:
        case Choice(weights=None):
            # By position, since Optuna takes only scalars, and can't tell 1 from True.
            return CategoricalDistribution(range(len(domain.values)))
        case IntRange():
            return IntDistribution(domain.low, domain.high, log=domain.log)
        case FloatRange():
            return FloatDistribution(domain.low, domain.high, log=domain.log)
    return FloatDistribution(0, 1)


def _value(domain: Domain, drawn: Any) -> Any:
    match domain:
        case Choice(weights=None):
            return domain.values[drawn]
        case IntRange():
            return min(max(int(drawn), domain.low), domain.high)
        case FloatRange():
            return space.snap(domain, float(drawn))
    return space.value_at(domain, drawn)
