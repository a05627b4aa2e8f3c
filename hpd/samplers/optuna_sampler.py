"""One study's search, on an Optuna study in memory.

A suggestion depends only on the spec and the memos, which the daemon stores. So a search that is
rebuilt after a restart goes on exactly as it would have, and does not repeat its first points.
"""

import json
import math
from collections.abc import Container
from typing import Any, cast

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
        self._conditions = {at: x for at in self._space if (x := spec.parameters[int(at)].when)}
        if spec.method == "qmc":
            self._conditions = {}  # it learns nothing, and its sequence needs every dimension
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
        if self._conditions:
            study.sampler = _Unconditional(study.sampler, self._conditions)
        trial = study.ask({at: x for at, x in self._space.items() if at not in self._conditions})
        self._places[self._known] = trial.number
        drawn = trial.params

        def draw(at: str) -> Any:
            if at not in drawn:
                drawn.update(self._draw_conditional(study, at))
            return drawn[at]

        params, _ = draws.params_of(self._spec, draw)
        notes = self._storage.get_trial_system_attrs(self._id_of(self._known))
        memo = draws.memo_of(drawn, notes)
        self._notes = self._storage.get_study_system_attrs(self._id)
        self._remember(Past(self._known, memo, False, None))
        return Suggested(study_id, params, memo, json.dumps(self._notes).encode())

    def _draw_conditional(self, study: optuna.Study, at: str) -> dict[str, Any]:
        """TPE draws it with the others of its condition, from the trials that had them."""
        when, id = self._conditions[at], self._id_of(self._known)
        space = {x: self._space[x] for x, other in self._conditions.items() if other == when}
        tpe = _Tpe(_seed(self._spec, self._known, 1 + int(at)), self._lasting)
        trial = self._storage.get_trial(id)
        drawn = tpe.sample_relative(study, trial, space) or {
            name: tpe.sample_independent(study, trial, name, x) for name, x in space.items()
        }
        for name, x in space.items():
            self._storage.set_trial_param(id, name, x.to_internal_repr(drawn[name]), x)
        return drawn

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
        space = {at: x for at, x in self._space.items() if at in memo["params"]}
        for name, bounds in space.items():
            if isinstance(bounds, FloatDistribution):  # older versions drew from the tails too
                memo["params"][name] = min(max(memo["params"][name], bounds.low), bounds.high)
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=memo["params"],
                distributions=space,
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


class _Unconditional(samplers.BaseSampler):
    """Keeps a sampler to the parameters that every trial has.

    It would also take one that all have had so far, and CMA-ES gives up once its space changes.
    """

    def __init__(self, sampler: samplers.BaseSampler, conditional: Container[str]) -> None:
        self._sampler, self._conditional = sampler, conditional

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        space = self._sampler.infer_relative_search_space(study, trial)
        return {at: x for at, x in space.items() if at not in self._conditional}

    def sample_relative(self, *arguments: Any, **more: Any) -> dict[str, Any]:
        return self._sampler.sample_relative(*arguments, **more)

    def sample_independent(self, *arguments: Any, **more: Any) -> Any:
        return self._sampler.sample_independent(*arguments, **more)


class NSGAIISampler(samplers.NSGAIISampler):
    """Allows for a parent that has been retried since it was chosen, and so has no values.

    It keeps Optuna's name, under which its notes are stored.
    """

    def get_parent_population(self, study: optuna.Study, generation: int) -> list[FrozenTrial]:
        parents = [x for x in super().get_parent_population(study, generation) if x.values]
        return parents if len(parents) > 1 else []  # a crossover takes two


def _seed(spec: StudySpec, *numbers: int) -> int:
    return int(np.random.SeedSequence([(spec.seed or 0) % 2**64, *numbers]).generate_state(1)[0])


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
