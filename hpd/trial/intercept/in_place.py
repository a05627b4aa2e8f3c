"""Runs an Optuna search in the script's own process, and tells hpd of each of its trials."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from hpd.trial import channel, wire
from hpd.trial.intercept import trial_run
from hpd.trial.patching import around

#: So many failures in a row end the search: of one kind before any success, and else of any kind.
_ALIKE_FAILURES, _ENDLESS_FAILURES = 5, 50
#: For each running trial, by its `id`: its index, and the name of its objective.
_running: dict[int, tuple[int, str]] = {}
_is_watching = False


class Recorder:
    """Is called in place of the objective. As in a fork, an exception fails only its trial."""

    def __init__(
        self, objective: Any, names: list[str], caught: tuple[Any, ...], index: Callable[[Any], int]
    ) -> None:
        """`index` gives a trial's place in the search."""
        self._objective, self._names, self._caught, self._index = objective, names, caught, index
        self._lock = threading.Lock()  # `n_jobs` runs trials in threads
        self._failures: list[type] = []
        self.fault: str | None = None  # why it has stopped the search
        self.has_worked = False
        _watch_trials()

    def __call__(self, trial: Any) -> Any:
        with self._lock:
            index = self._index(trial)
            _running[id(trial)] = index, self._names[0]
            tell(index)
        try:
            if trial.params:
                tell(index, chosen=wire.Chosen(trial_run.shown(trial.params)))
            result = self._objective(trial)
        except sys.modules["optuna"].TrialPruned as pruned:
            self._conclude(index, wire.Concluded("pruned", [], str(pruned) or None))
            raise
        except Exception as error:
            is_expected = isinstance(error, self._caught)
            reason = reason_of(error)
            if not is_expected:
                self._on_failure(trial, type(error), reason)
            self._conclude(index, wire.Concluded("failed", [], reason, is_expected))
            raise
        finally:
            del _running[id(trial)]
        concluded = trial_run.conclusion(trial_run.as_numbers(result), len(self._names))
        if concluded.values:
            tell(index, report=wire.Report(None, dict(zip(self._names, concluded.values))))
        self._conclude(index, concluded)
        return result

    def _on_failure(self, trial: Any, kind: type, reason: str) -> None:
        self._failures.append(kind)
        count, is_alike = len(self._failures), len(set(self._failures)) == 1
        if count >= (_ALIKE_FAILURES if is_alike and not self.has_worked else _ENDLESS_FAILURES):
            how = "alike" if is_alike else "in a row"
            self.fault = f"stopped early, as {count} trials failed {how}; {reason}"
            trial.study.stop()

    def _conclude(self, index: int, concluded: wire.Concluded) -> None:
        if concluded.state != "failed":
            self.has_worked, self._failures = True, []
        tell(index, concluded=concluded)


def reason_of(error: Exception) -> str:
    return traceback.format_exception_only(type(error), error)[-1].strip()


def tell(index: int, **fields: Any) -> None:
    channel.tell(wire.InPlace(index, time.time(), **fields))


def _watch_trials() -> None:
    global _is_watching
    if _is_watching:
        return
    _is_watching = True

    @around(sys.modules["optuna"].Trial, "_suggest")
    def suggest(original: Any, trial: Any, *arguments: Any, **options: Any) -> Any:
        value = original(trial, *arguments, **options)
        if found := _running.get(id(trial)):
            tell(found[0], chosen=wire.Chosen(trial_run.shown(trial.params)))
        return value

    @around(sys.modules["optuna"].Trial, "report")
    def report(original: Any, trial: Any, value: Any, step: Any) -> None:
        original(trial, value, step)
        if found := _running.get(id(trial)):
            tell(found[0], report=wire.Report(int(step), {found[1]: float(value)}))
