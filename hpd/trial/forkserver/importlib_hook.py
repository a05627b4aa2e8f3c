"""Follows the imports that a warm trial does itself: to learn them, or to hand it learnt ones.

What a template has learnt is hidden until the script imports it. A trial that then imports
it by another way, sets the import up otherwise, or does without one that has patched other
libraries, shortens the plan and runs again.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

from hpd.trial import channel, shebang, wire
from hpd.trial.files import wrappers
from hpd.trial.files.path_classification import PYTHON, is_for_a_library
from hpd.trial.forkserver import import_effects, import_plan, module_origins
from hpd.trial.forkserver.import_effects import Change
from hpd.trial.forkserver.import_plan import Step
from hpd.trial.forkserver.learnt_imports import LearntImport

#: Imports are learnt if they take so many seconds, and this share of their trial. The share bounds
#: the time that is lost when a trial has to run again.
_WORTH_LEARNING, _LEAST_SHARE = 0.05, 0.05
_IMPORTLIB = vars(sys.modules["_frozen_importlib"])
_LOAD = "_find_and_load_unlocked"  # every import of a module that is not yet loaded calls it
_load = _IMPORTLIB[_LOAD]


def enter_trial(named: list[str], learnt: list[LearntImport], restart: Callable[[], None]) -> None:
    """`named` are the script's opening imports. `restart` runs the command again in place."""
    env = os.environ
    plan = import_plan.path(env.get("HPD_INPUTS", ""))
    is_new = env.get("HPD_ATTEMPT") == "0" and not env.get("HPD_RESUME")
    is_of_a_study = env.get("HPD_REDIRECT_OUTPUT") == "1" and "HPD_SEARCH" not in env
    if learnt:
        # Watching every module, as the learner has, would copy most of the template's pages.
        names = [*named, *(x.step.name for x in learnt)]
        watched = {x.rsplit(".", up)[0] for x in names for up in range(x.count(".") + 1)}
        _Revealer(plan, watched, learnt, None if is_new else restart)
    elif plan and is_of_a_study and channel.is_first_rank() and import_plan.size(plan) < 0:
        _Learner(plan)


def _as_importlibs(function: Any) -> Any:
    """Tracebacks and warnings pass over its frames."""
    function.__code__ = function.__code__.replace(co_filename=_load.__code__.co_filename)
    return function


class _Follower(ABC):
    def __init__(self, plan: str, watched: Collection[str]) -> None:
        self._libraries = import_effects.LibraryGlobals(watched)
        self._plan, self._pid, self._cwd = plan, os.getpid(), os.getcwd()
        self._variables = import_effects.variables()
        _IMPORTLIB[_LOAD] = self.load
        atexit.register(self._at_exit)

    @abstractmethod
    def load(self, name: str, importer: object) -> Any: ...

    @abstractmethod
    def finish(self, has_failed: bool) -> None: ...

    def _at_exit(self) -> None:
        _IMPORTLIB[_LOAD] = _load
        with contextlib.suppress(OSError):
            self.finish(hasattr(sys, "last_value") or os.getpid() != self._pid)

    def _obstacle(self) -> str | None:
        """What a template can't set up for an import."""
        for change in filter(_is_setting, self._libraries.changes()):
            return f"the script first changes {change.names.get('__name__')}.{change.name}"
        if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
            return "the script first replaces sys.stdout or sys.stderr"
        with contextlib.suppress(OSError):
            if os.getcwd() == self._cwd:
                return None
        return "the script first changes directory"


class _Learner(_Follower):
    def __init__(self, plan: str) -> None:
        super().__init__(plan, sys.modules)
        self._began, self._thread = time.monotonic(), _thread.get_ident()
        self._steps: list[tuple[Step, float]] = []  # each with its seconds
        self._end: tuple[int, str] | None = None  # the first that a template can't do, and why
        self._child: str | None = None  # a Python script that it has run
        self._effect: str | None = None  # the first that a trial which ran again would have twice
        sys.addaudithook(self._audit)

    def _obstacle(self) -> str | None:
        wandb = import_effects.names_of(sys.modules.get("wandb"))
        mlflow = import_effects.names_of(sys.modules.get("hpd.trial.integrations.mlflow"))
        has_a_run = wandb.get("run") or mlflow.get("_open_runs")
        effect = self._effect or (has_a_run and "starts a run of W&B or MLflow")
        return f"the script first {effect}" if effect else super()._obstacle()

    def _audit(self, event: str, details: Any) -> None:
        if _IMPORTLIB[_LOAD] is not _load:  # else it is a library's import, or too late to matter
            self._effect = self._effect or _lasting_effect(event, details)
        if event == "subprocess.Popen":
            program, *words = map(os.fsdecode, details[1])
            own = shebang.expand(program, self._cwd, os.environ.get("PATH", "")) or [program]
            if re.search(rf"\b{PYTHON}$", own[0]) and "-c" not in words:
                self._child = " ".join([os.path.basename(program), *words[:3]])

    @_as_importlibs
    def load(self, name: str, importer: object) -> Any:
        if _thread.get_ident() != self._thread or not _is_installed(name):
            return _load(name, importer)
        _IMPORTLIB[_LOAD] = _load
        if os.getpid() != self._pid or channel.ask(wire.HasTrained()):
            return _load(name, importer)  # a later import may depend on how training went
        if not self._end and (why := self._obstacle()):
            self._end = len(self._steps), why
        step = import_effects.describe(name, self._variables)
        count, began = len(sys.modules), time.monotonic()
        try:
            return _load(name, importer)
        finally:
            if len(sys.modules) > count:
                self._steps.append((step, time.monotonic() - began))
                self._libraries.changes()
            _IMPORTLIB[_LOAD] = self.load

    def finish(self, has_failed: bool) -> None:
        if not has_failed:
            least = max(_WORTH_LEARNING, _LEAST_SHARE * (time.monotonic() - self._began))
            worth_a_note = max(10 * _WORTH_LEARNING, 2 * least)
            end, why = self._end or (len(self._steps), "")
            left_out = [step.name for step in _slow_part(self._steps[end:], worth_a_note)]
            advice = import_plan.advice_on(left_out, why)
            if self._child and os.times().children_user > worth_a_note:
                advice = (
                    f"Each trial starts `{self._child} ...` as a new Python, which starts cold. "
                    "Trials start faster if the command is the script that trains."
                )
            import_plan.publish(self._plan, _slow_part(self._steps[:end], least), advice)


class _Revealer(_Follower):
    def __init__(
        self,
        plan: str,
        watched: set[str],
        learnt: list[LearntImport],
        restart: Callable[[], None] | None,
    ) -> None:
        self._restart = restart
        self._hidden = [(at, x) for at, x in enumerate(learnt) if x.modules]
        for _, hidden in reversed(self._hidden):
            hidden.hide()
        super().__init__(plan, watched)

    @_as_importlibs
    def load(self, name: str, importer: object) -> Any:
        if self._hidden and name == (due := self._hidden[0][1]).step.name:
            now = import_effects.describe(name, self._variables)
            if why := self._obstacle() or due.objection(now):
                self._run_again(why)
            self._reveal_next()
        while any(name in x.modules for _, x in self._hidden):
            self._run_again("trials differ in what they import")
            self._reveal_next()
        return sys.modules[name] if name in sys.modules else _load(name, importer)

    def _reveal_next(self) -> None:
        _, due = self._hidden.pop(0)
        if not self._hidden:
            _IMPORTLIB[_LOAD] = _load
        due.reveal()
        self._libraries.changes()

    def finish(self, has_failed: bool) -> None:
        for _, hidden in self._hidden:  # their exit hooks are about to run
            hidden.show_modules()
        # A failure gives no result, and a resumed trial may skip what it did at its start.
        is_patched = any(hidden.patches_classes for _, hidden in self._hidden)
        if is_patched and not has_failed and self._restart is None:
            self._run_again("trials differ in what they import")

    def _run_again(self, why: str) -> None:
        """Returns only if that can't be done, as in a process that the trial has forked."""
        import_plan.cut(self._plan, self._hidden[0][0], why)
        if self._restart is None:
            channel.ask(wire.Void(f"it was forked with other imports than its own: {why}"))
        elif os.getpid() == self._pid:  # a void attempt would lose the trial's checkpoints
            self._restart()


def _lasting_effect(event: str, details: Any) -> str | None:
    """A new attempt has its own files afresh, but finds those that trials share as they are."""
    if event == "socket.connect" and isinstance(details[1], tuple):
        return f"connects to {details[1][0]}"
    is_in_place = event == "open" and details[2] & (os.O_APPEND | os.O_RDWR)
    if (is_in_place and not isinstance(details[0], int)) or event == "sqlite3.connect":
        view, path = wrappers.view, os.fsdecode(details[0])
        if view and view.resolve(path)[1] and path != ":memory:" and not is_for_a_library():
            return f"adds to {path}"
    return None


def _is_installed(name: str) -> bool:
    top = name.partition(".")[0]
    spec = import_effects.names_of(sys.modules.get(top)).get("__spec__") or module_origins.find(top)
    if spec is None or top == "hpd" or module_origins.is_standard(spec):
        return False
    return module_origins.is_library(spec)


def _is_setting(change: Change) -> bool:
    """A plain value or a replaced function, unlike the records that a library keeps as it works."""
    is_plain = type(change.after) in (bool, int, float, str)
    return change.name[:1] != "_" and (is_plain or callable(change.before))


def _slow_part(steps: list[tuple[Step, float]], least: float) -> list[Step]:
    """Without the last ones, which together take under `least` seconds."""
    kept = list(steps)
    while kept and (least := least - kept[-1][1]) > 0:
        kept.pop()
    return [step for step, _ in kept]
