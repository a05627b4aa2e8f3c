"""Gives each value that an attempt prints or reports its origin, on its way to the journal."""

from __future__ import annotations

import math
import re
from typing import Any

from hpd.trial import oom, wire
from hpd.trial.constants import CLAIMS, LOGGED, base_name
from hpd.trial.shim.best_weights import KeptModel, Scores
from hpd.trial.shim.duplicates import Duplicates, Value
from hpd.trial.shim.folds import MEAN, SUMMARY, Folds, SummaryFinder
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.metric_labels import Labels, is_giving_up, position
from hpd.trial.shim.printed_metrics import Line, Reading
from hpd.trial.structs import Message
from hpd.trial.wire import Origin, Report

MOST_SERIES = 1000
LONGEST_NAME = 200
_NUMBERS = re.compile(r"[-+\d.,\s]+(?:e[-+]?\d+)?")
_RESTORED = re.compile(r"(?i)load|restor")
_DENIAL = re.compile(r"(?i)\b(?:no|without|if|avoid\w*)\b")
_OUT_OF_MEMORY = "it ran out of GPU memory, caught the error, and reported nothing afterwards"


class ReportOrigins:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._labels, self._folds = Labels(journal.objectives), Folds()
        self._summaries = {name: SummaryFinder(name) for name in journal.objectives}
        self._series: set[tuple[str, Origin]] = set()
        bases = {base_name(x) for x in journal.objectives if base_name(x) != x}
        self._duplicates = {name: Duplicates(self, name in bases) for name in journal.objectives}
        #: The logger that each name has come by, or "" if it is only printed, until it is reported.
        self._routes: dict[str, str] = {}
        #: The names that a trainer, `hpd.report` or W&B has given, which overrules any other route.
        self.reported: set[str] = set()
        self._tracked: dict[str, tuple[float, Origin]] = {}  # each name's last value from W&B
        self._stated: dict[str, float] = {}  # and from a trainer or `hpd.report`
        self._repeated: set[str] = set()  # the names under which W&B is given those again
        self._muted: set[str] = set()
        self._has_checkpoints = False
        self._origins: dict[tuple[str, int], Origin] = {}  # the latest, by name and claim
        self._is_untrained: bool | None = None
        self._kept = KeptModel()
        #: The shape of the line that first gave each objective's value for an epoch or a step.
        self._given: dict[tuple[str, tuple[int, ...], float], str] = {}
        self._is_out_of_memory = False

    def take(self, message: Message) -> bool:
        """Says whether a message from the trial was of a kind that belongs here."""
        if isinstance(message, wire.TrialReport):
            self._take_report(message)
            return True
        if not isinstance(message, (wire.Usage, wire.Note)):
            for duplicates in self._duplicates.values():
                duplicates.release()
                if isinstance(message, (wire.Loaded, wire.Restored)):
                    duplicates.settle()
        if isinstance(message, wire.Mute):
            self._muted.add(message.text)
        elif isinstance(message, wire.TrialSummary):
            self._take_summary(message)
        elif isinstance(message, wire.Fold):
            self._folds.on_split(message.number)
        elif isinstance(message, wire.Untrained):
            self._is_untrained = message.holds and self._is_untrained is not False
        elif isinstance(message, wire.Copied):
            self._kept.on_copies(message.fingerprints)
            self._kept.on_step(message.sites)
        elif isinstance(message, wire.Loaded):
            self._kept.on_copies(message.copies)
            self._keep(self._kept.on_loaded(message.fingerprint, message.is_unchanged))
        elif isinstance(message, wire.Restored):
            scores = message.scores
            kept = {(x, y): scores[x] for (x, _), y in self._origins.items() if x in scores}
            self._keep(kept, is_saved=message.is_saved)
        else:
            is_resumable = isinstance(message, wire.Stage) and message.name == "resumable"
            is_saved = isinstance(message, wire.Checkpoint) and message.is_ours
            self._has_checkpoints |= is_resumable or is_saved
            return False
        return True

    def take_line(self, line: Line) -> None:
        if self._muted and any(text in line.text for text in self._muted):
            for name in self._duplicates.keys() & {x.name for x in line.readings}:
                self._duplicates[name].is_printed = True
            return
        names_a_fold = self._folds.on_text(line.text)
        if self._summaries and (found := oom.GPU.search(line.text.encode())):
            self._is_out_of_memory |= not _DENIAL.search(line.text[: found.start()])
        step, unit = None, ""
        groups: dict[Origin, dict[str, float]] = {}
        for reading, origin in self._labels.read(line):
            name = reading.name
            if name == "step":
                is_whole = reading.value.is_integer() and 0 <= reading.value < 2**63
                step = int(reading.value) if is_whole else None
                continue
            if name in self._summaries:
                shape = _NUMBERS.sub(" ", reading.before)
                if self._is_recap(reading, shape):
                    continue
                if self._summaries[name].is_summary(reading, shape, origin, names_a_fold):
                    continue
                if name in self.reported:  # then only the reports count
                    continue
                value = self._duplicates[name].on_print(self._value(reading, origin, shape, step))
                if value is None:
                    continue
                reading, origin = value.reading, self._place(value)
            else:
                self._consider(reading, origin, names_a_fold)
                if name in self.reported or self._routes.get(name):
                    continue
            if self._has_room(name, origin):
                self._routes.setdefault(name, "")
                groups.setdefault(origin, {})[name] = reading.value
                unit = reading.unit if self._journal.objectives[:1] == (name,) else unit
        for origin, values in groups.items():
            self._journal.report(Report(step, values, origin, unit=unit))
        if self._summaries and is_giving_up(line.text):
            origin = Origin(CLAIMS["train"], "train")
            self._journal.report(Report(None, {"training loss": math.nan}, origin))

    def add(self, value: Value) -> None:
        """For a value that was held back."""
        reading = value.reading
        step = None if self._has_checkpoints and value.origin.claim in LOGGED else value.step
        if reading.name not in self.reported:
            origin = self._place(value)
            if self._has_room(reading.name, origin):
                values = {reading.name: reading.value}
                self._journal.report(Report(step, values, origin, unit=reading.unit))

    def retract(self, value: Value) -> None:
        self._retract(value.reading.name, _placed(value))
        self._kept.forget(value.reading.name, _placed(value))

    def pick(self, value: Value) -> None:
        """A checkpoint is found by the value that it was given, which must then stay."""
        name = value.reading.name
        if not (self._has_checkpoints or name in self.reported):
            self._keep({(name, _placed(value)): value.reading.value})

    def finish(self) -> None:
        closing = {name: x.finish() for name, x in self._duplicates.items()}
        if self._is_out_of_memory:
            self._journal.add(wire.Fault("crashed", _OUT_OF_MEMORY))
        for scores, if_better in self._kept.at_the_end():
            self._keep(scores, if_better)
        for name, finder in self._summaries.items():
            last_word = None if name in self.reported else closing[name]
            fallback = [] if last_word is None else [(last_word, SUMMARY)]
            for value, origin in list(finder.summary()) or fallback:
                self._journal.report(Report(None, {name: value}, origin))

    def _take_report(self, message: wire.TrialReport) -> None:
        step, values, given = message.step, message.values, message.origin
        shape = step is None, *sorted(values)
        is_unstepped = message.run is not None and not step  # which MLflow makes step 0
        names_a_fold, where = False, "" if is_unstepped else f"step {step} "
        if message.by_trainer:
            self._is_out_of_memory = False
            if given.claim == CLAIMS["reported"]:
                self._folds.on_training(given.label)
        elif self._summaries and message.run is None:
            counters = [f"{name.rpartition('/')[2]} {x:g}" for name, x in values.items()]
            names_a_fold = self._folds.on_text(", ".join([*counters, where]))
            where = f"epoch {values['epoch']:g} " if "epoch" in values else where
        groups: dict[Origin, dict[str, float]] = {}
        for name, value in values.items():
            origin, reading = given, Reading(name, value, where)
            if not self._counts(name, value, message):
                continue
            if name in self._summaries and message.by_trainer:
                self._summaries[name].add(origin, value, None)
            elif name in self._summaries:
                if self._summaries[name].is_summary(reading, shape, origin, names_a_fold):
                    continue
                new: Value | None = self._value(reading, origin, shape, step)
                if new and message.run is not None:
                    new = self._duplicates[name].on_log(message.logger, message.run, new)
                    # A logger's steps need not be those that the script numbers checkpoints by.
                    step = None if self._has_checkpoints else step
                if new is None:
                    continue
                origin = self._place(new)
            else:
                self._consider(reading, origin, names_a_fold)
            if self._has_room(name, origin):
                if message.run is None:
                    self.reported.add(name)
                else:
                    self._routes[name] = message.logger
                groups.setdefault(origin, {})[name] = value
                if message.run is None and message.logger:
                    self._tracked[name] = value, origin
                elif message.run is None:
                    self._stated[name] = value
        for origin, some in groups.items():
            self._journal.report(Report(step, some, origin, message.progress))

    def _counts(self, name: str, value: float, message: wire.TrialReport) -> bool:
        """Whether a value is more than a repeat. It retracts those that this one overrules."""
        route, is_objective = self._routes.get(name), name in self._summaries
        if message.run is not None:
            if route == "" and not is_objective:
                self._retract(name)
            is_its_route = is_objective or route in (None, "", message.logger)
            return is_its_route and name not in self.reported
        if route is not None:
            del self._routes[name]
            self._retract(name)
        if self._duplicates and any(base_name(x) == name != x for x in self._duplicates):
            return True  # the study names one of its series
        if message.logger:
            if self._stated.get(name) == value:
                self._repeated.add(name)
            return name not in self._repeated
        tracked, origin = self._tracked.pop(name, (None, None))
        if tracked == value and name not in self._stated:
            self._repeated.add(name)
            self._retract(name, origin)
        return True

    def _retract(self, name: str, origin: Origin | None = None) -> None:
        self._journal.retract(name, origin)
        if name in self._summaries:
            self._summaries[name].forget(origin)

    def _take_summary(self, message: wire.TrialSummary) -> None:
        given = message.origin
        groups: dict[Origin, dict[str, Any]] = {given: {}}
        for name, pick in message.picks.items():
            origin = given if message.by_trainer else self._origins.get((name, given.claim), given)
            groups.setdefault(origin, {})[name] = pick
            if name in self._summaries and isinstance(pick, float):
                self._summaries[name].keep(origin, pick)
        for origin, picks in groups.items():
            self._journal.add_in_order(wire.Summary(picks, origin, message.weights))

    def _keep(self, scores: Scores, if_better: bool = False, is_saved: bool = False) -> None:
        """These are the values of the model that the script keeps."""
        for (name, origin), value in scores.items():
            if not if_better:
                self._summaries[name].keep(origin, value)
            summary = wire.Summary({name: value}, origin, if_better=if_better, is_saved=is_saved)
            self._journal.add_in_order(summary)

    def _consider(self, reading: Reading, origin: Origin, names_a_fold: bool) -> None:
        """Another metric may choose the model that is kept, or be the folds' mean."""
        if not self._is_untrained:
            self._kept.on_value(reading.name, origin, reading.value, is_objective=False)
        if not names_a_fold and MEAN.search(reading.name):
            for finder in self._summaries.values():
                finder.consider(reading)

    def _is_recap(self, reading: Reading, shape: str) -> bool:
        """A closing list of the best epochs gives their values again, in other words."""
        where = position(reading.before)
        if not where or len(self._given) > 100 * MOST_SERIES:
            return False
        first = self._given.setdefault((reading.name, where, reading.value), shape)
        return first != shape and not _RESTORED.search(reading.before)

    def _value(self, reading: Reading, origin: Origin, shape: object, step: int | None) -> Value:
        self._folds.on_value()
        return Value(reading, origin, shape, step, self._folds.label, bool(self._is_untrained))

    def _place(self, value: Value) -> Origin:
        """Takes note of an objective's value, and gives the origin of its series."""
        reading, placed = value.reading, _placed(value)
        self._origins[reading.name, value.origin.claim] = placed
        where = position(reading.before)
        self._summaries[reading.name].add(placed, reading.value, value.shape, where)
        self._kept.on_value(reading.name, placed, reading.value, is_objective=True)
        self._is_out_of_memory = False
        return placed

    def _has_room(self, name: str, origin: Origin) -> bool:
        if (name, origin) not in self._series:
            most = MOST_SERIES * (2 if name in self._summaries else 1)
            is_too_long = len(name) > LONGEST_NAME and name not in self._summaries
            if len(self._series) >= most or is_too_long:
                return False
            self._series.add((name, origin))
        return True


def _placed(value: Value) -> Origin:
    """Adds to an objective's origin where in the script's course it came."""
    claim, label = value.origin.claim, value.origin.label
    if value.is_untrained and claim > CLAIMS["baseline"]:
        claim = CLAIMS["baseline" if claim >= CLAIMS["logged val"] else "other baseline"]
        label = f"{label} before training"
    return Origin(claim, " ".join(f"{value.fold} {label}".split()))
