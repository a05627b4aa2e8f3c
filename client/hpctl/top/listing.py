"""The trials of one study that have been heard of, in the chosen order and through the filter."""

import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from hpctl.terminal import metric_columns, phrases
from hpd.protocol.live_view import TrialRow
from hpd.protocol.spec import Objective

#: A built-in order, or `=` and the name of a parameter.
ORDERS = ("newest", "best", "time", "memory")
_LIVE = {"running": 0, "waiting": 1, "paused": 2}
_COMPARISON = re.compile(r"(.+?)(<=|>=|<|>)(.+)")
_LAST = (3, 0)


def is_live(row: TrialRow) -> bool:
    return row.trial.state in _LIVE


def parameters(row: TrialRow) -> dict[str, Any]:
    """Those in groups get dotted names."""

    def walk(group: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in group.items():
            if isinstance(value, dict) and value:
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", value

    return dict(walk(row.trial.params, ""))


def score(row: TrialRow, metrics: list[Objective], at: int = 0) -> float | None:
    """Its result, or else its latest report."""
    trial = row.trial
    if at < len(metrics):
        return trial.values[at] if trial.values else metric_columns.so_far(trial, metrics[at].name)
    return row.curve[-1] if row.curve else None


def seconds(row: TrialRow) -> float | None:
    spans = [(x.ended or time.time()) - x.started for x in row.trial.attempts if x.started]
    return sum(spans) if spans else None


def memory(row: TrialRow) -> tuple[int | None, int | None]:
    """Its use and its lease: of a card, or of RAM if it has none. The use is the peak once over."""
    if not row.trial.attempts or row.trial.state == "waiting":
        return None, None
    last = row.trial.attempts[-1]
    if not last.gpus:
        return last.memory_peak, last.memory
    return last.gpu_peak if row.gpu_used is None else row.gpu_used, last.gpu_memory


class Listing:
    def __init__(self) -> None:
        self.rows: dict[int, TrialRow] = {}
        self.metrics: list[Objective] = []
        self.order, self.is_reversed, self.filter = "newest", False, ""
        self.shown: list[int] = []
        self._first: dict[str, Any] = {}  # value of each parameter
        self._varied: set[str] = set()
        self._places: dict[int, tuple[Any, ...]] = {}  # sort keys of those that pass the filter

    @property
    def needs_everything(self) -> bool:
        return bool(self.order != "newest" or self.is_reversed or self.filter)

    @property
    def varying(self) -> list[str]:
        return [name for name in self._first if name in self._varied or len(self.rows) == 1]

    def take(self, rows: list[TrialRow]) -> None:
        passes = self._sieve()
        for row in rows:
            self.rows[row.key] = row
            self._places.pop(row.key, None)
            if passes(row):
                self._places[row.key] = self._place(row)
            if len(self._varied) < len(self._first) or row.trial.params.keys() - self._varied:
                for name, value in parameters(row).items():
                    if self._first.setdefault(name, value) != value:
                        self._varied.add(name)
        self.shown = sorted(self._places, key=self._places.__getitem__)

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            del self.rows[key]
            self._places.pop(key, None)
        self.take([])

    def arrange(self, order: str, is_reversed: bool, filter: str) -> None:
        self.order, self.is_reversed, self.filter = order, is_reversed, filter.strip()
        self.take(list(self.rows.values()))

    def next_order(self) -> str:
        orders = [*ORDERS, *(f"={name}" for name in self.varying)]
        return orders[(orders.index(self.order) + 1) % len(orders) if self.order in orders else 0]

    def _place(self, row: TrialRow) -> tuple[Any, ...]:
        """Those without a figure come last, whichever way round the order is."""
        sign = -1 if self.is_reversed else 1
        figure: Any
        if self.order == "newest":
            group = _LIVE.get(row.trial.state, 3)
            return sign * group, sign * (row.key if row.trial.state == "waiting" else -row.key)
        if self.order == "best":
            figure = score(row, self.metrics)
            sign *= -1 if self.metrics and self.metrics[0].goal == "maximize" else 1
        elif self.order in ORDERS:
            figure, sign = seconds(row) if self.order == "time" else memory(row)[0], -sign
        else:
            figure = parameters(row).get(self.order[1:])
        if figure is None or (isinstance(figure, float) and math.isnan(figure)):
            return *_LAST, row.key
        if isinstance(figure, int | float):
            return 0, sign * figure, row.key
        return 1, [sign * ord(letter) for letter in str(figure)[:100] + "\0"], row.key

    def _sieve(self) -> Callable[[TrialRow], bool]:
        tests = [_test(word) for word in self.filter.split()]
        return lambda row: all(test(row) for test in tests)


def _test(word: str) -> Callable[[TrialRow], bool]:
    if re.fullmatch(r"#\d{1,18}", word):
        return lambda row: row.trial.number == int(word[1:])
    if found := _COMPARISON.fullmatch(word):
        try:
            name, sign, bound = found[1], found[2], float(found[3])
        except ValueError:
            pass
        else:
            return lambda row: _compares(row, name, sign, bound)

    def is_mentioned(row: TrialRow) -> bool:
        trial = row.trial
        about = f"{trial.state} {phrases.pairs(parameters(row))} {trial.reason or ''}"
        return word.casefold() in about.casefold()

    return is_mentioned


def _compares(row: TrialRow, name: str, sign: str, bound: float) -> bool:
    value = ({"step": row.trial.step} | row.trial.metrics | parameters(row)).get(name)
    if not isinstance(value, int | float):
        return False
    return (value < bound if "<" in sign else value > bound) or ("=" in sign and value == bound)
