"""Computes parameter values, from a quantile in [0, 1] or from a point's number on a grid."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import accumulate
from typing import Any

from hpd.protocol.errors import Refusal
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
            return point if domain.q is None else _times(domain.q, round(point / domain.q))
        case Beta():
            return snap(FloatRange(0.0, 1.0, q=domain.q), _beta_quantile(domain, inside))


def snap(domain: FloatRange, point: float) -> int | float:
    """The nearest value that the range allows."""
    if domain.q is None:
        return min(max(point, domain.low), domain.high)
    steps = multiples(domain)
    return _times(domain.q, min(max(round(point / domain.q), steps[0]), steps[-1]))


def multiples(domain: FloatRange) -> range:
    """Each k for which k * q lies in the range. Decimal, since 0.3 / 0.1 is not 3 in floats."""
    low, high, q = (Decimal(repr(x)) for x in (domain.low, domain.high, domain.q))
    return range(math.ceil(low / q), math.floor(high / q) + 1)


def grid_size(parameters: Sequence[Parameter]) -> int:
    return math.prod(_axis(parameter)[0] for parameter in parameters)


def grid_point(parameters: Sequence[Parameter], number: int) -> dict[str, Any]:
    """Point `number` of the grid, computed without listing the others.

    Each axis is shifted by the positions on the faster ones, so that every parameter varies from
    the start. The first few trials then say something about the whole grid, and one bad value
    cannot make them all fail.
    """
    values = []
    shift = 0
    for parameter in reversed(parameters):
        size, value = _axis(parameter)
        number, digit = divmod(number, size)
        values.append(value((digit + shift) % size))
        shift += digit
    return nest(parameters, values[::-1])


def nest(parameters: Sequence[Parameter], values: Sequence[Any]) -> dict[str, Any]:
    """The dict that a trial is given: one value for each parameter, with groups nested."""
    params: dict[str, Any] = {}
    for parameter, value in zip(parameters, values, strict=True):
        group = params
        for part in parameter.path[:-1]:
            group = group.setdefault(part, {})
        group[parameter.path[-1]] = value
    return params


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


def _times(q: int | float, k: int) -> int | float:
    return q * k if isinstance(q, int) else float(Decimal(repr(q)) * k)


def _axis(parameter: Parameter) -> tuple[int, Callable[[int], Any]]:
    """How many values a grid has for the parameter, and a function from an index to its value."""
    match parameter.domain:
        case Constant(value):
            return 1, lambda index: value
        case Choice(values):
            return len(values), lambda index: values[index]
        case IntRange(low, high):
            return high - low + 1, lambda index: low + index
        case FloatRange(q=int() | float() as q, log=False) as domain:
            steps = multiples(domain)
            return steps.stop - steps.start, lambda index: _times(q, steps[index])
    raise Refusal(
        f"parameters.{parameter.name}: a grid cannot walk a continuous range. "
        "List its `values`, or use another method, such as bayes."
    )
