"""Remembers what trials scored on their way, and finds what the others had at a trial's progress.

Each of the policy's tables holds a number for each trial:

    BRACKET COUNT             its cost at that report
    BRACKET COUNT progress    how far it had trained by then, if its trainer says
    warm-up                   the sum of the reports that the pruner leaves out
"""

from hpd.model.study import Study
from hpd.scheduler import transitions

_WARM_UP = "warm-up"
_MOST_WARM_UPS = 500


class Rungs:
    """One trial's view of its bracket."""

    def __init__(self, study: Study, trial: int, bracket: int, most: int) -> None:
        self._study, self._trial, self._bracket, self._most = study, trial, bracket, most
        self._all = study.policy.tables

    def enter(self, count: int, cost: float, progress: float | None) -> None:
        name = f"{self._bracket} {count}"
        self._put(name, cost, self._most)
        # Trainers reach the same fraction of an epoch by different sums.
        self._put(f"{name} progress", progress and round(progress, 9), self._most)

    def keep_warm_up(self, total: float) -> None:
        self._put(_WARM_UP, total, _MOST_WARM_UPS)

    def warm_up(self) -> float | None:
        return self._all.get(_WARM_UP, {}).get(self._trial)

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
        names = (name.split() for name in self._all if name.endswith(" progress"))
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
        name = f"{self._bracket} {count}"
        return self._all.get(name, {}), self._all.get(f"{name} progress", {})

    def _put(self, name: str, number: float | None, most: int) -> None:
        """Replaces what an earlier attempt left. The oldest entry makes room."""
        if number is None and self._trial not in self._all.get(name, {}):
            return
        table = self._all.setdefault(name, {})
        table.pop(self._trial, None)
        if number is not None:
            table[self._trial] = number
        if len(table) > most:
            del table[next(iter(table))]
        transitions.save_table(self._study, name)
