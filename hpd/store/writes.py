"""Turns the scheduler's writes, and the daemon's own, into SQL."""

import sqlite3
from collections.abc import Iterable

from msgspec import Struct
from msgspec.msgpack import encode
from msgspec.structs import replace

from hpd.model import actions
from hpd.model.trial import Trial
from hpd.protocol.spec import StudySpec, Submitter

_MOST_RECEIPTS = 10_000


class NewStudy(Struct, frozen=True):
    id: int
    spec: StudySpec
    submitter: Submitter


class NewCode(Struct, frozen=True):
    study: int
    archive: bytes


class Receipt(Struct, frozen=True):
    """Committed with a request's changes, so that a request sent twice is carried out once."""

    key: bytes
    study: int
    answer: bytes = b""  # stored for a removal, which leaves no study to show


Record = actions.Write | NewStudy | NewCode | Receipt


def write_all(db: sqlite3.Connection, records: Iterable[Record]) -> None:
    """Of several saves of one row, only the last is written."""
    saves: dict[tuple[object, ...], Record] = {}
    for record in records:
        match record:
            case actions.SaveStudy(study):
                saves["study", study] = record
            case actions.SaveTrial(trial):
                saves["trial", trial.study, trial.number] = record
            case actions.SaveOutputs(study, key) | actions.SavePolicyTable(study, key):
                saves[type(record), study, key] = record
            case NewStudy():  # other rows refer to it
                _write(db, record)
            case _:
                saves[len(saves),] = record
    for record in saves.values():
        _write(db, record)


def _write(db: sqlite3.Connection, record: Record) -> None:
    match record:
        case actions.SaveReport(at, number, report):
            key = at.study, at.trial, at.number
            rows = [(*key, name, number, report.step, x) for name, x in report.values.items()]
            db.executemany("INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        case actions.SaveTrial(trial):
            _write_trial(db, trial)
        case actions.SaveStudy(study, state, source, policy):
            db.execute(
                "INSERT INTO progress VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (study) "
                "DO UPDATE SET live = ?2, record = ?3, source = ?4, policy = ?5 "
                "WHERE (record, source, policy) != (?3, ?4, ?5)",
                (study, not state.end, encode(state), encode(source), encode(policy)),
            )
        case actions.SaveAttempt(at, attempt):
            row = at.study, at.trial, at.number, encode(attempt)
            db.execute("REPLACE INTO attempts VALUES (?, ?, ?, ?)", row)
        case actions.SaveOutputs(study, number, None):
            db.execute("DELETE FROM outputs WHERE (study, trial) = (?, ?)", (study, number))
        case actions.SaveOutputs(study, number, outputs):
            db.execute("REPLACE INTO outputs VALUES (?, ?, ?)", (study, number, encode(outputs)))
        case actions.SavePolicyTable(study, name, None):
            db.execute("DELETE FROM policy_tables WHERE (study, name) = (?, ?)", (study, name))
        case actions.SavePolicyTable(study, name, table):
            db.execute("REPLACE INTO policy_tables VALUES (?, ?, ?)", (study, name, encode(table)))
        case actions.SaveSpec(study, spec):
            db.execute("UPDATE studies SET spec = ? WHERE id = ?", (encode(spec), study))
        case actions.TruncateReports(study, trial_number, attempts, step):
            db.execute(
                "DELETE FROM reports WHERE (study, trial) = (?1, ?2) "
                "AND attempt >= ?3 AND attempt < ?4 AND (?5 IS NULL OR step > ?5)",
                (study, trial_number, attempts.start, attempts.stop, step),
            )
        case actions.RenameReports(at, old, new, is_resumed):
            numbers = range(0 if is_resumed else at.number, at.number + 1)
            db.executemany(
                "UPDATE OR REPLACE reports SET name = ? "
                "WHERE (study, trial, attempt, name) = (?, ?, ?, ?)",
                [(new, at.study, at.trial, number, old) for number in numbers],
            )
        case actions.DropReports(at, name):
            db.execute(
                "DELETE FROM reports WHERE (study, trial, attempt, name) = (?, ?, ?, ?)",
                (at.study, at.trial, at.number, name),
            )
        case actions.SetOnEndOwed(study, True):
            db.execute("REPLACE INTO notices VALUES (?)", (study,))
        case actions.SetOnEndOwed(study, False):
            db.execute("DELETE FROM notices WHERE study = ?", (study,))
        case NewStudy(id, spec, submitter):
            values = id, spec.name, encode(spec), encode(submitter)
            db.execute("INSERT INTO studies VALUES (?, ?, ?, '', ?)", values)
        case NewCode(study, archive):
            db.execute("REPLACE INTO code VALUES (?, ?)", (study, archive))
        case Receipt(receipt_key) if receipt_key:
            insert = "REPLACE INTO receipts VALUES (NULL, ?, ?)"
            last = db.execute(insert, (receipt_key, encode(record))).lastrowid
            db.execute(f"DELETE FROM receipts WHERE number < ? - {_MOST_RECEIPTS}", (last,))


def _write_trial(db: sqlite3.Connection, trial: Trial) -> None:
    blob = encode(replace(trial, attempts=trial.attempts[-1:]))
    row = trial.study, trial.number, trial.state, blob
    # Most changes leave its state as it is, and so needn't write the index's page too.
    update = "UPDATE trials SET record = ?4 WHERE study = ?1 AND number = ?2 AND state = ?3"
    if not db.execute(update, row).rowcount:
        db.execute(
            "INSERT INTO trials VALUES (?1, ?2, ?3, ?4) "
            "ON CONFLICT (study, number) DO UPDATE SET state = ?3, record = ?4",
            row,
        )
