"""Ranks a snapshot's trials, so that every chart agrees on which are the best."""

import contextlib
from functools import cached_property

import numpy

from hpctl import lineage
from hpctl.export import space
from hpctl.export.snapshot import Snapshot
from hpd.protocol.connection import ask
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import Best, GetBest
from hpd.protocol.views import BestView, TrialView


class Standings:
    def __init__(self, taken: Snapshot) -> None:
        self.taken, self.objectives = taken, taken.study.metrics
        self.trials = {trial.number: trial for trial in taken.trials}
        #: Of the completed trials.
        self.values = {x.number: values for x in taken.trials if (values := taken.values(x))}
        signs = [1 if x.goal == "minimize" else -1 for x in self.objectives]
        #: The same, with lower always better.
        self.costs = {
            number: [sign * x for sign, x in zip(signs, values, strict=True)]
            for number, values in self.values.items()
        }
        self.ranked = sorted(self.costs, key=self.costs.__getitem__)
        self.dimensions = space.dimensions(taken)
        self.varying = [x for x in self.dimensions if x.varies]
        self.is_pbt = any(trial.member is not None for trial in taken.trials)

    @property
    def best(self) -> TrialView | None:
        study = self.taken.study
        if study.is_over:  # the daemon knows which of a script's searches counts
            return study.best
        return self.trials[self.ranked[0]] if self.ranked else None

    @cached_property
    def best_in_full(self) -> BestView | None:
        """With its ties and its model. None if another has become the best since the snapshot."""
        if not (self.best and self.taken.study.best):
            return None
        found = ask(GetBest(str(self.taken.study.id)), Best).best
        return found if found.number == self.best.number else None

    @cached_property
    def line(self) -> list[lineage.Stage]:
        """The best trial and its ancestors, or the leader's while none has completed."""
        with contextlib.suppress(Refusal):
            trial = self.best or lineage.leader(self.taken.study, self.taken.trials)
            return lineage.schedule(self.trials, trial.number)
        return []

    @property
    def line_name(self) -> str:
        """For a legend."""
        name = f"{'best' if self.best else 'leader'}: trial {self.line[-1].trial}"
        return name + " and its ancestors" * (len(self.line) > 1)

    @cached_property
    def front(self) -> list[int]:
        """The trials that no other beats. Of equals, the earliest stands for all."""
        front: list[int] = []
        costs = numpy.empty((len(self.ranked), len(self.objectives)))
        for number in self.ranked:  # so only one that came before can beat it
            if not (costs[: len(front)] <= self.costs[number]).all(axis=1).any():
                costs[len(front)] = self.costs[number]
                front.append(number)
        return front
