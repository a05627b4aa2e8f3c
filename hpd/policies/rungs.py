"""Remembers what trials scored on their way, and finds what the others had at a trial's progress.

Each table of `study.rungs` holds a number for each trial:

    BRACKET COUNT             its cost at that report
    BRACKET COUNT progress    how far it had trained by then, if its trainer says
    warm-up                   the sum of the reports that the median rule leaves out
    stopped                   how far it had trained when it was pruned
"""

from hpd.model.actions import Action, SaveRung
from hpd.scheduler.state import Study

#: Trials that are remembered at each rung. The median rule has many rungs.
_MOST_KEPT, _MOST_KEPT_FOR_MEDIAN = 500, 100
_EVERY_REPORT_UNTIL = 32
_WARM_UP, _STOPPED = "warm-up", "stopped"


def is_sampled(count: int) -> bool:
    """Each of the first reports, and then 16 as the count doubles."""
    return count <= _EVERY_REPORT_UNTIL or count % 2 ** (count.bit_length() - 5) == 0


def stopped_at(study: Study, trial: int) -> float | None:
    """The progress of a pruned trial, if it is known."""
    return study.rungs.get(_STOPPED, {}).get(trial)


def forget(study: Study, trial: int) -> list[Action]:
    """No other trial is compared with what this one has reported so far."""
    names = [name for name, table in study.rungs.items() if trial in table]
    for name in names:
        del study.rungs[name][trial]
    return [SaveRung(study, name) for name in names]


class Rungs:
    """One trial's view of its bracket. `saves` stores what has been changed through it."""

    def __init__(self, study: Study, trial: int, bracket: int) -> None:
        self._study, self._trial, self._bracket = study, trial, bracket
        self.saves: list[Action] = []

    def enter(self, count: int, cost: float, progress: float | None) -> None:
        rule, name = self._study.spec.early_terminate, f"{self._bracket} {count}"
        most = _MOST_KEPT_FOR_MEDIAN if rule and rule.type == "median" else _MOST_KEPT
        self._put(name, cost, most)
        # Trainers reach the same fraction of an epoch by different sums.
        self._put(f"{name} progress", progress and round(progress, 9), most)

    def keep_warm_up(self, total: float) -> None:
        self._put(_WARM_UP, total, _MOST_KEPT)

    def warm_up(self) -> float | None:
        return self._study.rungs.get(_WARM_UP, {}).get(self._trial)

    def keep_stop(self, progress: float | None) -> None:
        self._put(_STOPPED, progress, None)  # a sampler is told of every trial

    def costs_at(self, count: int) -> tuple[float | None, list[float]]:
        """The trial's own cost at that report, and in order those of the others that have trained
        as far, as they were at the same progress. Without progress, it is at the same report."""
        costs, progresses = self._tables(count)
        progress = progresses.get(self._trial)
        level = {trial: cost for trial, cost in costs.items() if progresses.get(trial) == progress}
        if progress is not None:
            level = self._on_reaching(progress, count) | level
        return level.pop(self._trial, None), sorted(level.values())

    def _on_reaching(self, progress: float, own_count: int) -> dict[int, float]:
        """Each trial's cost when it first got so far. If it did not report just then, this is the
        worse of its reports on either side, so that further training is never held against ours."""
        found: dict[int, float] = {}
        before: dict[int, tuple[float, float]] = {}
        done: set[int] = set()
        names = (name.split() for name in self._study.rungs if name.endswith(" progress"))
        for count in sorted({int(name[1]) for name in names}):
            costs, progresses = self._tables(count)
            for trial in (progresses.keys() & costs.keys()) - done:
                at, cost, last = progresses[trial], costs[trial], before.get(trial)
                if at < progress and not (last and at < last[0]):
                    before[trial] = at, cost
                    continue
                # It has got there, or begun a second stage, whose progress counts from 0 again.
                done.add(trial)
                if trial == self._trial and count != own_count:
                    return {}  # ours is in such a stage, so its progress says too little
                if at == progress:
                    found[trial] = cost
                elif at > progress and last:
                    found[trial] = max(cost, last[1])
        return found

    def _tables(self, count: int) -> tuple[dict[int, float], dict[int, float]]:
        name, rungs = f"{self._bracket} {count}", self._study.rungs
        return rungs.get(name, {}), rungs.get(f"{name} progress", {})

    def _put(self, name: str, number: float | None, most: int | None) -> None:
        """Replaces what an earlier attempt left. The oldest entry makes room."""
        if number is None and self._trial not in self._study.rungs.get(name, {}):
            return
        table = self._study.rungs.setdefault(name, {})
        table.pop(self._trial, None)
        if number is not None:
            table[self._trial] = number
        if most and len(table) > most:
            del table[next(iter(table))]
        self.saves.append(SaveRung(self._study, name))
