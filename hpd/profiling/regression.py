"""A least-squares fit that takes in only the features that earn their place."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec import Struct

from hpd.model.footprint import Features

Term = Callable[[Features], float]

#: A feature must cut the leave-one-out error to this share of what it was.
_GAIN = 0.75
_GOOD_ENOUGH = 0.01
_MOST_FEATURES = 8


class _Column(Struct):
    """A feature's values, less its overlaps with those that have been taken in."""

    rest: list[float]
    overlaps: list[float]


class Fit:
    """Gram-Schmidt, one feature at a time, which gives each point's leverage for nothing."""

    def __init__(self, points: Sequence[Features], targets: Sequence[float]) -> None:
        self._points = points
        self._terms: list[tuple[Term, list[float], float, float]] = []
        self._basis: list[list[float]] = []
        self._residuals = list(targets)
        self._leverages = [0.0] * len(points)
        #: How far each target lies above what the other points predict for it.
        self.misses = list(targets)
        self._columns: dict[Hashable, _Column] = {}  # of the candidates
        self._take(lambda _: 1.0, _Column([1.0] * len(points), []))

    def improve(self, candidates: Mapping[Hashable, Term]) -> Hashable | None:
        """Takes in the best candidate and names it, if one is good enough."""
        error = _size(self.misses)
        has_data = len(self._points) >= len(self._terms) + 3
        if error < _GOOD_ENOUGH or not has_data or len(self._terms) > _MOST_FEATURES:
            return None
        for name in candidates.keys() - self._columns.keys():
            self._columns[name] = _Column(list(map(candidates[name], self._points)), [])
        errors = {name: self._error_with(self._columns[name]) for name in candidates}
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or errors[best] > error * _GAIN:
            return None
        self._take(candidates[best], self._columns[best])
        return best

    def __call__(self, point: Features) -> float:
        coordinates: list[float] = []
        total = 0.0
        for feature, overlaps, length, weight in self._terms:
            coordinates.append((feature(point) - _dot(overlaps, coordinates)) / length)
            total += weight * coordinates[-1]
        return total

    def _error_with(self, column: _Column) -> float:
        for unit in self._basis[len(column.overlaps) :]:
            overlap = _dot(unit, column.rest)
            column.overlaps.append(overlap)
            column.rest = [x - overlap * u for x, u in zip(column.rest, unit, strict=True)]
        length = math.hypot(*column.rest)
        return _size(self._misses_with(column, length)) if 1e-6 < length < math.inf else math.inf

    def _misses_with(self, column: _Column, length: float) -> list[float]:
        scale = 1 / length**2
        slope = _dot(column.rest, self._residuals) * scale
        rows = zip(column.rest, self._residuals, self._leverages, self.misses, strict=True)
        # A point that a feature fits all by itself says nothing for that feature.
        return [
            (r - slope * x) / rest if (rest := 1.0 - h - x * x * scale) > 0.001 else old
            for x, r, h, old in rows
        ]

    def _take(self, feature: Term, column: _Column) -> None:
        length = math.hypot(*column.rest)
        self.misses = self._misses_with(column, length)
        unit = [x / length for x in column.rest]
        weight = _dot(unit, self._residuals)
        self._residuals = [r - weight * u for r, u in zip(self._residuals, unit, strict=True)]
        self._leverages = [h + u * u for h, u in zip(self._leverages, unit, strict=True)]
        self._terms.append((feature, column.overlaps, length, weight))
        self._basis.append(unit)


def _dot(a: Sequence[float], b: Sequence[float]) -> float:
    total: float = sum(map(operator.mul, a, b))
    return total


def _size(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
