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

from hpctl.export import bulk, snapshot, space
from hpctl.export.output_file import Target
from hpctl.export.snapshot import Points, Snapshot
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
# Places in the header of a SQLite file.
_CHANGES, _USER_VERSION, _APPLICATION_ID = slice(24, 28), slice(60, 64), slice(68, 72)


def url(path: str) -> str:
    """SQLAlchemy would end a plain path at a `?`, and Optuna takes braces for a template."""
    if set(path) & set("?{}%") or not path.isprintable():
        return f"sqlite:///file:{quote(quote(os.fsencode(path)))}?uri=true"
    return f"sqlite:///{path}"


def write(taken: Snapshot, target: Target) -> list[str]:
    """Gives notes on what Optuna could not take as it was."""
    if target.path == os.path.realpath(Home.current().database):
        raise target.refusal("it is the daemon's own database")
    for beside in (f"{target.path}-journal", f"{target.path}-wal"):
        if os.path.exists(beside):  # SQLite would play it into the new file
            raise target.refusal(
                f"{os.path.basename(beside)} shows that it is in use, or was not closed"
            )
    mark = zlib.crc32(repr((taken.study.id, taken.study.submitted)).encode()) >> 1

    def is_untouched(start: bytes) -> bool:
        is_ours = start[_APPLICATION_ID] == mark.to_bytes(4)
        return is_ours and start[_USER_VERSION] == start[_CHANGES]

    with target.draft(is_untouched) as draft, quietly():
        try:
            _fill(draft, taken)
            _seal(draft, mark)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:  # SQLAlchemy wraps what SQLite says, and Optuna wraps that
                cause = cause.__cause__
            if isinstance(cause, sqlite3.OperationalError):
                raise target.refusal(str(cause), "See that its disk has room.") from None
            raise
    return _notes(taken)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Optuna's logs and warnings are about calls that the user did not make."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _fill(path: str, taken: Snapshot) -> None:
    view = taken.study
    objectives = view.metrics or [Objective("exit_status")]
    storage = optuna.storages.RDBStorage(url(path))
    try:
        study = optuna.create_study(
            storage=storage, study_name=view.name, directions=[x.goal for x in objectives]
        )
        study.set_metric_names([x.name for x in objectives])
        about = {"id": view.id, "state": view.state, "method": view.method, "dir": view.dir}
        for key, value in _attributes(about | {"git_commit": view.git_commit}).items():
            study.set_user_attr(key, value)
        if storage.get_current_version() == bulk.SCHEMA:
            bulk.add_trials(path, _trials(taken))
        else:
            study.add_trials(_trials(taken))
    finally:
        storage.remove_session()
        storage.engine.dispose()


def _seal(path: str, mark: int) -> None:
    """Notes SQLite's count of changes, so that the next export sees if anyone has added one."""
    with open(path, "rb") as file:
        changes = int.from_bytes(file.read(100)[_CHANGES])
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(
            f"BEGIN; PRAGMA application_id = {mark}; PRAGMA user_version = {changes + 1}; COMMIT"
        )


def _trials(taken: Snapshot) -> Iterator[FrozenTrial]:
    dimensions, curves = space.dimensions(taken), {}
    if policy_objective := taken.spec.policy_objective:
        curves = snapshot.curves(taken.study.id, [policy_objective.name])[policy_objective.name]
    for trial in taken.trials:
        points = curves.pop(trial.number, [])
        state, values = _outcome(taken, trial, points)
        started, ended = _times(taken, trial)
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
            user_attrs=_about(trial),
            system_attrs={},
            intermediate_values=dict(points),
        )


def _outcome(
    taken: Snapshot, trial: TrialView, points: Points
) -> tuple[TrialState, list[float] | None]:
    objectives = taken.study.metrics
    if trial.state == "completed":
        values = taken.values(trial) if objectives else [0.0]
        return TrialState.COMPLETE if values else TrialState.FAIL, values
    if trial.state == "paused" and not trial.attempts:
        return TrialState.WAITING, None
    # As in Optuna, the value of a pruned trial is its last report.
    has_value = (
        points and objectives == [taken.spec.policy_objective] and not math.isnan(points[-1][1])
    )
    return _STATES[trial.state], [points[-1][1]] if trial.state == "pruned" and has_value else None


def _times(taken: Snapshot, trial: TrialView) -> tuple[datetime, datetime]:
    """Optuna wants both of a finished trial, even if it was cancelled before it ran."""
    known = [at for x in trial.attempts for at in (x.started, x.ended) if at is not None]
    known = known or [taken.study.ended or taken.at]
    return datetime.fromtimestamp(min(known)), datetime.fromtimestamp(max(known))


def _about(trial: TrialView) -> dict[str, Any]:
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
    return _attributes(about) | {
        f"metrics.{name}": x if math.isfinite(x) else str(x) for name, x in trial.metrics.items()
    }


def _attributes(about: dict[str, Any]) -> dict[str, Any]:
    return {f"hpd.{key}": value for key, value in about.items() if value is not None}


def _notes(taken: Snapshot) -> list[str]:
    if not taken.study.metrics:
        return ["Optuna needs an objective and the study has no metric, so exit_status stands in."]
    notes = []
    if odd := sum(x.state == "completed" and not taken.values(x) for x in taken.trials):
        notes.append(
            f"{counted(odd, 'trial')} of an earlier search with other objectives went in as FAIL."
        )
    if not taken.spec.parameters and any(trial.params for trial in taken.trials):
        notes.append("The script chose the parameters, so their ranges are those that were tried.")
    return notes
