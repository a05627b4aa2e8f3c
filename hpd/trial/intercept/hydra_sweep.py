"""Stands in for Hydra's launcher, so that each job of a multirun is a trial.

The sweeper stays Hydra's own. Each batch that it launches is a search, and goes on with the last.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hpd.trial import channel, early_exit, intercept, wire
from hpd.trial.files.path_classification import is_users
from hpd.trial.intercept import (
    fork_or_in_place,
    in_place,
    script_state,
    search_calls,
    search_record,
    serialization,
    trial_run,
)
from hpd.trial.patching import stack

#: These run jobs on this machine. Any other launcher has a cluster or a queue of its own.
_LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher", "LocalLauncher")
#: Where the sweepers for Optuna, Nevergrad and Ax keep their goal, and the value that maximizes.
_GOALS = {"direction": "maximize", "optim.maximize": True, "ax_config.experiment.minimize": False}
_CONSTANT = re.compile(r"None|-?([\d.e+]+|float\('.*'\)|\w+\.(inf|nan))")


def keep_clock(config: Any) -> None:
    """A later run of the script goes on in the folder that its first run named by the clock."""
    times = sys.modules["omegaconf"].OmegaConf.get_cache(config)["now"]
    if search_record.has("clock") and search_calls.is_ours():
        times.update(serialization.decode(*search_record.read("clock")))
    search_record.pending["clock"] = lambda: serialization.encode(dict(times))


def launch(
    launcher: Any, setup: dict[str, Any], jobs: Sequence[Sequence[str]], initial_job_idx: int
) -> list[Any]:
    """`setup` is what the launcher was set up with."""
    kind, listed = type(launcher), [list(job) for job in jobs]
    log = f"log-{search_calls.count}"
    is_again = intercept.role == "job" and not intercept.rank() and search_calls.is_replaying()
    if is_again and search_record.read(log)[0] != listed:  # the sweeper now asks for other jobs
        search_calls.forget_the_rest()
    is_local = kind.__name__ in _LOCAL_LAUNCHERS
    meaning = search_calls.meaning(None if is_local else f"its launcher is {kind.__name__}")
    if meaning == "plain":
        return list(kind.launch(launcher, jobs, initial_job_idx))
    if meaning == "follow":
        search_calls.leave(0)  # one rank is enough to drive
    batch = Batch(setup, listed, initial_job_idx)
    if meaning == "trial":
        batch.run_trial()
    if meaning == "replay":
        batch.outcomes = dict(search_calls.replay(batch.objective, list))
    else:
        with search_calls.driving(batch.objective, lambda: [*map(list, batch.outcomes.items())]):
            fork_or_in_place.drive(batch, None, batch.why_in_place())
    return batch.job_returns()


class Batch:
    objective: object
    callbacks: Sequence[object] = ()

    def __init__(self, setup: dict[str, Any], jobs: list[list[str]], first: int) -> None:
        self._setup, self._jobs, self._first = setup, jobs, first
        self._config, self._function = setup["config"].hydra, setup["task_function"]
        self._is_a_grid = self._config.sweeper._target_.endswith(".BasicSweeper")
        self._goals = _goals(self._config.sweeper)
        self._names = trial_run.numbered("result", len(self._goals) or 1)
        callbacks = setup["hydra_context"].callbacks.callbacks
        self.objective = {"main": self._function, "callbacks": callbacks}
        # Hydra's jobs may not rely on each other, so what they change matters only afterwards.
        self.is_isolated = not (callbacks or _has_more_to_do())
        #: For each job that has ended, its value and its error, as plain data.
        self.outcomes: dict[int, list[Any]] = {}

    def why_in_place(self) -> str | None:
        is_watched = not (self.is_isolated or trial_run.may_lose_state())
        name = is_watched and script_state.foresee(self._function)
        return trial_run.for_changing(name) if name else None

    def job_returns(self) -> list[Any]:
        hydra, returns = sys.modules["hydra.core.utils"], []
        for index, (value, error) in sorted(self.outcomes.items()):
            if error and self._is_a_grid:
                continue  # its sweeper would only end the script over it
            one = hydra.JobReturn(overrides=self._jobs[index], task_name=self._config.job.name)
            one.status = hydra.JobStatus["FAILED" if error else "COMPLETED"]
            one.return_value = (
                serialization.decode_error(error) if error else serialization.decode(value)
            )
            returns.append(one)
        return returns

    def run_trial(self) -> NoReturn:
        run = trial_run.Run(self.objective, self._names, self.is_isolated)
        run.show(self._params(run.index))
        run.complete(lambda: self._run_job(run.index, channel.report), needs_value=False)

    def _run_job(self, index: int, report: Callable[[None, dict[str, float]], object]) -> Any:
        module = sys.modules["hydra._internal.core_plugins.basic_launcher"]
        module.log.addFilter(lambda _: False)  # it lists overrides, which would pass for metrics
        (launcher := module.BasicLauncher()).setup(**self._setup)
        try:
            (ended,) = launcher.launch([self._jobs[index]], self._first + index)
        except SystemExit as exit:
            if exit.code or isinstance(exit, early_exit.Leaving):
                raise
            return None
        value = ended.return_value  # or it raises the job's exception
        if len(self._names) == 1 and isinstance(value, (dict, list, tuple)):
            report(None, channel.numbers_by_name("result", value))
        return value

    def _params(self, index: int) -> dict[str, Any]:
        module = sys.modules["hydra.core.override_parser.overrides_parser"]
        overrides = module.OverridesParser.create().parse_overrides(self._jobs[index])
        return {x.get_key_element().lstrip("+"): x.value() for x in overrides}

    def finish_in_place(self, unfinished: list[int], timeout: float | None) -> None:
        for index in (x for x in range(len(self._jobs)) if x not in self.outcomes):

            def report(step: None, values: dict[str, float], index: int = index) -> None:
                in_place.tell(index, report=wire.Report(step, values))

            in_place.tell(index)
            in_place.tell(index, chosen=wire.Chosen(trial_run.shown(self._params(index))))
            try:
                value = trial_run.as_numbers(self._run_job(index, report))
            except Exception as error:
                traceback.print_exc()
                self.tell(index, None, error)
                concluded = wire.Concluded("failed", [], in_place.reason_of(error))
            else:
                self.tell(index, value, None)
                concluded = trial_run.conclusion(value, len(self._names), needs_value=False)
                report(None, dict(zip(self._names, concluded.values)))
            in_place.tell(index, concluded=concluded)

    def describe(self) -> dict[str, Any]:
        if not self._is_a_grid and len(self._jobs) == 1 and not self._first:
            text = "Hydra's sweeper launches one job at a time. For trials side by side, raise its "
            channel.note("sweeper", text + "batch size, such as hydra.sweeper.n_jobs.")
        goals = zip(self._names, self._goals or ["minimize"])
        return {
            "objectives": [{"name": name, "goal": goal} for name, goal in goals],
            "returns": None if self._goals else _names_returned(self._function),
            "method": "grid" if self._is_a_grid else self._config.sweeper._target_.split(".")[-1],
            "continues": self._first > 0,
            "has_earlier_trials": self._first > 0,
        }

    def limit(self, begun: int) -> int:
        return len(self._jobs)

    def save(self, index: int | None) -> Any:
        return self._jobs if index is None else self.outcomes.get(index)

    def resume(self, start: Any, saved: dict[int, Any], told: set[int]) -> None:
        self.outcomes = {index: x for index, x in saved.items() if x}
        search_calls.catch_up()

    def tell(self, index: int, values: Any, error: Exception | None) -> None:
        encoded = error and serialization.encode_error(error)
        self.outcomes[index] = [serialization.encode(values), encoded]
        outcome = f"failed with {error!r}" if error else f"returned {values!r}"
        job = f"Job #{self._first + index} ({' '.join(self._jobs[index])})"
        print(f"{job} {outcome:.200}", file=sys.stderr)

    def begin(self, index: int) -> None:
        """A job is whole as the sweeper has made it, and so has nothing to ask either."""

    def answer(self, index: int, method: str, arguments: Any) -> None:
        pass

    def fail_unfinished(self) -> None:
        """The sweeper keeps its own books."""


def _goals(sweeper: Any) -> list[str]:
    """Empty if neither the sweeper nor the submission says."""
    select = sys.modules["omegaconf"].OmegaConf.select
    for key, maximizes in _GOALS.items():
        if (found := select(sweeper, key)) is not None:
            each = found if isinstance(found, Sequence) and not isinstance(found, str) else [found]
            words = (getattr(x, "name", x) for x in each)
            return ["maximize" if x == maximizes else "minimize" for x in words]
    return os.environ.get("HPD_GOAL", "").split()


def _names_returned(function: Any) -> list[str]:
    """What the function calls its result: `acc` for `return float(scores["acc"])`."""

    def name_of(node: Any) -> str:
        if isinstance(node, ast.Call):
            name = name_of(node.func)
            is_a_cast = name in ("float", "round", "max", "min", "mean") and node.args
            return name_of(node.args[0]) if is_a_cast else name
        if isinstance(node, ast.Attribute):
            return name_of(node.value) if node.attr == "item" else node.attr
        if isinstance(node, ast.Subscript):
            key = getattr(node.slice, "value", None)
            return key if isinstance(key, str) else name_of(node.value)
        return str(getattr(node, "id", ""))

    with contextlib.suppress(OSError, TypeError, SyntaxError):
        todo: list[ast.AST] = list(ast.parse(textwrap.dedent(inspect.getsource(function))).body)
        for node in todo:  # not into the functions that it defines
            if node is todo[0] or not isinstance(node, ast.FunctionDef):
                todo += ast.iter_child_nodes(node)
        values = (x.value for x in todo if isinstance(x, ast.Return) and x.value)
        return [name_of(x) for x in values if not _CONSTANT.fullmatch(ast.unparse(x))][:20]
    return []


def _has_more_to_do() -> bool:
    """Whether the script's own code names any variable after the call that has led here."""
    return any(
        step.offset > frame.f_lasti and re.match("LOAD_(NAME|GLOBAL|FAST|DEREF)", step.opname)
        for frame in stack()
        if is_users(frame.f_code.co_filename)
        for step in dis.get_instructions(frame.f_code)
    )
