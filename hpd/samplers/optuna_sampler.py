"""One study's search, on an Optuna study in memory.

A suggestion depends only on the spec and the memos, which the daemon stores. So a search that is
rebuilt after a restart goes on exactly as it would have, and does not repeat its first points.
"""

import json
import math
from typing import cast

import numpy as np
import optuna
from msgspec.structs import replace
from optuna import distributions, samplers
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from hpd.model.events import Suggested
from hpd.protocol.spec import Beta, Choice, Domain, FloatRange, IntRange, Method, Normal, StudySpec
from hpd.samplers import draws, tpe_window
from hpd.samplers.messages import Past

#: `gp` and `cmaes` try the very ends of a range, and a normal distribution has none. So they leave
#: out this share of a distribution on each side, which ends a normal one at 2.6 sigma.
_TAIL = 0.005


class Search:
    def __init__(self, spec: StudySpec, memo: bytes) -> None:
        self._spec = spec
        self._space = {at: _distribution(x, spec.method) for at, x in draws.searched(spec).items()}
        self._goals = [objective.goal for objective in spec.objectives] or ["minimize"]
        self._worst = [math.inf if goal == "minimize" else -math.inf for goal in self._goals]
        self._notes = json.loads(memo or b"{}")
        self._known = 0
        self._trials: dict[int, Past] = {}  # all, or those that `tpe_window` leaves
        self._places: dict[int, int] = {}  # Optuna's numbers for them
        self._study: optuna.Study | None = None  # until it is needed

    def learn(self, past: Past) -> None:
        is_new = past.number == self._known
        if not is_new:
            past = replace(past, memo=self._trials[past.number].memo)
        if self._study is not None and is_new:
            self._add(self._study, past)
        elif self._study is not None and past.over:
            self._finish(past)
        self._remember(past)

    def suggest(self, study_id: int = 0) -> Suggested:
        study = self.prepare()
        study.sampler = self._sampler(self._known)
        trial = study.ask(self._space)
        self._places[self._known] = trial.number
        notes = self._storage.get_trial_system_attrs(self._id_of(self._known))
        memo = draws.memo_of(trial.params, notes)
        self._notes = self._storage.get_study_system_attrs(self._id)
        self._remember(Past(self._known, memo, False, None))
        params = draws.params_of(self._spec, trial.params)
        return Suggested(study_id, params, memo, json.dumps(self._notes).encode())

    def prepare(self) -> optuna.Study:
        """Does ahead what it can of the next suggestion's work."""
        if self._study is None:
            self._storage = optuna.storages.InMemoryStorage()
            study = optuna.create_study(storage=self._storage, directions=self._goals)
            self._id = self._storage.get_study_id_from_name(study.study_name)
            for key, value in self._notes.items():
                self._storage.set_study_system_attr(self._id, key, value)
            self._places, self._lasting = {}, samplers.TPESampler()
            for past in self._trials.values():
                self._add(study, past)
            self._study = study
        return self._study

    def _remember(self, past: Past) -> None:
        self._trials[past.number] = replace(past)
        before = tpe_window.horizon(self._known)
        self._known = max(self._known, past.number + 1)
        is_due = past.number < before or tpe_window.horizon(self._known) > before
        if is_due and tpe_window.is_bounded(self._spec):
            for number in tpe_window.forgotten(self._spec, self._trials.values(), self._known):
                del self._trials[number]
                self._study = None  # Optuna cannot forget a trial

    def _add(self, study: optuna.Study, past: Past) -> None:
        memo = json.loads(past.memo)
        self._places[past.number] = len(self._places)
        for name, bounds in self._space.items():
            if isinstance(bounds, FloatDistribution):  # older versions drew from the tails too
                memo["params"][name] = min(max(memo["params"][name], bounds.low), bounds.high)
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=memo["params"],
                distributions=self._space,
                system_attrs=memo["attrs"],
            )
        )
        if past.over:
            self._finish(past)

    def _finish(self, past: Past) -> None:
        trial = self._id_of(past.number)
        # Optuna ignores a failed trial, and so would go on proposing its neighbours.
        values = self._worst if past.failed else past.values
        if past.reached:
            progress, last = past.reached
            # Optuna only sorts by a step, so it need not be whole.
            self._storage.set_trial_intermediate_value(trial, cast(int, progress), last)
            values = self._worst if math.isnan(last) else [last]
        state = TrialState.COMPLETE if values else TrialState.FAIL
        # TPE ranks every completed trial above the pruned ones, and those by how far they got, so a
        # failure is a pruned trial that got nowhere. The other samplers ignore pruned trials.
        if values and not past.values and self._spec.method == "bayes" and len(values) == 1:
            state = TrialState.PRUNED
        self._storage.set_trial_state_values(trial, state, values or None)

    def _id_of(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, self._places[number])

    def _sampler(self, number: int) -> samplers.BaseSampler:
        spec = self._spec
        seed = _seed(spec, number)
        match spec.method:
            case "bayes":
                return _Tpe(seed, self._lasting)
            case "gp":
                return samplers.GPSampler(seed=seed)
            case "cmaes":
                # CMA-ES searches only ranges, and by default draws from lists at random.
                for_lists = _Tpe(seed, self._lasting)
                return samplers.CmaEsSampler(seed=seed, independent_sampler=for_lists)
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
                return NSGAIISampler(seed=seed, population_size=population)
        return samplers.RandomSampler(seed)


class _Tpe(samplers.TPESampler):
    """Seeded for one trial. A new sampler would go through all trials to find their space."""

    def __init__(self, seed: int, lasting: samplers.TPESampler) -> None:
        super().__init__(seed=seed, n_startup_trials=draws.TPE_STARTUP)
        self._lasting = lasting

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._lasting.infer_relative_search_space(study, trial)


class NSGAIISampler(samplers.NSGAIISampler):
    """Allows for a parent that has been retried since it was chosen, and so has no values.

    It keeps Optuna's name, under which its notes are stored.
    """

    def get_parent_population(self, study: optuna.Study, generation: int) -> list[FrozenTrial]:
        parents = [x for x in super().get_parent_population(study, generation) if x.values]
        return parents if len(parents) > 1 else []  # a crossover takes two


def _seed(spec: StudySpec, number: int) -> int:
    return int(np.random.SeedSequence([(spec.seed or 0) % 2**64, number]).generate_state(1)[0])


def _distribution(domain: Domain, method: Method) -> BaseDistribution:
    match domain:
        case Choice(weights=None):
            # By position, since Optuna takes only scalars, and can't tell 1 from True.
            return distributions.CategoricalDistribution(range(len(domain.values)))
        case IntRange():
            return distributions.IntDistribution(domain.low, domain.high, log=domain.log)
        case FloatRange():
            return FloatDistribution(domain.low, domain.high, log=domain.log)
        case Normal() | Beta() if method in ("gp", "cmaes"):
            return FloatDistribution(_TAIL, 1 - _TAIL)
    return FloatDistribution(0, 1)
