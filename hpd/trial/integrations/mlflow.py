"""Reports the metrics that are logged to MLflow, and gives each trial runs of its own there."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.files.unwrapped import bypassed
from hpd.trial.integrations import loggers
from hpd.trial.patching import around

_NAME = "MLflow"
_RUN_NAME = "mlflow.runName"
_open_runs: set[str] = set()  # of those that this process has made
_logged: set[int] = set()
_opened: set[str] = set()  # stores
_missed: set[str] = set()  # experiments that the script has looked for in vain
_thread = threading.local()


def watch_client(module: ModuleType) -> None:
    """The fluent API, `MlflowClient` and autologging all end in this class."""
    client = module.TrackingServiceClient

    @around(client, "log_metric")
    def log_metric(
        original: Any,
        self: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        timestamp = int(time.time() * 1000) if timestamp is None else timestamp
        with loggers.outermost() as is_heard:
            result = original(self, run_id, key, value, timestamp, step, *rest, **named)
        if is_heard:
            _report(run_id, [(key, value, timestamp, step)])
        return result

    @around(client, "log_batch")
    def log_batch(
        original: Any, self: Any, run_id: str, metrics: Any = (), *rest: Any, **named: Any
    ) -> Any:
        with loggers.outermost() as is_heard:
            result = original(self, run_id, metrics, *rest, **named)
        if is_heard:
            _report(run_id, [(x.key, x.value, x.timestamp, x.step) for x in metrics])
        return result

    @around(client, "create_run")
    def create_run(
        original: Any,
        self: Any,
        experiment_id: str,
        start_time: Any = None,
        tags: Any = None,
        run_name: Any = None,
    ) -> Any:
        if not loggers.is_in_trial():
            return original(self, experiment_id, start_time, tags, run_name)
        tags = {**_tags(), **(tags or {})}
        if not (run_name or tags.get(_RUN_NAME)):
            run_name = loggers.trial_name()
        with _taking_turns(
            self.tracking_uri
        ):  # a file store lists a run's folder before it is filled
            run = original(self, experiment_id, start_time, tags, run_name)
        _open_runs.add(run.info.run_id)
        loggers.close_at_end(functools.partial(_kill, self, run.info.run_id))
        return run

    @around(client, "set_terminated")
    def set_terminated(
        original: Any, self: Any, run_id: str, status: Any = None, *rest: Any, **named: Any
    ) -> None:
        """A pruned trial has neither failed nor finished."""
        status = "KILLED" if channel.is_leaving and run_id in _open_runs else status
        original(self, run_id, status, *rest, **named)
        if not channel.is_leaving:  # else MLflow's own hook may yet call it finished
            _open_runs.discard(run_id)

    @around(client, "get_experiment_by_name")
    def get_experiment_by_name(original: Any, self: Any, name: str) -> Any:
        with _taking_turns(self.tracking_uri):
            experiment = original(self, name)
        if experiment is None and loggers.is_in_trial():
            _missed.add(name)
        return experiment

    @around(client, "create_experiment")
    def create_experiment(original: Any, self: Any, name: str, *rest: Any, **named: Any) -> Any:
        """Several trials may each have found it missing."""
        with _taking_turns():
            made = self.get_experiment_by_name(name) if name in _missed else None
            _missed.discard(name)
            return made.experiment_id if made else original(self, name, *rest, **named)


def watch_stores(module: ModuleType) -> None:
    """Two processes that open a new database at once each leave half of its tables."""

    @around(module.TrackingStoreRegistry, "get_store")
    def get_store(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        key = repr((arguments, options))
        if key in _opened:
            return original(self, *arguments, **options)
        with _taking_turns():
            store = original(self, *arguments, **options)
        _opened.add(key)
        return store


def watch_fluent(module: ModuleType) -> None:
    @around(module, "start_run")
    def start_run(original: Any, run_id: Any = None, *rest: Any, **named: Any) -> Any:
        """With one MLFLOW_RUN_ID, as under `mlflow run`, all trials would write to that run."""
        exported = os.environ.get("MLFLOW_RUN_ID")
        if not exported or run_id not in (None, exported) or not loggers.trial_name():
            return original(run_id, *rest, **named)
        parent = module.MlflowClient().get_run(exported)
        if _tags().items() <= parent.data.tags.items():  # the script has exported its own
            return original(run_id, *rest, **named)
        del os.environ["MLFLOW_RUN_ID"]
        given = dict(zip(("experiment_id", "run_name", "nested", "parent_run_id"), rest), **named)
        given["tags"] = {"mlflow.parentRunId": exported, **(given.get("tags") or {})}
        given["experiment_id"] = given.get("experiment_id") or parent.info.experiment_id
        return original(**given)


def _tags() -> dict[str, str]:
    return {f"hpd.{x}": os.environ[f"HPD_{x.upper()}"] for x in ("study", "trial", "attempt")}


def _report(run: str, metrics: list[tuple[str, Any, Any, Any]]) -> None:
    """Takes each one's name, value, time and step."""
    rows: dict[int | None, dict[str, Any]] = {}
    for name, value, at, step in metrics:
        # Logging a model logs earlier metrics again, as that model's.
        mark = hash((run, name, repr(channel.as_number(value)), at, step or 0))
        if mark in _logged or name.startswith("system/"):
            continue
        # MLflow makes a missing step 0.
        step = step or (None if hash((run, name)) in _logged else step)
        _logged.update((mark, hash((run, name))))
        if name in rows.get(step, ()):
            loggers.report(_NAME, run, step, rows.pop(step))
        rows.setdefault(step, {})[name] = value
    for step, values in rows.items():
        loggers.report(_NAME, run, step, values)


def _kill(client: Any, run: str, is_cut_short: bool) -> None:
    if is_cut_short and run in _open_runs:
        client.set_terminated(run, "KILLED")


@contextlib.contextmanager
def _taking_turns(uri: object = "") -> Iterator[None]:
    """All of the daemon's trials do, as studies share stores. A server keeps its own order."""
    is_local = not str(uri).startswith(("http", "databricks"))
    if not (is_local and loggers.is_in_trial()) or getattr(_thread, "has_turn", False):
        yield
        return
    studies = os.environ["HPD_TRIAL_DIR"].rpartition("/studies/")[0] + "/studies"
    with bypassed():
        fd = os.open(studies, os.O_RDONLY)
        with contextlib.suppress(OSError):  # NFS locks no folder
            fcntl.flock(fd, fcntl.LOCK_EX)
    _thread.has_turn = True
    try:
        yield
    finally:
        _thread.has_turn = False
        os.close(fd)
