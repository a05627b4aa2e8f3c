"""Tells the folds and repeats of a script apart, and finds the summary that it gives after them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hpd.trial.constants import CLAIMS
from hpd.trial.shim.metric_labels import position
from hpd.trial.shim.printed_metrics import Reading, any_of
from hpd.trial.wire import Origin

_COUNTED = ("fold", "seed", "run", "repeat", "repetition", "split", "trial", "experiment")
_COUNTER = re.compile(
    "(" + any_of(_COUNTED, not_after=r"\w/-") + ")"
    r"(?:_id|_idx| no\.?)?[\"']?[ \t=:#\[]{0,4}(\d{1,10})(?:\.0)?(?![\w]|[.:-]\d)"
)
MEAN = re.compile(
    r"(?i)(?<![a-z])(mean|avg|average|cv|oof|overall|cross.?valid\w*|\d+.folds?)(?![a-z])"
)
SUMMARY = Origin(CLAIMS["summary"], "summary")
_WORD = re.compile(r"[a-z0-9]+")
_MOST_KEPT = 1000
_order = itertools.count(1)


class _Candidate(NamedTuple):
    """A value that may be the script's summary of its folds. The one that sorts last is taken."""

    evidence: int  # 2: it is their mean. 1: it is called that. 0: it only comes after them
    claim: int
    order: int
    value: float
    is_novel: bool = True  # no line or report like it came before
    origin: Origin = SUMMARY


class Folds:
    """Which fold the script is in: as its splitter or its Trainer says, or else as it prints."""

    def __init__(self) -> None:
        self.label = ""
        self._counters: dict[str, str] = {}
        self._position: tuple[int, ...] = ()
        self._is_in_splitter = self._has_values = False

    def on_text(self, text: str) -> bool:
        """Says whether it names a fold."""
        counters = dict(_COUNTER.findall(text.lower()))
        if not counters and not self._counters:
            return False
        before, self._position = self._position, position(text) or self._position
        goes_on = bool(before) and self._position > before
        for word, number in counters.items():
            earlier, self._counters[word] = self._counters.get(word), number
            if earlier == number or (goes_on and word != "fold"):  # say, a new seed each epoch
                continue
            # A first number may name the values that came before it, as in `fold 0 is done`.
            if not self._has_values or not (earlier is None or self._is_in_splitter):
                self._begin(f"{word} {number}")
        return "fold" in counters

    def on_split(self, number: int | None) -> None:
        """The script's loop over a splitter has reached this fold, or has ended."""
        self._is_in_splitter = number is not None
        if number is not None:
            self._begin(f"fold {number}")
        elif not self._has_values:
            self.label = ""

    def on_training(self, label: str) -> None:
        self.label = label

    def on_value(self) -> None:
        self._has_values = True

    def _begin(self, label: str) -> None:
        self.label, self._has_values = label, False


class SummaryFinder:
    """Follows one objective's series, and the values that may be their summary."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._series: dict[Origin, list[float]] = {}  # the last, lowest, highest and kept value
        self._shapes: set[object] = set()
        self._candidates: dict[object, _Candidate] = {}
        #: Where a series' count of epochs began again, its values there: the ends of repeats that
        #: have no label, or of stages. Only their mean, given afterwards, shows which.
        self._ends: dict[Origin, list[float]] = {}
        self._positions: dict[Origin, tuple[int, ...]] = {}

    def is_summary(
        self, reading: Reading, shape: object, origin: Origin, names_a_fold: bool
    ) -> bool:
        """Considers a value that no trainer gave. Says whether it belongs to none of the folds."""
        is_novel = shape not in self._shapes and len(self._shapes) < _MOST_KEPT
        if is_novel:
            self._shapes.add(shape)
        self._candidates.pop(shape, None)
        folds, claim = self._folds(), origin.claim
        if is_novel and not names_a_fold and not folds and self._sums_up(reading, shape):
            return True
        if names_a_fold or (len(folds) < 2 and not is_novel):
            return False
        is_repeat = any(_matches(reading, x) for values in self._series.values() for x in values)
        if len(folds) < 2:
            return self._is_closing(reading, shape, origin, is_repeat)
        is_called_mean = MEAN.search(reading.before)
        if claim < min(self._best_claim(), CLAIMS[""]) and not is_called_mean:
            return False  # its label says that it is something else
        means = [sum(values) / len(folds) for values in zip(*folds)]
        if not is_novel:
            # A line like those of the folds may be the last one's own, and equal a mean by chance.
            means = [] if position(reading.before) else means[:1] if is_repeat else means
        if any(_matches(reading, mean) for mean in means):
            evidence = 2
        elif is_novel and claim > CLAIMS["train"] and is_called_mean:
            evidence = 1
        elif is_novel and not is_repeat and _is_unlabelled(claim, reading.before):
            evidence = 0
        else:
            return False
        self._candidates[shape] = _Candidate(evidence, claim, next(_order), reading.value, is_novel)
        return is_novel

    def consider(self, reading: Reading) -> None:
        """A value under another name, such as `mean_accuracy`. A mean is given only once."""
        if not _is_mean_of(reading.name, self._name):
            return
        if reading.name in self._shapes:
            self._candidates.pop(reading.name, None)
        elif len(self._shapes) < _MOST_KEPT:
            self._shapes.add(reading.name)
            self._sums_up(reading, reading.name)

    def add(self, origin: Origin, value: float, shape: object, where: tuple[int, ...] = ()) -> None:
        """A value of one of the series. What seemed a summary may have been part of a fold."""
        if origin in self._series or len(self._series) < _MOST_KEPT:
            ends = self._ends.setdefault(origin, [])
            begins_again = origin in self._series and where <= self._positions[origin]
            if begins_again and len(ends) < _MOST_KEPT:
                ends.append(self._series[origin][0])
            self._positions[origin] = where
            _, low, high, _ = self._series.get(origin, [value] * 4)
            self._series[origin] = [value, min(low, value), max(high, value), value]
        if self._candidates and origin.claim == self._best_claim():
            for key, candidate in list(self._candidates.items()):
                if key != shape and not (candidate.evidence and candidate.is_novel):
                    del self._candidates[key]

    def keep(self, origin: Origin, value: float) -> None:
        if origin in self._series:
            self._series[origin][3] = value

    def forget(self, origin: Origin | None) -> None:
        """None stands for all the series so far."""
        self._series = {x: y for x, y in self._series.items() if origin not in (None, x)}

    def summary(self) -> Iterator[tuple[float, Origin]]:
        ranked = sorted(self._candidates.values())
        if ranked and (ranked[-1].evidence or len(ranked) == 1):
            yield ranked[-1].value, ranked[-1].origin

    def _sums_up(self, reading: Reading, shape: object) -> bool:
        """Whether it is called a mean, and is that of the folds, be they labelled or not."""
        if not self._series or not MEAN.search(f"{reading.before} {reading.name}"):
            return False
        leader, labelled = max(self._series), self._folds()
        folds = labelled or [[x] for x in (*self._ends[leader], self._series[leader][0])]
        means = (sum(values) / len(folds) for values in zip(*folds))
        # The folds' values were rounded for printing too.
        if len(folds) < 2 or not any(_matches(reading, mean, roundings=2) for mean in means):
            return False
        is_novel = bool(labelled)
        self._candidates[shape] = _Candidate(2, leader.claim, next(_order), reading.value, is_novel)
        return True

    def _is_closing(self, reading: Reading, shape: object, origin: Origin, is_repeat: bool) -> bool:
        """After lines of `val loss` or `test loss`, a script may end by giving its result under
        the bare name. If no more follow, that is the last value of their series."""
        leader = max(self._series, default=origin)
        is_closing = (
            origin == Origin(CLAIMS[""], "")
            and leader in (Origin(CLAIMS["val"], "val"), Origin(CLAIMS["test"], "test"))
            and origin not in self._series
            and (is_repeat or not reading.before)
        )
        if is_closing:
            self._candidates = {shape: _Candidate(0, leader.claim, 0, reading.value, origin=leader)}
        return is_closing

    def _best_claim(self) -> int:
        return max((origin.claim for origin in self._series), default=0)

    def _folds(self) -> list[list[float]]:
        if len(self._series) < 2:
            return []
        best = self._best_claim()
        folds = [(x, values) for x, values in self._series.items() if x.claim == best]
        # `loss` beside `test loss` are rivals too, but nothing sums them up.
        is_repeated = best >= CLAIMS["other"] or any(_COUNTER.search(x.label) for x, _ in folds)
        return [values for _, values in folds] if is_repeated else []


def _matches(reading: Reading, value: float, roundings: int = 1) -> bool:
    return abs(value - reading.value) <= roundings * reading.margin + 1e-6 * abs(value)


def _is_mean_of(name: str, objective: str) -> bool:
    """`Mean`, `cv_score` and `mean_val_accuracy` are means of `val_acc`, and `mean_f1` is not."""
    own = (*_WORD.findall(objective.lower()), "score")
    words = _WORD.findall(MEAN.sub(" ", name).lower())
    return all(any(x.startswith(y) or y.startswith(x) for y in own) for x in words)


def _is_unlabelled(claim: int, before: str) -> bool:
    plain = ("reported", "logged", "val", "logged val", "", "logged plain")
    is_plain = any(claim == CLAIMS[kind] for kind in plain)
    return is_plain and "test" not in before.lower()
