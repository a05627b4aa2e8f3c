"""A least-squares fit that takes in only the features that earn their place."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

X = TypeVar("X")

#: A feature must cut the leave-one-out error to this share of what it was.
_GAIN = 0.75
_GOOD_ENOUGH = 0.01
_MOST_FEATURES = 8


class Fit(Generic[X]):
    """Gram-Schmidt, one feature at a time, which gives each point's leverage for nothing."""

    def __init__(self, points: Sequence[X], targets: Sequence[float]) -> None:
        self._points = points
        self._terms: list[tuple[Callable[[X], float], list[float], float, float]] = []
        self._basis: list[list[float]] = []
        self._residuals = list(targets)
        self._leverages = [0.0] * len(points)
        #: How far each target lies above what the other points predict for it.
        self.misses = list(targets)
        self._add(lambda _: 1.0, keep=True)

    def improve(self, candidates: Mapping[Hashable, Callable[[X], float]]) -> Hashable | None:
        """Takes in the best candidate and names it, if one is good enough."""
        error = _size(self.misses)
        has_data = len(self._points) >= len(self._terms) + 3
        if error < _GOOD_ENOUGH or not has_data or len(self._terms) > _MOST_FEATURES:
            return None
        errors = {name: self._add(feature, keep=False) for name, feature in candidates.items()}
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or errors[best] > error * _GAIN:
            return None
        self._add(candidates[best], keep=True)
        return best

    def __call__(self, point: X) -> float:
        coordinates: list[float] = []
        total = 0.0
        for feature, overlaps, length, weight in self._terms:
            coordinates.append((feature(point) - _dot(overlaps, coordinates)) / length)
            total += weight * coordinates[-1]
        return total

    def _add(self, feature: Callable[[X], float], keep: bool) -> float:
        column = [feature(point) for point in self._points]
        overlaps = []
        for unit in self._basis:
            overlaps.append(_dot(unit, column))
            column = [x - overlaps[-1] * u for x, u in zip(column, unit, strict=True)]
        length = math.sqrt(_dot(column, column))
        if not 1e-6 < length < math.inf:
            return math.inf
        unit = [x / length for x in column]
        weight = _dot(unit, self._residuals)
        residuals = [r - weight * u for r, u in zip(self._residuals, unit, strict=True)]
        leverages = [h + u * u for h, u in zip(self._leverages, unit, strict=True)]
        # A point that a feature fits all by itself says nothing for that feature.
        misses = [
            r / (1 - h) if h < 0.999 else old
            for r, h, old in zip(residuals, leverages, self.misses, strict=True)
        ]
        if keep:
            self._terms.append((feature, overlaps, length, weight))
            self._basis.append(unit)
            self._residuals, self._leverages, self.misses = residuals, leverages, misses
        return _size(misses)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    return sum(map(float.__mul__, a, b))


def _size(values: Sequence[float]) -> float:
    return math.sqrt(_dot(values, values) / len(values))
