"""Predicts a trial's peak memory from its parameters. It errs high, as too little costs a retry.

There are two predictions, each raised by the worst that it would have missed an observed trial by,
and the lower one is taken:

- Scaling needs only one observation. Parameters whose names say that they drive memory are taken
  to do so in proportion, and never to save any.
- A regression on logarithms needs a few more. It finds the drivers whatever they are called.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from hpd.core.records import Observation
from hpd.core.regression import Fit

_SIZES = re.compile(
    r"batch|(^|_)bs$|seq|len|token|context|block|hidden|dim|size|width|depth|layer|head|channel"
    r"|filter|unit|rank|beam|resolution|expert|embed",
    re.IGNORECASE,
)
_KINDS = re.compile(
    r"model|arch|backbone|precision|[fb][pf]16|dtype|optim|checkpointing|quant", re.I
)
#: Peaks within this factor of each other call for no explanation.
_FLAT = 1.08
_MOST_REMEMBERED = 64

#: Positive numbers as their logarithms; all else as text.
Point = dict[str, float | str]
Feature = Callable[[Point], float]


class Estimator:
    def __init__(self, observations: Iterable[Observation]) -> None:
        observations = list(observations)
        self.predictions: dict[int, int | None] = {}  # by trial
        self._points = [_point(observation.params) for observation in observations]
        self._peaks = [math.log(observation.peak) for observation in observations]
        self._seen = {name: {point.get(name) for point in self._points} for name in self._points[0]}
        self._ranges = {
            name: (min(numbers), max(numbers))
            for name, values in self._seen.items()
            if (numbers := [value for value in values if isinstance(value, float)])
        }
        first = _flatten(observations[0].params)
        self._sizes = [name for name, x in first.items() if type(x) is int and _SIZES.search(name)]
        self._kinds = [name for name, x in first.items() if _is_kind(name, x)]
        self._drivers: set[str] = set()
        self._fit = Fit(self._points, self._peaks)
        spread = max(self._peaks) - min(self._peaks)
        self._scaling_margin = spread
        if spread > math.log(_FLAT):
            self._find_drivers()
            self._scaling_margin = max(
                0.0,
                *(peak - self._scaled(self._points[at], at) for at, peak in enumerate(self._peaks)),
            )

    def predict_once(self, trial: int, params: Mapping[str, Any]) -> int | None:
        """A waiting trial is asked about at every event."""
        if trial not in self.predictions:
            if len(self.predictions) >= _MOST_REMEMBERED:
                self.predictions.clear()
            self.predictions[trial] = self.predict(params)
        return self.predictions[trial]

    def predict(self, params: Mapping[str, Any]) -> int | None:
        """None for a kind of trial that has not been seen, such as another model."""
        point = _point(params)
        for name in (*self._kinds, *self._drivers):
            if isinstance(point.get(name), str) and point[name] not in self._seen[name]:
                return None
        if not self._drivers:
            # Whatever made peaks differ is unexplained, but a margin must not exceed all of them.
            ceiling = max(self._peaks) + min(self._excess(point, x) for x in self._points)
            return _bytes(min(self._scaled(point) + self._scaling_margin, ceiling))
        inside, beyond = dict(point), 0.0
        for name in self._ranges.keys() & {*self._drivers, *self._sizes}:
            if isinstance(value := point.get(name), float):
                low, high = self._ranges[name]
                inside[name] = min(max(value, low), high)
                beyond += max(value - high, 0)
        fitted = self._fit(inside) + max(0.0, *self._fit.misses) + beyond
        if self._drivers <= {*self._sizes, *self._kinds}:
            fitted = min(fitted, self._scaled(point) + self._scaling_margin)
        return _bytes(fitted)

    def _scaled(self, point: Point, leave_out: int | None = None) -> float:
        alike: list[float] = []
        unlike: list[float] = []
        for at, other in enumerate(self._points):
            if at != leave_out:
                bound = self._peaks[at] + self._excess(point, other)
                is_alike = all(point.get(name) == other.get(name) for name in self._kinds)
                (alike if is_alike else unlike).append(bound)
        return min(alike) if alike else max(unlike)

    def _excess(self, point: Point, other: Point) -> float:
        pairs = ((point.get(name), other.get(name)) for name in self._sizes)
        return sum(max(a - b, 0) for a, b in pairs if isinstance(a, float) and isinstance(b, float))

    def _find_drivers(self) -> None:
        plain: dict[Hashable, tuple[str, Feature]] = {}
        for name, values in self._seen.items():
            if name in self._ranges:
                plain[name] = name, _number(name, self._ranges[name][0])
            levels = sorted(value for value in values if isinstance(value, str))
            plain |= {(name, level): (name, _is(name, level)) for level in levels[:10]}
        candidates: dict[Hashable, Feature] = {key: feature for key, (_, feature) in plain.items()}
        taken: list[Feature] = []
        while (key := self._fit.improve(candidates)) is not None:
            feature = candidates.pop(key)
            if key in plain:
                self._drivers.add(plain[key][0])
                taken.append(feature)
                # Memory is a fixed part plus products, which curves even in logarithms.
                for at, other in enumerate(taken):
                    candidates["times", key, at] = _times(feature, other)


def _is_kind(name: str, value: object) -> bool:
    return isinstance(value, str | bool) and bool(_KINDS.search(name))


def _number(name: str, low: float) -> Feature:
    return lambda point: value - low if isinstance(value := point.get(name), float) else 0.0


def _is(name: str, level: str) -> Feature:
    return lambda point: float(point.get(name) == level)


def _times(one: Feature, other: Feature) -> Feature:
    return lambda point: one(point) * other(point)


def _point(params: Mapping[str, Any]) -> Point:
    return {
        name: math.log(value) if type(value) in (int, float) and value > 0 else _level(value)
        for name, value in _flatten(params).items()
    }


def _level(value: object) -> str:
    return "negative" if isinstance(value, float) and value < 0 else repr(value)


def _flatten(params: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in params.items():
        flat |= (
            _flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat


def _bytes(logarithm: float) -> int:
    return round(math.exp(min(logarithm, 42)))
