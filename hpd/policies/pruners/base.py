"""The interface of a stopping rule, and the arithmetic that rules share.

A rung is a count of reports at which trials are compared. A cost is a value signed so that lower is
better, and is infinite for NaN.
"""

import math
from typing import ClassVar

from msgspec import Struct

from hpd.protocol.spec import EarlyTerminate, Objective

_EVERY_REPORT_UNTIL = 32


class Comparison(Struct, frozen=True):
    """One trial beside the others that have trained as far."""

    objective: Objective
    report: int  # how often it has reported
    rung: int
    cost: float  # its score at the rung
    best_cost: float  # of all its reports
    others: list[float]  # their scores at the rung, as costs, best first

    @property
    def finite_others(self) -> list[float]:
        return [cost for cost in self.others if math.isfinite(cost)]

    def describe(self, cost: float) -> str:
        value = self.objective.sign * cost if math.isfinite(cost) else math.nan
        return f"{self.objective.name} {value:.5g}"

    def describe_place(self, cost: float, others: list[float]) -> str:
        place = count_ahead(cost, others) + 1
        last = 0 if 11 <= place % 100 <= 13 else place % 10
        suffix = {1: "st", 2: "nd", 3: "rd"}.get(last, "th")
        where = f" at report {self.rung}" * (self.rung != self.report)
        return f"{self.describe(cost)} ranks {place}{suffix} of {len(others) + 1}{where}"


class Pruner:
    #: Else its settings have no rungs, and it judges from `min_iter` on.
    uses_rungs: ClassVar[bool] = True
    #: So many trials are remembered at each rung.
    remembers: ClassVar[int] = 500

    def __init__(self, settings: EarlyTerminate) -> None:
        self.settings = settings

    def warm_up(self) -> int:
        """How many of a trial's first reports count for nothing."""
        return 0

    def rung_at(self, report: int, bracket: int) -> int | None:
        """The rung at which a trial is compared when it makes this report, if any."""
        if self.uses_rungs:
            return report if report in self.settings.rungs[bracket:] else None
        first = self.settings.min_iter
        return report if report == first or (report > first and is_sampled(report)) else None

    def score(self, last: float, mean: float) -> float:
        """What stands for a trial at a rung. The mean is of its reports since the warm-up."""
        return last

    def why_stop(self, trial: Comparison) -> str | None:
        """None lets the trial go on."""
        raise NotImplementedError


def is_sampled(report: int) -> bool:
    """Each of the first reports, and then 16 as the count doubles."""
    return report <= _EVERY_REPORT_UNTIL or report % 2 ** (report.bit_length() - 5) == 0


def count_ahead(cost: float, others: list[float]) -> int:
    return sum(other < cost for other in others)


def is_worse(cost: float, limit: float) -> bool:
    """Rounding in a mean must not break a tie."""
    return cost > limit and not math.isclose(cost, limit, rel_tol=1e-12)


def quantile(ordered: list[float], share: float) -> float:
    """Interpolated, as NumPy's is."""
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)
