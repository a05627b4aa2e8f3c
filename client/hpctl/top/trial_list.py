"""Holds the trials that the daemon has sent of one study, and sorts and filters them."""

import contextlib
import math
import operator
import re
import time
from typing import Any

from hpctl.export import trial_columns
from hpctl.terminal import metric_columns, phrases
from hpd.protocol.params import leaves
from hpd.protocol.spec import Objective
from hpd.protocol.views import TrialRow

#: A built-in order, or `=` and the name of a parameter.
ORDERS = ("newest", "best", "time", "memory")
_LIVE_STATES = {"running": 0, "waiting": 1, "paused": 2}
_COMPARISON = re.compile(r"(.+?)(<=|>=|<|>)(.+)")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def is_live(row: TrialRow) -> bool:
    return row.trial.state in _LIVE_STATES


def parameters(row: TrialRow) -> dict[str, Any]:
    """The trial's parameters, with dotted names for those in groups."""
    return {".".join(path): value for path, value in leaves(row.trial.params)}


def score(row: TrialRow, metrics: list[Objective], i: int = 0) -> float | None:
    """Its result, or else its latest report."""
    if metrics:
        return metric_columns.result_or_last_report(row.trial, metrics)[i]
    return row.curve[-1] if row.curve else None


def seconds(row: TrialRow) -> float | None:
    return trial_columns.seconds(row.trial, time.time())


def memory(row: TrialRow) -> tuple[int | None, int | None]:
    """Its use and its lease: of a card, or of RAM if it has none. The use is the peak once over."""
    if not row.trial.attempts or row.trial.state == "waiting":
        return None, None
    last = row.trial.attempts[-1]
    if not last.gpus:
        return last.memory_peak, last.memory
    return last.gpu_peak if row.gpu_used is None else row.gpu_used, last.gpu_memory


class TrialList:
    def __init__(self) -> None:
        self.rows: dict[int, TrialRow] = {}
        self.metrics: list[Objective] = []
        self.order, self.is_reversed, self.filter = "newest", False, ""
        self.shown: list[int] = []
        self._first_values: dict[str, Any] = {}  # the first value that was seen of each parameter
        self._varied: set[str] = set()
        self._sort_keys: dict[int, tuple[Any, ...]] = {}  # of the rows that pass the filter

    @property
    def needs_everything(self) -> bool:
        return bool(self.order != "newest" or self.is_reversed or self.filter)

    @property
    def varying(self) -> list[str]:
        return [name for name in self._first_values if name in self._varied or len(self.rows) == 1]

    def apply(self, rows: list[TrialRow]) -> None:
        words = self.filter.split()
        for row in rows:
            self.rows[row.key] = row
            self._sort_keys.pop(row.key, None)
            if all(_matches(row, word) for word in words):
                self._sort_keys[row.key] = self._sort_key(row)
            may_vary_more = len(self._varied) < len(self._first_values)
            if may_vary_more or row.trial.params.keys() - self._varied:
                self._note_what_varies(parameters(row))
        self.shown = sorted(self._sort_keys, key=self._sort_keys.__getitem__)

    def _note_what_varies(self, given: dict[str, Any]) -> None:
        if given and self._first_values:  # a script's trial has none until it has chosen them
            self._varied |= given.keys() ^ self._first_values.keys()
        for name, value in given.items():
            if self._first_values.setdefault(name, value) != value:
                self._varied.add(name)

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            del self.rows[key]
            self._sort_keys.pop(key, None)
        self.apply([])

    def arrange(self, order: str, is_reversed: bool, filter: str) -> None:
        self.order, self.is_reversed, self.filter = order, is_reversed, filter.strip()
        self.apply(list(self.rows.values()))

    def next_order(self) -> str:
        orders = [*ORDERS, *(f"={name}" for name in self.varying)]
        return orders[(orders.index(self.order) + 1) % len(orders) if self.order in orders else 0]

    def _sort_key(self, row: TrialRow) -> tuple[Any, ...]:
        """Rows without a value come last, whichever way round the order is."""
        sign = -1 if self.is_reversed else 1
        value: Any
        if self.order == "newest":
            group = _LIVE_STATES.get(row.trial.state, 3)
            return sign * group, sign * (row.key if row.trial.state == "waiting" else -row.key)
        if self.order == "best":
            value = score(row, self.metrics)
            sign *= self.metrics[0].sign if self.metrics else 1
        elif self.order in ORDERS:
            value, sign = seconds(row) if self.order == "time" else memory(row)[0], -sign
        else:
            value = parameters(row).get(self.order[1:])
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return 2, 0, row.key
        if isinstance(value, int | float):
            return 0, sign * value, row.key
        return 1, [sign * ord(letter) for letter in str(value)[:100] + "\0"], row.key


def _matches(row: TrialRow, word: str) -> bool:
    """A filter's word is a trial's number, a comparison, or text to look for."""
    trial = row.trial
    if re.fullmatch(r"#\d{1,18}", word):
        return trial.number == int(word[1:])
    if found := _COMPARISON.fullmatch(word):
        with contextlib.suppress(ValueError):  # Without a number, it is text.
            holds, bound = _OPERATORS[found[2]], float(found[3])
            value = ({"step": trial.step} | trial.metrics | parameters(row)).get(found[1])
            return isinstance(value, int | float) and holds(value, bound)
    about = f"{trial.state} {phrases.pairs(parameters(row))} {trial.reason or ''}"
    return word.casefold() in about.casefold()
