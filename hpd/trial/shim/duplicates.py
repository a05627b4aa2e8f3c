"""Counts an objective's value once, though the script prints it and hands it to several loggers.

A name alone proves nothing: scripts log each batch's `loss` and print the validation `loss`. So
two routes feed one series only if they give the same numbers. Else each keeps its own series, and
the claims decide between them.
"""

from __future__ import annotations

import math
from array import array
from collections import Counter
from typing import NamedTuple, Protocol

from hpd.trial.constants import CLAIMS, QUALIFIED
from hpd.trial.shim.metric_labels import position
from hpd.trial.shim.printed_metrics import Reading
from hpd.trial.wire import Origin

_MOST_VALUES, _MOST_SOURCES = 100_000, 1000
#: So many printed values in a row that were not logged show that they are another quantity.
_MISSES = 2
#: The claims of a score that is printed for comparison, as in `baseline loss`.
_REFERENCE = (CLAIMS[""] - QUALIFIED, CLAIMS["val"] - QUALIFIED)


class Value(NamedTuple):
    reading: Reading
    origin: Origin
    shape: object  # the same for all the values of one statement in the script
    step: int | None
    fold: str
    is_untrained: bool

    def exactly(self, number: float) -> Value:
        return self._replace(reading=self.reading._replace(value=number))

    def rounds(self, number: float) -> bool:
        """Whether this printed value may be that number."""
        return self.factor(number) > 0

    def factor(self, number: float) -> int:
        """1 if it is that number as printed, 100 if it is that as a percentage, and else 0."""
        own = self.reading
        for factor in (1, 100) if 0 < number <= 1 else (1,):
            if math.isclose(own.value, factor * number, rel_tol=1e-6, abs_tol=own.margin):
                return factor
        return int(math.isnan(own.value) and math.isnan(number))

    @property
    def is_opening(self) -> bool:
        """Whether it is printed as the score that training starts from."""
        return self.origin.claim in _REFERENCE or set(position(self.reading.before)) == {0}


class Recorder(Protocol):
    def add(self, value: Value) -> None: ...
    def retract(self, value: Value) -> None: ...
    def pick(self, value: Value) -> None: ...


class _Series:
    def __init__(self, origin: Origin, is_logged: bool) -> None:
        self.origin, self.is_logged = origin, is_logged
        #: How often it holds each number, and how often each logger has given that.
        self.numbers: Counter[object] = Counter()
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.last: Value | None = None
        self.low, self.high = math.inf, -math.inf

    def append(self, value: Value) -> Value:
        self.count, self.last = self.count + 1, value._replace(origin=self.origin)
        number = value.reading.value
        self.low, self.high = min(self.low, number), max(self.high, number)
        return self.last

    def lacks(self, logger: str, number: float) -> bool:
        """Takes note of a logged number. A logger may repeat another's much later."""
        if len(self.numbers) > _MOST_VALUES:
            self.numbers.clear()
        key = _key(number)
        self.numbers[logger, key] += 1
        is_new = self.numbers[logger, key] > self.numbers[key]
        self.numbers[key] += is_new
        return is_new


class _Run:
    """What one of a logger's runs gives for one data set."""

    def __init__(self, logger: str, name: str, origin: Origin) -> None:
        self.logger, self.name = logger, name
        self.own = self.series = _Series(origin, is_logged=True)
        self.is_new = True
        self.unpaired: float | None = None  # its last value, until that is printed too
        self.fold: str | None = None
        self.first_step = self.last_step = 0  # in that fold
        #: A value that is back at the first step. The next shows whether it begins another fold.
        self.held: Value | None = None


class _Line:
    """The printed values that have one label."""

    def __init__(self, origin: Origin) -> None:
        self.own = self.series = _Series(origin, is_logged=False)
        self.unpaired: Value | None = None  # its last value, until that is logged too
        self.is_held = False  # that value waits to see whether it is logged next
        self.misses = 0  # how many in a row before it were not
        self.percentages = 0  # how many were logged as fractions, which its series then holds
        self.fold: str | None = None
        #: How many values each series has been logged since its last, and the most between two.
        self.since: Counter[_Series] = Counter()
        self.interval = 0


class Duplicates:
    """Follows one objective. `on_print` and `on_log` give back the value if it is to be added now.
    Whatever else has to be done goes to the recorder."""

    def __init__(self, recorder: Recorder, is_named_in_full: bool) -> None:
        """Where the study names one series, printed and logged values each stay in theirs."""
        self._recorder, self._may_pair = recorder, not is_named_in_full
        self._lines: dict[Origin, _Line] = {}
        self._runs: dict[tuple[str, str, Origin], _Run] = {}
        self._names: dict[tuple[str, Origin], list[str]] = {}  # of each logger's runs
        self._closing: list[Value] = []  # the first and the last printed with the best claim
        self.is_printed = False

    def on_print(self, value: Value) -> Value | None:
        self.settle()
        self.is_printed, origin = self.is_printed or not value.is_opening, value.origin
        if not self._may_pair or len(self._lines) > _MOST_SOURCES:
            return value
        line = self._lines.get(origin) or self._lines.setdefault(origin, _Line(origin))
        self._release(line)
        line.misses += line.unpaired is not None
        goes_on = line.fold == value.fold and not value.is_opening
        line.interval = max([line.interval, *line.since.values()]) if goes_on else 0
        line.unpaired, line.fold = value, value.fold
        line.since.clear()
        for run in self._runs.values():
            if run.unpaired is not None and (factor := value.factor(run.unpaired)):
                value, line.unpaired = value.exactly(factor * run.unpaired), None
                if self._join(line, run, factor, not line.own.count):
                    value, run.unpaired = value.exactly(run.unpaired), None
                    return self._note(value, None)
                break
        line.is_held = bool(self._runs and line.unpaired) and not line.misses
        return self._note(value, None if line.is_held else self._only_printed(line, value))

    def on_log(self, logger: str, name: str, value: Value) -> Value | None:
        """`name` is that of the logger's run."""
        run, step = self._run(logger, name, value), value.step or 0
        if (held := run.held) and (held.step or 0) < step <= run.last_step:
            self._runs[logger, f"\0{len(self._runs)}", held.origin] = run
            del self._runs[logger, run.name, held.origin]
            run.held, run = None, self._run(logger, run.name, held)
            run.held, run.fold, run.first_step = held, held.fold, held.step or 0
        self._settle(run)
        if run.fold != value.fold:
            run.fold, run.first_step = value.fold, step
        elif step <= run.first_step < run.last_step and self._may_begin_a_fold(run):
            run.held = value
            return None
        run.last_step = step
        return self._take(run, value)

    def settle(self) -> None:
        """What has been logged at a first step is no start of another fold."""
        for run in self._runs.values():
            self._settle(run)

    def _settle(self, run: _Run) -> None:
        held, run.held = run.held, None
        if held and (value := self._take(run, held)):
            self._recorder.add(value)

    def _may_begin_a_fold(self, run: _Run) -> bool:
        """A training loss may be logged by the batch's place in its epoch."""
        is_train = run.own.origin.claim <= CLAIMS["logged train"]
        return not (is_train or self._prints_its_folds()) and len(self._runs) < _MOST_SOURCES

    def _prints_its_folds(self) -> bool:
        """A script that prints the metric says there where a fold begins."""
        return self.is_printed and self._may_pair

    def _take(self, run: _Run, value: Value) -> Value | None:
        logger, number, last = run.logger, value.reading.value, run.series.last
        is_restated = last and last.step and value.step is None and last.reading.value == number
        if is_restated or not run.series.lacks(logger, number):
            return None
        before, run.unpaired = run.series, number
        lines = [x for x in self._lines.values() if x.unpaired and x.unpaired.rounds(number)]
        line = max(lines, key=lambda x: (x.series is run.series, x.own.origin), default=None)
        is_added = line is not None and self._follows(line, run, value)
        if run.series is not before:
            run.series.lacks(logger, number)
        if not line and value.origin.claim > CLAIMS["logged train"]:
            self.release()
            self._outlast(run.series)
        run.is_new = False
        return None if is_added else run.series.append(value)

    def _outlast(self, logged: _Series, is_over: bool = False) -> None:
        """Takes back what was printed, if the printing has stopped and the logged curve goes on.

        A score for comparison gives way wherever it stands."""
        for line in self._lines.values():
            line.since[logged] += not is_over
            last, origin = line.own.last, line.own.origin
            if not last or any(x.series is line.own for x in self._runs.values()):
                continue
            # What is printed for one split gives way only to a curve that is of such a split.
            split = "" if origin.claim in _REFERENCE else origin.label.rpartition(" ")[2]
            least = CLAIMS.get(f"logged {split}", CLAIMS["logged plain"])
            has_stopped = line.since[logged] > max(2 * line.interval, not last.is_opening)
            has_stopped |= is_over and origin.claim in _REFERENCE
            if has_stopped and least <= logged.origin.claim < origin.claim:
                self._retract(line.own)
                line.unpaired, self._closing = None, []
                self.is_printed = any(x.series.count for x in self._lines.values())

    def _retract(self, series: _Series) -> None:
        if series.last:
            self._recorder.retract(series.last)
        series.clear()

    def release(self) -> None:
        """What has been printed is not about to be logged."""
        for line in self._lines.values() if self._runs else ():
            self._release(line)

    def finish(self) -> float | None:
        """Gives the script's last word on runs that are rivals, if it has printed one."""
        self.settle()
        logged = [x.series for x in self._runs.values() if x.series.last]
        for line in self._lines.values():
            if (
                line.is_held
                and (value := line.unpaired)
                and self._may_join(line)
                and not value.is_opening
            ):
                # A script may end by printing the best that it has logged.
                ends = ((x, end) for x in logged for end in (x.low, x.high) if value.rounds(end))
                series, end = next(ends, (None, 0.0))
                if series and series.last and series.origin.claim >= CLAIMS["logged plain"]:
                    self._recorder.pick(series.last.exactly(end))
                    line.is_held = False
            self._release(line)
        for each in logged:
            self._outlast(each, is_over=True)
        origins = {x.origin for x in logged}
        has_rivals = sum(x.claim == max(origins).claim for x in origins) > 1
        if not (has_rivals and self._closing):
            return None
        first, last = self._closing
        is_result = first.fold == last.fold and last.origin.claim >= CLAIMS["best"]
        return last.reading.value if is_result else None

    def _note(self, printed: Value, result: Value | None) -> Value | None:
        if not self._closing or printed.origin.claim > self._closing[0].origin.claim:
            self._closing = [printed, printed]
        elif printed.origin.claim == self._closing[0].origin.claim:
            self._closing[1] = printed
        return result

    def _run(self, logger: str, name: str, value: Value) -> _Run:
        origin = value.origin
        names = self._names.setdefault((logger, origin), [])
        if names and (not name or len(self._runs) > _MOST_SOURCES):
            name = names[-1]
        if run := self._runs.get((logger, name, origin)):
            return run
        names.append(name)
        is_numbered = len(names) > 1 and not self._prints_its_folds()
        label = f"run {len(names)} " * is_numbered + origin.label
        run = _Run(logger, name, Origin(origin.claim, label))
        alike = [x for x in self._runs.items() if x[1].own.origin == run.own.origin]
        key = _key(value.reading.value)
        repeated = [x for (by, _, _), x in self._runs.items() if by != logger]
        known = [x for x in repeated if x.series.numbers[key]] or [
            x for (by, _, _), x in alike if by == logger
        ]
        if known:
            run.series = known[-1].series
        elif alike:  # another logger has other numbers under this name
            run = _Run(logger, name, Origin(origin.claim, f"{logger} {label}"))
        self._runs[logger, name, origin] = run
        return run

    def _follows(self, line: _Line, run: _Run, value: Value) -> bool:
        """The logged value has just been printed. Says whether that leaves nothing to add."""
        printed, was_held, number = line.unpaired, line.is_held, value.reading.value
        assert printed is not None
        factor = printed.factor(number)
        last, is_first = line.series.last, line.own.count == (not was_held)
        is_joined = self._join(line, run, factor, is_first and value.step is not None)
        if was_held and not is_joined:
            line.unpaired = printed.exactly(factor * number)
            self._release(line)
        line.unpaired, line.is_held = None, False
        run.unpaired = None if is_joined else number
        if was_held or not last or (is_joined and last.origin != line.series.origin):
            return False
        if is_joined and line.series.count == 1:
            self._retract(line.series)
            return False
        self._recorder.pick(last.exactly(number if line.percentages else factor * number))
        is_better = last.origin.claim > value.origin.claim and "best" not in last.origin.label
        return is_joined or (run.is_new and is_better)

    def _may_join(self, line: _Line) -> bool:
        return line.misses < _MISSES and "best" not in line.own.origin.label

    def _join(self, line: _Line, run: _Run, factor: int, is_first: bool) -> bool:
        """They have given the same number. Says whether they feed one series from here on.

        Percentages give way to a logged curve's fractions only from the line's first value on, so
        that trials of any length have one unit.
        """
        old, claim = run.series, run.own.origin.claim
        is_train = line.own.origin.claim <= CLAIMS["train"]
        is_alike = claim == CLAIMS["logged plain"] or is_train == (claim < CLAIMS["best"])
        if line.series is old:
            pass
        elif not (is_alike and self._may_join(line)):
            return False
        elif factor > 1 and not line.percentages:
            if not (is_first and old.is_logged):
                return False
            self._retract(line.own)
            line.series = old
        elif run.is_new:
            run.series = line.series
        elif line.series.is_logged or not old.is_logged:
            return False  # one of them already repeats another
        elif line.series.count or is_train:
            if old.last:
                self._recorder.retract(old.last)
            line.series.numbers = old.numbers
            for each in self._runs.values():
                each.series = line.series if each.series is old else each.series
        else:
            line.series = old
        line.misses, self.is_printed = 0, True
        line.percentages += factor > 1
        return True

    def _release(self, line: _Line) -> None:
        if line.is_held and line.unpaired:
            line.is_held = False
            if value := self._only_printed(line, line.unpaired):
                self._recorder.add(value)

    def _only_printed(self, line: _Line, value: Value) -> Value | None:
        if line.misses >= _MISSES - 1:  # what they had in common was chance
            for run in self._runs.values():
                run.series = run.own if run.series is line.own else run.series
            line.series = line.own
            line.percentages *= line.percentages > 1
        if line.percentages:
            value = value.exactly(value.reading.value / 100)
        # A logged series has the standing of the line that it repeats.
        for other in self._lines.values() if self._runs else ():
            is_between = other.series.origin.claim <= value.origin.claim <= other.own.origin.claim
            if other is not line and other.series.is_logged and is_between:
                return None
        return line.series.append(value)


def _key(number: float) -> bytes:
    """Some loggers are handed another's values in single precision."""
    return array("f", [number]).tobytes()
