"""Reads and writes studies, trials and reports. Nothing counts until `commit` returns."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct, msgpack

from hpd.model.actions import (
    DropReports,
    DropRungs,
    OweNotice,
    RenameReports,
    ReplaceReports,
    SaveReport,
    SaveRung,
    SaveSpec,
    SaveStudy,
    SaveTrial,
    Write,
)
from hpd.model.records import Progress, Trial
from hpd.protocol.home import Home
from hpd.protocol.spec import StudySpec, Submitter
from hpd.scheduler.state import Study
from hpd.store import schema
from hpd.store.folders import Folders
from hpd.store.relocation import Relocation

_PAGE = 200
_MOST_RECEIPTS = 10_000
_STUDIES = "SELECT id, spec, record FROM studies JOIN progress ON id = study"
_SAVE_STUDY = (
    "INSERT INTO progress VALUES (?1, ?2, ?3) "
    "ON CONFLICT (study) DO UPDATE SET live = ?2, record = ?3"
)
_SAVE_TRIAL = (
    "INSERT INTO trials VALUES (?1, ?2, ?3, ?4) "
    "ON CONFLICT (study, number) DO UPDATE SET state = ?3, record = ?4"
)
_SAVE_RUNG = (
    "INSERT INTO rungs VALUES (?1, ?2, ?3) ON CONFLICT (study, name) DO UPDATE SET costs = ?3"
)
_PURGES = (
    "DELETE FROM reports WHERE (study, trial, attempt, name, number) IN "
    "(SELECT study, trial, attempt, name, number FROM reports WHERE study = ? LIMIT 5000)",
    "DELETE FROM trials WHERE rowid IN (SELECT rowid FROM trials WHERE study = ? LIMIT 200)",
    *(f"DELETE FROM {table} WHERE study = ?" for table in ("rungs", "code", "progress")),
)
_trial = msgpack.Decoder(Trial).decode
_costs = msgpack.Decoder(dict[int, float]).decode


class NewStudy(Struct, frozen=True):
    id: int
    spec: StudySpec
    submitter: Submitter
    runtime: str


class NewCode(Struct, frozen=True):
    study: int
    archive: bytes


class Receipt(Struct, frozen=True):
    """Committed with a request's changes, so that a request sent twice is carried out once."""

    key: bytes
    study: int
    answer: bytes = b""  # stored for a removal, which leaves no study to show


class _Directory(Struct):
    """Decodes a Submitter's directory without its large environment."""

    cwd: str


Record = Write | NewStudy | NewCode | Receipt


class Database:
    def __init__(self, home: Home) -> None:
        """Raises Refusal, having written nothing, if the file is damaged or not this hpd's."""
        version = self.inspect(home, in_full=schema.needs_full_check(home.database))
        self._db = schema.open_database(home.database, version)
        self.relocation = Relocation(home)
        self._path = home.database
        self._damage: str | None = None
        self.reserve_room()

    @classmethod
    def inspect(cls, home: Home, in_full: bool = True) -> int:
        """Its version, or 0 if there is none yet. Raises Refusal."""
        path, reader = home.database, cls.__new__(cls)
        version = schema.inspect(path, Folders(home).has_studies(), in_full)
        reader.relocation = Relocation(home)
        if version:
            with schema.reading(path) as reader._db:
                try:
                    for study in reader.live_studies():
                        reader.submitter(study.id)
                except (msgspec.DecodeError, ValueError, TypeError) as error:
                    is_newer = "unknown field" in str(error)
                    raise schema.newer(path) if is_newer else schema.damaged(path, error) from None
        return version

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def stopping_on_damage(self) -> Iterator[None]:
        """Raises Refusal if SQLite meets a damaged page. Nothing more is then written."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_CORRUPT:
                raise
            self._damage = str(error)
            schema.mark_suspect(self._path)
            raise schema.damaged(self._path, error) from error

    def next_id(self) -> int:
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'studies'").fetchone()
        return int(row[0]) + 1 if row else 1

    def receipt(self, key: bytes) -> Receipt | None:
        row = self._db.execute("SELECT record FROM receipts WHERE key = ?", (key,)).fetchone()
        return msgpack.decode(row[0], type=Receipt) if row else None

    def commit(self, writes: Iterable[Record]) -> None:
        """All of them or none, synced to disk."""
        studies, trials, rungs = {}, {}, {}  # each is written once, as it is now
        with self.stopping_on_damage(), self._writing() as db:
            for write in writes:
                match write:
                    case SaveTrial(trial):
                        trials[trial.study, trial.number] = trial
                    case SaveStudy(study):
                        studies[study.id] = study
                    case SaveRung(study, name):
                        rungs[study.id, name] = study
                    case DropRungs(id):
                        db.execute("DELETE FROM rungs WHERE study = ?", (id,))
                    case NewStudy(id, spec, submitter, runtime):
                        row = (
                            id,
                            spec.name,
                            msgpack.encode(spec),
                            runtime,
                            msgpack.encode(submitter),
                        )
                        db.execute("INSERT INTO studies VALUES (?, ?, ?, ?, ?)", row)
                    case NewCode(id, archive):
                        db.execute("REPLACE INTO code VALUES (?, ?)", (id, archive))
                    case Receipt():
                        self._keep(write)
                    case OweNotice(id, True):
                        db.execute("REPLACE INTO notices VALUES (?)", (id,))
                    case OweNotice(id, False):
                        db.execute("DELETE FROM notices WHERE study = ?", (id,))
                    case SaveSpec(study):
                        changed = msgpack.encode(study.spec), study.id
                        db.execute("UPDATE studies SET spec = ? WHERE id = ?", changed)
                    case SaveReport(at, number, report):
                        db.executemany(
                            "INSERT INTO reports VALUES (?, ?, ?, ?, ?, ?, ?)",
                            [
                                (at.study, at.trial, at.number, name, number, report.step, value)
                                for name, value in report.values.items()
                            ],
                        )
                    case ReplaceReports(at, step):
                        db.execute(
                            "DELETE FROM reports WHERE (study, trial) = (?1, ?2) AND attempt < ?3 "
                            "AND (?4 IS NULL OR step > ?4)",
                            (at.study, at.trial, at.number, step),
                        )
                    case RenameReports(at, old, new, is_resumed):
                        attempts = range(0 if is_resumed else at.number, at.number + 1)
                        db.executemany(
                            "UPDATE OR REPLACE reports SET name = ? "
                            "WHERE (study, trial, attempt, name) = (?, ?, ?, ?)",
                            [(new, at.study, at.trial, attempt, old) for attempt in attempts],
                        )
                    case DropReports(at, name):
                        db.execute(
                            "DELETE FROM reports WHERE (study, trial, attempt, name) = (?,?,?,?)",
                            (at.study, at.trial, at.number, name),
                        )
            for study in studies.values():
                record = msgpack.encode(study.progress)
                db.execute(_SAVE_STUDY, (study.id, not study.progress.end, record))
            for trial in trials.values():
                self._save(trial)
            for (id, name), study in rungs.items():
                if name in study.rungs:
                    db.execute(_SAVE_RUNG, (id, name, msgpack.encode(study.rungs[name])))

    def _save(self, trial: Trial) -> None:
        """Most changes leave its state as it is, and so needn't write the index's page too."""
        row = trial.study, trial.number, trial.state, msgpack.encode(trial)
        update = "UPDATE trials SET record = ?4 WHERE study = ?1 AND number = ?2 AND state = ?3"
        if not self._db.execute(update, row).rowcount:
            self._db.execute(_SAVE_TRIAL, row)

    def _writing(self) -> sqlite3.Connection:
        if self._damage:
            raise schema.damaged(self._path, self._damage)
        return self._db

    def remove_study(self, receipt: Receipt) -> None:
        """Hides the study, and leaves the bulk of its rows to `purge`."""
        self._writing().execute("PRAGMA foreign_keys = OFF")
        try:
            with self._db as db:
                db.execute("DELETE FROM studies WHERE id = ?", (receipt.study,))
                db.execute("DELETE FROM notices WHERE study = ?", (receipt.study,))
                self._keep(receipt)
        finally:
            self._db.execute("PRAGMA foreign_keys = ON")

    def removed_studies(self) -> list[int]:
        """The ids of the studies that are hidden, and not yet purged."""
        query = "SELECT study FROM progress WHERE study NOT IN (SELECT id FROM studies)"
        return [study for (study,) in self._db.execute(query)]

    def purge(self, study: int) -> Generator[None, None, None]:
        """Deletes a removed study's rows, and yields after each batch. Deleted rows are overwritten
        by way of the write-ahead log, so on a full disk a batch must fit in the log's room."""
        try:
            for statement in _PURGES:
                while self._delete_batch(statement, study):
                    yield
            with contextlib.suppress(sqlite3.OperationalError):  # the log has copies of the rows
                self._db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.reserve_room()

    def _delete_batch(self, statement: str, study: int) -> bool:
        self._writing().executescript("PRAGMA wal_checkpoint(PASSIVE)")
        try:
            with self._db as db:
                return db.execute(statement, (study,)).rowcount > 0
        except sqlite3.OperationalError:
            # One row, such as the code's, may be too large for that. Its pages are then just freed.
            self._db.execute("PRAGMA secure_delete = FAST")
            with self._db as db:
                return db.execute(statement, (study,)).rowcount > 0
        finally:
            self._db.execute("PRAGMA secure_delete = ON")

    def reserve_room(self) -> None:
        """Preallocates the write-ahead log, so that trials can be cancelled once they have filled
        the disk. This is safe, as SQLite reuses the log from its start and stops at zeros."""
        for size in (schema.LOG_SIZE, schema.LOG_SIZE // 2, schema.LOG_SIZE // 8):
            with contextlib.suppress(OSError), open(f"{self._path}-wal", "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                return

    def takes_writes(self) -> bool:
        try:
            with self._db as db:
                db.execute("INSERT OR REPLACE INTO receipts VALUES (0, 'probe', zeroblob(262144))")
            with self._db as db:
                db.execute("DELETE FROM receipts WHERE number = 0")
        except sqlite3.OperationalError:
            return False
        return True

    def _keep(self, receipt: Receipt) -> None:
        if receipt.key:
            row = receipt.key, msgpack.encode(receipt)
            number = self._db.execute("REPLACE INTO receipts VALUES (NULL, ?, ?)", row).lastrowid
            self._db.execute(f"DELETE FROM receipts WHERE number < ? - {_MOST_RECEIPTS}", (number,))

    def study(self, id: int) -> Study | None:
        return next(map(self._with_rungs, self._studies("WHERE id = ?", id)), None)

    def named(self, name: str) -> Iterator[tuple[int, str]]:
        """The ids of those with that name, newest first, and where each was submitted from."""
        query = "SELECT id, submitter FROM studies WHERE name = ? ORDER BY id DESC"
        with contextlib.closing(self._db.execute(query, (name,))) as rows:
            for id, submitter in rows:
                yield id, msgpack.decode(submitter, type=_Directory).cwd

    def studies_after(self, id: int) -> list[Study]:
        """One page of them, to be shown: without their rungs."""
        return list(self._studies("WHERE id > ? ORDER BY id LIMIT ?", id, _PAGE))

    def _with_rungs(self, study: Study) -> Study:
        if study.spec.early_terminate:
            rows = self._db.execute("SELECT name, costs FROM rungs WHERE study = ?", (study.id,))
            study.rungs = {name: _costs(costs) for name, costs in rows}
        return study

    def live_studies(self) -> list[Study]:
        studies = list(map(self._with_rungs, self._studies("WHERE live ORDER BY study")))
        for study in studies:
            for trial in self.trials_in(study.id, ("waiting", "running", "paused")):
                study.admit(trial)
        return studies

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT name FROM studies")]

    def submitter(self, study: int) -> tuple[Submitter, str]:
        """Also returns the name of the study's runtime."""
        query = "SELECT submitter, runtime FROM studies WHERE id = ?"
        blob, runtime = self._db.execute(query, (study,)).fetchone()
        return msgpack.decode(blob, type=Submitter), runtime

    def code(self, study: int) -> bytes:
        (archive,) = self._db.execute(
            "SELECT archive FROM code WHERE study = ?", (study,)
        ).fetchone()
        return bytes(archive)

    def trial(self, study: int, number: int) -> Trial | None:
        return next(iter(self._trials("number = ?", study, number)), None)

    def trials_from(self, study: int, number: int) -> list[Trial]:
        """One page of them."""
        return self._trials("number >= ? ORDER BY number LIMIT ?", study, number, _PAGE)

    def latest_trials(self, study: int, state: str) -> list[Trial]:
        """One page of them, newest first."""
        return self._trials("state = ? ORDER BY number DESC LIMIT ?", study, state, _PAGE)

    def trials_in(self, study: int, states: Sequence[str]) -> list[Trial]:
        found = [trial for state in states for trial in self._trials("state = ?", study, state)]
        return sorted(found, key=lambda trial: trial.number)

    def reports(
        self, study: int, trial: int, name: str, last: int = -1
    ) -> list[tuple[int | None, float]]:
        """Steps and values, oldest first: all, or only the last so many."""
        attempts = "SELECT max(attempt) FROM reports WHERE study = ? AND trial = ?"
        (newest,) = self._db.execute(attempts, (study, trial)).fetchone()
        query = (
            "SELECT step, value FROM reports WHERE (study, trial, attempt, name) = (?, ?, ?, ?) "
            "ORDER BY number DESC LIMIT ?"
        )
        rows: list[tuple[int | None, float | None]] = []
        for attempt in range(-1 if newest is None else newest, -1, -1):
            most = last - len(rows) if last >= 0 else -1
            rows += self._db.execute(query, (study, trial, attempt, name, most))
        return [(step, math.nan if value is None else value) for step, value in reversed(rows)]

    def owed_notices(self) -> list[int]:
        return [study for (study,) in self._db.execute("SELECT study FROM notices")]

    def _trials(self, condition: str, *arguments: object) -> list[Trial]:
        query = f"SELECT record FROM trials WHERE study = ? AND {condition}"
        rows = self._db.execute(query, arguments)
        return [self.relocation.trial(_trial(record)) for (record,) in rows]

    def _studies(self, clause: str, *arguments: object) -> Iterator[Study]:
        rows = self._db.execute(f"{_STUDIES} {clause}", arguments).fetchall()
        for id, spec, record in rows:
            progress = self.relocation.progress(id, msgpack.decode(record, type=Progress))
            yield Study(id, msgpack.decode(spec, type=StudySpec), progress)
