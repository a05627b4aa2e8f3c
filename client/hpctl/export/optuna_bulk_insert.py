"""Inserts trials straight into the tables of an Optuna database, in one transaction.

Optuna's public `Study.add_trials` makes several queries for each parameter and each intermediate
value, and is about 300 times slower: 6 s for 100 trials of 100 reports, even with SQLite's journal
and syncing off. The tables are private to Optuna, so this is only for the schema named here.
"""

import contextlib
import json
import math
import sqlite3
from collections.abc import Iterable
from datetime import UTC, datetime

from optuna.distributions import distribution_to_json
from optuna.trial import FrozenTrial

SCHEMA = "v3.2.0.a"


def add_trials(path: str, trials: Iterable[FrozenTrial]) -> None:
    """Adds them to the only study in the file, which must have no trials yet."""
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("PRAGMA journal_mode = OFF")  # If this fails, the file is thrown away.
        ((study,),) = db.execute("SELECT study_id FROM studies")
        for trial in trials:
            _add(db, study, trial)


def _add(db: sqlite3.Connection, study: int, trial: FrozenTrial) -> None:
    started, ended = _utc(trial.datetime_start), _utc(trial.datetime_complete)
    id = db.execute(
        "INSERT INTO trials (number, study_id, state, datetime_start, datetime_complete) "
        "VALUES (?, ?, ?, ?, ?)",
        (trial.number, study, trial.state.name, started, ended),
    ).lastrowid
    db.executemany(
        "INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json) "
        "VALUES (?, ?, ?, ?)",
        (
            (id, name, x.to_internal_repr(trial.params[name]), distribution_to_json(x))
            for name, x in trial.distributions.items()
        ),
    )
    db.executemany(
        "INSERT INTO trial_values (trial_id, objective, value, value_type) VALUES (?, ?, ?, ?)",
        ((id, i, *_stored(value)) for i, value in enumerate(trial.values or [])),
    )
    db.executemany(
        "INSERT INTO trial_intermediate_values "
        "(trial_id, step, intermediate_value, intermediate_value_type) VALUES (?, ?, ?, ?)",
        ((id, step, *_stored(value)) for step, value in trial.intermediate_values.items()),
    )
    db.executemany(
        "INSERT INTO trial_user_attributes (trial_id, key, value_json) VALUES (?, ?, ?)",
        ((id, key, json.dumps(value)) for key, value in trial.user_attrs.items()),
    )


def _utc(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S.%f") if moment else None


def _stored(value: float) -> tuple[float | None, str]:
    if math.isfinite(value):
        return value, "FINITE"
    return None, "NAN" if math.isnan(value) else "INF_POS" if value > 0 else "INF_NEG"
