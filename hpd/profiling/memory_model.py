"""Predicts a trial's peak memory from its parameters. It errs high, as too little costs a retry.

There are two predictions, each raised by the worst that it would have missed an observed trial by,
and the lower one is taken:

- Scaling needs only one observation. Parameters whose names suggest a tensor's dimension are taken
  to raise memory in proportion, until a trial is seen in which one was larger and the peak was not.
- A regression on logarithms needs a few more. It finds the causes whatever they are called.
"""

import math
import re
from collections.abc import Container, Hashable, Iterable
from itertools import chain
from typing import Any

from hpd.model.footprint import Features, Observation, features_of
from hpd.profiling.regression import Fit, Term
from hpd.protocol.parameter_name_heuristics import is_size
from hpd.protocol.params import leaves

_KINDS = re.compile(
    r"model|arch|backbone|precision|[fb][pf]16|dtype|optim|checkpointing|quant", re.I
)
#: Peaks within this factor of each other call for no explanation.
_FLAT = 1.08
#: A size that has doubled and raised the peak by less than this factor is not one.
_NO_EFFECT = 1.02
_MOST_REMEMBERED = 64

#: A point's kinds, and its sizes, which are NaN where they are not numbers.
_Shape = tuple[list[float | str | None], list[float]]


class MemoryModel:
    def __init__(self, observations: Iterable[Observation], switches: Container[str] = ()) -> None:
        """`switches` decide which other parameters a trial has, as one for LoRA does."""
        observations = list(observations)
        self.predictions: dict[int, int | None] = {}  # by trial
        first: dict[str, Any] = {}
        for observation in observations if switches else observations[:1]:
            first = {".".join(path): x for path, x in leaves(observation.params)} | first
        self._sizes = [name for name, x in first.items() if type(x) is int and is_size(name, x)]
        choices = (name for name, x in first.items() if isinstance(x, str | bool))
        self._kinds = [name for name in choices if name in switches or _KINDS.search(name)]
        peaks = [observation.peak for observation in observations]
        self._scaling_margin = spread = math.log(max(peaks)) - math.log(min(peaks))
        is_flat = spread <= math.log(_FLAT)
        # A model is made after every trial, which would be much of the cost of a very short one.
        self._constant = max(peaks) if is_flat and not (self._sizes or self._kinds) else None
        if self._constant:
            return
        self._points = [observation.features for observation in observations]
        self._peaks = list(map(math.log, peaks))
        self._ascending = sorted(range(len(self._peaks)), key=self._peaks.__getitem__)
        self._shapes = [self._shape(point) for point in self._points]
        self._causes: set[str] = set()
        if not is_flat:
            self._find_causes()
        self._sizes = [
            name
            for at, name in enumerate(self._sizes)
            if name in self._causes or not self._is_refuted(at)
        ]
        self._shapes = [self._shape(point) for point in self._points]
        if not is_flat:
            misses = (x - self._scaled(self._shapes[at], at) for at, x in enumerate(self._peaks))
            self._scaling_margin = max(0.0, *misses)

    def predict_once(self, trial: int, params: dict[str, Any]) -> int | None:
        """A waiting trial is asked about at every event."""
        if trial not in self.predictions:
            if len(self.predictions) >= _MOST_REMEMBERED:
                self.predictions.clear()
            self.predictions[trial] = self.predict(params)
        return self.predictions[trial]

    def predict(self, params: dict[str, Any]) -> int | None:
        """None for a kind of trial that has not been seen, such as another model."""
        if self._constant:
            return self._constant
        point = features_of(params)
        for name in (*self._kinds, *self._causes):
            if isinstance(point.get(name), str) and point[name] not in self._seen(name):
                return None
        shape = self._shape(point)
        if not self._causes:
            # Whatever made peaks differ is unexplained, but a margin must not exceed all of them.
            ceiling = max(self._peaks) + min(_excess(shape, other) for other in self._shapes)
            return _bytes(min(self._scaled(shape) + self._scaling_margin, ceiling))
        inside, beyond = dict(point), 0.0
        for name in self._ranges.keys() & {*self._causes, *self._sizes}:
            if isinstance(value := point.get(name), float):
                low, high = self._ranges[name]
                inside[name] = min(max(value, low), high)
                beyond += max(value - high, 0)
        fitted = self._fit(inside) + max(0.0, *self._fit.misses) + beyond
        if self._causes <= {*self._sizes, *self._kinds}:
            fitted = min(fitted, self._scaled(shape) + self._scaling_margin)
        return _bytes(fitted)

    def _is_refuted(self, size: int) -> bool:
        """By two trials of a kind, if no other size could have hidden its effect."""
        shapes = [(self._shapes[at], self._peaks[at]) for at in self._ascending]
        for shape, peak in shapes:
            for other, its_peak in reversed(shapes):
                if peak > its_peak + math.log(_NO_EFFECT):
                    break
                has_doubled = shape[1][size] - other[1][size] > math.log(1.99)
                if has_doubled and shape[0] == other[0] and not _excess(other, shape):
                    return True
        return False

    def _seen(self, name: str) -> set[float | str | None]:
        return {point.get(name) for point in self._points}

    def _shape(self, point: Features) -> _Shape:
        sizes = [x if isinstance(x := point.get(name), float) else math.nan for name in self._sizes]
        return [point.get(name) for name in self._kinds], sizes

    def _scaled(self, shape: _Shape, leave_out: int | None = None) -> float:
        """The least bound that a trial of its kind gives, or else the highest of any."""
        alike, unlike = math.inf, -math.inf
        for at in self._ascending:
            if self._peaks[at] >= alike:
                break
            if at != leave_out:
                other = self._shapes[at]
                bound = self._peaks[at] + _excess(shape, other)
                if shape[0] != other[0]:
                    unlike = max(unlike, bound)
                elif bound < alike:
                    alike = bound
        return alike if alike < math.inf else unlike

    def _find_causes(self) -> None:
        self._fit = Fit(self._points, self._peaks)
        self._ranges: dict[str, tuple[float, float]] = {}
        plain: dict[Hashable, tuple[str, Term]] = {}
        for name in dict.fromkeys(chain.from_iterable(self._points)):
            values = self._seen(name)
            if numbers := [value for value in values if isinstance(value, float)]:
                self._ranges[name] = min(numbers), max(numbers)
                plain[name] = name, _number(name, min(numbers))
            levels = sorted(value for value in values if isinstance(value, str))
            plain |= {(name, level): (name, _is(name, level)) for level in levels[:10]}
        candidates: dict[Hashable, Term] = {key: feature for key, (_, feature) in plain.items()}
        taken: list[Term] = []
        while (key := self._fit.improve(candidates)) is not None:
            feature = candidates.pop(key)
            if key in plain:
                self._causes.add(plain[key][0])
                taken.append(feature)
                # Memory is a fixed part plus products, which curves even in logarithms.
                for at, other in enumerate(taken):
                    candidates["times", key, at] = _times(feature, other)


def _excess(shape: _Shape, other: _Shape) -> float:
    total = 0.0
    for size, theirs in zip(shape[1], other[1], strict=True):
        if size > theirs:
            total += size - theirs
    return total


def _number(name: str, low: float) -> Term:
    return lambda point: value - low if isinstance(value := point.get(name), float) else 0.0


def _is(name: str, level: str) -> Term:
    return lambda point: float(point.get(name) == level)


def _times(one: Term, other: Term) -> Term:
    return lambda point: one(point) * other(point)


def _bytes(logarithm: float) -> int:
    return round(math.exp(min(logarithm, 42)))
