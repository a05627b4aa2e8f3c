"""Writes a study as an Optuna database."""

import contextlib
import math
import os
import sqlite3
import warnings
import zlib
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

import optuna
from optuna.trial import FrozenTrial, TrialState

from hpctl.export import distributions, optuna_bulk_insert, study_data
from hpctl.export.output_file import OutputFile
from hpctl.export.study_data import Point, StudyData
from hpd.protocol.home import Home
from hpd.protocol.spec import Objective
from hpd.protocol.units import counted
from hpd.protocol.views import TrialView

_STATES = {
    "waiting": TrialState.WAITING,
    "running": TrialState.RUNNING,
    "paused": TrialState.RUNNING,
    "completed": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "cancelled": TrialState.FAIL,
}
# These are fields in the header of a SQLite file.
_CHANGE_COUNTER, _USER_VERSION, _APPLICATION_ID = slice(24, 28), slice(60, 64), slice(68, 72)


def url(path: str) -> str:
    """SQLAlchemy would end a plain path at a `?`, and Optuna takes braces for a template."""
    if set(path) & set("?{}%") or not path.isprintable():
        return f"sqlite:///file:{quote(quote(os.fsencode(path)))}?uri=true"
    return f"sqlite:///{path}"


def write(data: StudyData, target: OutputFile) -> list[str]:
    """Returns notes on what Optuna could not take as it was."""
    if target.path == os.path.realpath(Home.current().database):
        raise target.refusal("it is the daemon's own database")
    for beside in (f"{target.path}-journal", f"{target.path}-wal"):
        if os.path.exists(beside):  # SQLite would replay it into the new file.
            name = os.path.basename(beside)
            raise target.refusal(f"{name} shows that it is in use, or was not closed")
    key = zlib.crc32(repr((data.study.id, data.study.submitted)).encode()) >> 1

    def is_untouched(start: bytes) -> bool:
        is_ours = start[_APPLICATION_ID] == key.to_bytes(4)
        return is_ours and start[_USER_VERSION] == start[_CHANGE_COUNTER]

    with target.replacing(is_untouched) as path, silenced():
        try:
            _fill(path, data)
            _stamp(path, key)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:  # SQLAlchemy wraps SQLite's error, and Optuna wraps that.
                cause = cause.__cause__
            if isinstance(cause, sqlite3.OperationalError):
                raise target.refusal(str(cause), "See that its disk has room.") from None
            raise
    return _notes(data)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silences Optuna, whose logs and warnings are about calls that the user did not make."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _fill(path: str, data: StudyData) -> None:
    view = data.study
    objectives = view.metrics or [Objective("exit_status")]
    storage = optuna.storages.RDBStorage(url(path))
    try:
        goals = [x.goal for x in objectives]
        study = optuna.create_study(storage=storage, study_name=view.name, directions=goals)
        study.set_metric_names([x.name for x in objectives])
        about = {"id": view.id, "state": view.state, "method": view.method, "dir": view.dir}
        for key, value in _prefixed(about | {"git_commit": view.git_commit}).items():
            study.set_user_attr(key, value)
        if storage.get_current_version() == optuna_bulk_insert.SCHEMA:
            optuna_bulk_insert.add_trials(path, _trials(data))
        else:
            study.add_trials(_trials(data))
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _stamp(path: str, key: int) -> None:
    """Records the study and SQLite's change counter, by which a later export detects an edit."""
    with open(path, "rb") as file:
        changes = int.from_bytes(file.read(100)[_CHANGE_COUNTER])
    pragmas = f"PRAGMA application_id = {key}; PRAGMA user_version = {changes + 1}"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(f"BEGIN; {pragmas}; COMMIT")


def _trials(data: StudyData) -> Iterator[FrozenTrial]:
    dimensions = distributions.dimensions(data)
    for trial, reports in _with_reports(data):
        state, values = _outcome(data, trial, reports[-1][1] if reports else math.nan)
        started, ended = _times(data, trial)
        own = [x for x in dimensions if trial.number in x.values]
        yield FrozenTrial(
            number=trial.number,
            trial_id=trial.number + 1,
            state=state,
            value=None,
            values=values,
            datetime_start=None if state == TrialState.WAITING else started,
            datetime_complete=ended if state.is_finished() else None,
            params={x.name: x.values[trial.number] for x in own},
            distributions={x.name: x.distribution for x in own},
            user_attrs=_trial_attributes(trial),
            system_attrs={},
            intermediate_values=dict(reports),
        )


def _with_reports(data: StudyData) -> Iterator[tuple[TrialView, list[Point]]]:
    """Each trial with its reports of the objective. It holds one curve at most."""
    objective = data.spec.policy_objective
    curves = study_data.curves(data.study.id, objective.name) if objective else iter(())
    curve = next(curves, None)
    for trial in data.trials:
        reports = []
        while curve and curve[0] <= trial.number:
            reports = list(curve[1]) if curve[0] == trial.number else []
            curve = next(curves, None)
        yield trial, reports


def _outcome(
    data: StudyData, trial: TrialView, last_report: float
) -> tuple[TrialState, list[float] | None]:
    objectives = data.study.metrics
    if trial.state == "completed":
        values = data.values(trial) if objectives else [0.0]
        return TrialState.COMPLETE if values else TrialState.FAIL, values
    if trial.state == "paused" and not trial.attempts:
        return TrialState.WAITING, None
    # As in Optuna, the value of a pruned trial is its last report.
    reports_the_objective = objectives == [data.spec.policy_objective]
    has_value = trial.state == "pruned" and reports_the_objective and not math.isnan(last_report)
    return _STATES[trial.state], [last_report] if has_value else None


def _times(data: StudyData, trial: TrialView) -> tuple[datetime, datetime]:
    """Optuna wants both of a finished trial, even if it was cancelled before it ran."""
    known = [t for x in trial.attempts for t in (x.started, x.ended) if t is not None]
    known = known or [data.study.ended or data.read_at]
    return datetime.fromtimestamp(min(known)), datetime.fromtimestamp(max(known))


def _trial_attributes(trial: TrialView) -> dict[str, Any]:
    about = {
        "state": trial.state,
        "reason": trial.reason,
        "dir": trial.dir,
        "checkpoint": trial.checkpoint,
        "member": trial.member,
        "parent": trial.parent and trial.parent.trial,
        "parent_step": trial.parent and trial.parent.step,
    }
    # Attributes are JSON, which has no NaN.
    reports = {name: x if math.isfinite(x) else str(x) for name, x in trial.metrics.items()}
    return _prefixed(about) | _prefixed(reports, "metrics")


def _prefixed(about: dict[str, Any], prefix: str = "hpd") -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in about.items() if value is not None}


def _notes(data: StudyData) -> list[str]:
    if not data.study.metrics:
        return ["Optuna needs an objective and the study has no metric, so exit_status stands in."]
    notes = []
    if other := sum(x.state == "completed" and not data.values(x) for x in data.trials):
        notes.append(
            f"{counted(other, 'trial')} of an earlier search with other objectives went in as FAIL."
        )
    if not data.spec.parameters and any(trial.params for trial in data.trials):
        notes.append("The script chose the parameters, so their ranges are those that were tried.")
    return notes
