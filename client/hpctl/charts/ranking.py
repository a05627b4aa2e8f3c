"""Ranks a study's trials once, so that every chart agrees on which are the best."""

import contextlib
from functools import cached_property

import numpy

from hpctl import pbt_ancestry, queries
from hpctl.export import distributions
from hpctl.export.study_data import StudyData
from hpd.protocol.errors import Refusal
from hpd.protocol.views import BestView, TrialView


class Ranking:
    def __init__(self, data: StudyData) -> None:
        self.data, self.objectives = data, data.study.metrics
        self.trials = {trial.number: trial for trial in data.trials}
        #: The results of the completed trials, by trial number.
        self.values = {x.number: values for x in data.trials if (values := data.values(x))}
        #: The same, with lower always better.
        self.costs = {
            number: [x.sign * value for x, value in zip(self.objectives, values, strict=True)]
            for number, values in self.values.items()
        }
        self.ranked = sorted(self.costs, key=self.costs.__getitem__)
        self.dimensions = distributions.dimensions(data)
        self.varying = [x for x in self.dimensions if x.varies]
        #: Those that the search chose. A formula would take a share of its operands' importance.
        self.chosen = [x for x in self.varying if x.is_chosen]
        self.is_pbt = any(trial.member is not None for trial in data.trials)

    @property
    def best(self) -> TrialView | None:
        study = self.data.study
        if study.is_over:  # Only the daemon knows which of a script's searches counts.
            return study.best
        return self.trials[self.ranked[0]] if self.ranked else None

    @cached_property
    def best_details(self) -> BestView | None:
        """The best trial with its ties and model, or None if another has overtaken it since."""
        if not (self.best and self.data.study.best):
            return None
        found = queries.best(self.data.study.id)
        return found if found.number == self.best.number else None

    @cached_property
    def best_ancestry(self) -> list[pbt_ancestry.Stage]:
        """The best trial and its ancestors, or the leader's while none has completed."""
        with contextlib.suppress(Refusal):
            trial = self.best or pbt_ancestry.leader(self.data.study, self.data.trials)
            return pbt_ancestry.schedule(self.trials, trial.number)
        return []

    @property
    def ancestry_label(self) -> str:
        name = f"{'best' if self.best else 'leader'}: trial {self.best_ancestry[-1].trial}"
        return name + " and its ancestors" * (len(self.best_ancestry) > 1)

    @cached_property
    def front(self) -> list[int]:
        """The trials that no other beats. Of equals, the earliest stands for all."""
        front: list[int] = []
        costs = numpy.empty((len(self.ranked), len(self.objectives)))
        for number in self.ranked:  # In this order, only an earlier trial can beat it.
            is_beaten = (costs[: len(front)] <= self.costs[number]).all(axis=1).any()
            if not is_beaten:
                costs[len(front)] = self.costs[number]
                front.append(number)
        return front
