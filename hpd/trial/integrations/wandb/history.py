"""Turns what a script logs to Weights & Biases into the trial's reports."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hpd.trial import channel, wire
from hpd.trial.constants import CLAIMS
from hpd.trial.integrations import loggers
from hpd.trial.patching import stack

_NAME = "W&B"
#: Where Trainer, Lightning and scripts put their own step, as the package's only counts calls.
_STEP_NAMES = ("train/global_step", "trainer/global_step", "global_step", "step")
#: The claim of a row that says, as in {"split": "test"}, that it is not for validation.
_LESSER_SPLITS = {"test": CLAIMS["other"], "train": CLAIMS["train"]}
_AGGREGATES: dict[str, Callable[[float, float, int], float]] = {
    "min": lambda old, new, count: min(old, new),
    "max": lambda old, new, count: max(old, new),
    "mean": lambda old, new, count: old + (new - old) / count,
    "last": lambda old, new, count: new,
}


class History:
    """One run's history. `log`, `define_metric` and `finish` take the arguments of its methods."""

    def __init__(self, origin: wire.Origin) -> None:
        self._origin = origin
        self._kinds: dict[str, list[str]] = {}  # the aggregates of each name, or `prefix*`
        self._so_far: dict[str, tuple[float, int]] = {}
        self._rules: dict[str, str] = {}  # as last sent
        self._open_step = 0  # W&B takes nothing for an earlier one
        self._start_afresh()
        atexit.register(self._commit)
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._row: dict[str, float] = {}
        self._split = ""
        self._step: object = None
        self._lock = threading.RLock()

    def log(self, data: Any, step: Any = None, commit: Any = None, *_: Any, **__: Any) -> None:
        """The package holds a step's values until the next step. Here only `commit=False` waits."""
        values = _new_numbers(data)
        with self._lock:
            if step is not None:
                if step < self._open_step and not _follows_tensorboard():
                    _note_dropped(values)
                    return
                if self._step not in (None, step):
                    self._commit()
                self._step, self._open_step = step, int(step)
            self._open_step += bool(commit or (commit is None and step is None))
            self._row.update(values)
            self._split = _split_of(data) or self._split
            if commit or commit is None:
                self._commit(may_leave=True)

    def define_metric(self, name: str, *rest: Any, **named: Any) -> None:
        """`summary` comes fifth. Versions that know `best` minimize unless a `goal` follows."""
        given = dict(zip(("summary", "goal"), rest[3:]), **named)
        is_maximized = str(given.get("goal")).lower().startswith("max")
        best = {"best": "max" if is_maximized else "min"}
        wanted = [best.get(kind, kind) for kind in str(given.get("summary")).lower().split(",")]
        if kinds := [kind for kind in wanted if kind in _AGGREGATES]:
            with self._lock:
                self._kinds[name] = list(dict.fromkeys(kinds))
                self._send_rules(list(self._rules))

    def summarize(self, data: Mapping[str, Any]) -> None:
        if values := _new_numbers(data):
            with self._lock:
                if values.keys() & self._row.keys():  # or the older value would come last
                    self._commit()
                channel.report(None, values, self._origin, logger=_NAME)
                if ruled := [name for name in values if self._rules.get(name, "last") != "last"]:
                    channel.summarize({name: values[name] for name in ruled}, self._origin)
                    self._rules.update(dict.fromkeys(ruled, "last"))

    def finish(self, exit_code: Any = None, *_: Any, **__: Any) -> None:
        self._commit()
        # A trial that is pruned or paused leaves by SystemExit. One of the runs of a script's own
        # search fails only that search's trial.
        is_leaving = isinstance(sys.exc_info()[1], SystemExit)
        is_searching = "optuna" in sys.modules and "HPD_ROUTES" not in os.environ
        if exit_code and not (is_leaving or is_searching):
            text = f"its W&B run was finished with exit_code={exit_code}"
            channel.ask(wire.Fault("crashed", text))

    def _commit(self, may_leave: bool = False) -> None:
        with self._lock:
            row, self._row = self._row, {}
            given, self._step = self._step, None
            steps = map(loggers.as_step, [given, *map(row.get, _STEP_NAMES)])
            step = next((x for x in steps if x is not None), None)
            origin, split, self._split = self._origin, self._split, ""
            if split:
                origin = wire.Origin(_LESSER_SPLITS[split], f"{origin.label} {split}".strip())
            if row:
                values = {**row, **dict(self._aggregated(row))}
                loggers.send(_NAME, step, values, origin, may_leave=may_leave)
                self._send_rules(row)

    def _kinds_of(self, name: str) -> list[str]:
        """A name's own definition goes before a pattern's."""
        fitting = (y for x, y in self._kinds.items() if x[-1] == "*" and name.startswith(x[:-1]))
        return self._kinds.get(name) or next(fitting, [])

    def _send_rules(self, names: Iterable[str]) -> None:
        """Of several aggregates, none is the one that stands for the metric."""
        changed = {}
        for name in names:
            kinds = self._kinds_of(name)
            rule = kinds[0] if len(kinds) == 1 else "last"
            if self._rules.setdefault(name, "last") != rule:
                changed[name] = self._rules[name] = rule
        if changed:
            channel.summarize(changed, self._origin)

    def _aggregated(self, row: dict[str, float]) -> Iterator[tuple[str, float]]:
        for name, value in row.items():
            for kind in () if math.isnan(value) else self._kinds_of(name):
                old, count = self._so_far.get(f"{name}.{kind}", (value, 0))
                new = _AGGREGATES[kind](old, value, count + 1)
                self._so_far[f"{name}.{kind}"] = (new, count + 1)
                yield f"{name}.{kind}", new


def _split_of(data: Mapping[Any, Any]) -> str:
    texts = (x.lower().removesuffix("ing") for x in data.values() if isinstance(x, str))
    return next((x for x in texts if x in _LESSER_SPLITS), "")


def _follows_tensorboard() -> bool:
    """Then the package counts steps by itself, and drops nothing."""
    return bool(getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard"))


def _note_dropped(values: Mapping[str, float]) -> None:
    if values:
        text = (
            f"{', '.join(list(values)[:5])} was logged for a step that had passed, so it is "
            "dropped, as W&B drops it. To keep it, leave `step=` out."
        )
        channel.note("wandb step", text)


class Summary(dict):  # type: ignore[type-arg]
    """Replaces a disabled run's summary, a plain dict that tells nobody what is put in it."""

    def __init__(self, history: History, items: Any = (), prefix: str = "") -> None:
        super().__init__(items)
        vars(self).update(_history=history, _prefix=prefix)

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if type(value) is dict:
            value = Summary(self._history, value, f"{self._prefix}{name}.")
            super().__setitem__(name, value)
        return value

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    __setattr__ = __setitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # so that making a copy reports nothing

    def update(self, *arguments: Any, **keywords: Any) -> None:
        data = dict(*arguments, **keywords)
        super().update(data)
        self._history.summarize({f"{self._prefix}{name}": value for name, value in data.items()})


def _new_numbers(data: Mapping[Any, Any]) -> dict[str, float]:
    """Leaves out those that a Trainer is handing to its callbacks, since it reports them itself."""
    values = dict(_numbers(data, ""))
    if "transformers.trainer_callback" not in sys.modules:
        return values
    for frame in stack():
        if frame.f_code.co_name == "call_event":
            given = frame.f_locals.get("kwargs") or {}
            for name in given.get("logs") or given.get("metrics") or ():
                values.pop(name, None)
    return values


def _numbers(data: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        number = None
        if not isinstance(value, Mapping):
            with contextlib.suppress(Exception):  # anything may be logged
                number = channel.as_number(value)
        elif "_type" not in value:  # which marks media
            yield from _numbers(value, f"{prefix}{name}.")
        if number is not None:
            yield f"{prefix}{name}", number
