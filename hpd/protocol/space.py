"""Computes parameters' values from quantiles in [0, 1]."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import accumulate
from random import Random
from typing import Any

from hpd.protocol.dependencies import params_from
from hpd.protocol.spec import (
    Beta,
    Choice,
    Constant,
    Domain,
    FloatRange,
    IntRange,
    Normal,
    Parameter,
)

_EDGE = 1e-9  # keeps the inverse of the normal distribution finite


def value_at(domain: Domain, position: float) -> Any:
    """The value below which the share `position` of the distribution lies."""
    inside = min(max(position, _EDGE), 1 - _EDGE)
    match domain:
        case Constant():
            return domain.value
        case Choice():
            edges = list(accumulate(domain.weights or [1.0] * len(domain.values)))
            return domain.values[bisect_right(edges, min(position, 1 - _EDGE) * edges[-1])]
        case IntRange():
            point = _between(domain.low - 0.5, domain.high + 0.5, domain.log, position)
            return min(max(round(point), domain.low), domain.high)
        case FloatRange():
            return snap(domain, _between(domain.low, domain.high, domain.log, position))
        case Normal():
            from statistics import NormalDist

            point = NormalDist(domain.mu, domain.sigma).inv_cdf(inside)
            point = math.exp(min(point, 700)) if domain.log else point
            return point if domain.q is None else multiple(domain.q, round(point / domain.q))
        case Beta():
            return snap(FloatRange(0.0, 1.0, q=domain.q), _beta_quantile(domain, inside))


def at_random(
    parameters: Sequence[Parameter], generator: Random, given: Mapping[str, Any]
) -> dict[str, Any]:
    """A trial's parameters, of which those that are not given by dotted name are drawn."""
    positions = {each.name: generator.random() for each in parameters}
    return params_from(parameters, lambda name, x: given.get(name, value_at(x, positions[name])))


def snap(domain: FloatRange, point: float) -> int | float:
    """The nearest value that the range allows."""
    if domain.q is None:
        return min(max(point, domain.low), domain.high)
    steps = multiples(domain)
    return multiple(domain.q, min(max(round(point / domain.q), steps[0]), steps[-1]))


def multiples(domain: FloatRange) -> range:
    """Each k for which k * q lies in the range. Decimal, since 0.3 / 0.1 is not 3 in floats."""
    low, high, q = (Decimal(repr(x)) for x in (domain.low, domain.high, domain.q))
    return range(math.ceil(low / q), math.floor(high / q) + 1)


def _between(low: float, high: float, log: bool, position: float) -> float:
    if log:
        return math.exp(_between(math.log(low), math.log(high), False, position))
    return low * (1 - position) + high * position


def _beta_quantile(domain: Beta, share: float) -> float:
    """Found by bisection, because SciPy is not a dependency of the client or the daemon."""
    low, high = 0.0, 1.0
    while low < (middle := (low + high) / 2) < high:
        if _beta_share_below(domain.a, domain.b, middle) < share:
            low = middle
        else:
            high = middle
    return high


def _beta_share_below(a: float, b: float, x: float) -> float:
    """The regularised incomplete beta function, for x strictly between 0 and 1."""
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    front = math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta)
    if x < (a + 1) / (a + b + 2):
        return front * _beta_series(a, b, x)
    return 1 - front * _beta_series(b, a, 1 - x)  # from the nearer end, where its terms shrink


def _beta_series(a: float, b: float, x: float) -> float:
    """The hypergeometric function F(a + b, 1; a + 1; x), over a."""
    total, term, n = 0.0, 1 / a, 0
    while total + term != total:
        total += term
        term *= x * (a + b + n) / (a + 1 + n)
        n += 1
    return total


def multiple(q: int | float, k: int) -> int | float:
    return q * k if isinstance(q, int) else float(Decimal(repr(q)) * k)
