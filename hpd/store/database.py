"""Reads and writes studies, trials and reports. Nothing counts until `commit` returns."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence

from msgspec import Struct, msgpack

from hpd.model.attempt import Attempt
from hpd.model.checkpoint import OutputIndex, Outputs
from hpd.model.study import Study
from hpd.model.study_record import StudyRecord
from hpd.model.trial import Trial
from hpd.policies.registry import AnyPolicy
from hpd.protocol.home import Home
from hpd.protocol.spec import StudySpec, Submitter
from hpd.sources.registry import AnySource
from hpd.store import schema
from hpd.store.folders import Folders
from hpd.store.relocation import Relocation
from hpd.store.writes import Receipt, Record, write_all

_PAGE = 200
_STUDIES = "SELECT id, spec, record, source, policy FROM studies JOIN progress ON id = study"
_PURGES = (
    "DELETE FROM reports WHERE (study, trial, attempt, name, number) IN "
    "(SELECT study, trial, attempt, name, number FROM reports WHERE study = ? LIMIT 5000)",
    *(
        f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE study = ? LIMIT 200)"
        for table in ("trials", "attempts", "outputs", "policy_tables", "code", "progress")
    ),
)
_trial = msgpack.Decoder(Trial).decode
_attempt = msgpack.Decoder(Attempt).decode
_outputs = msgpack.Decoder(Outputs).decode
_table = msgpack.Decoder(dict[int, float]).decode
_STUDY_PARTS = [msgpack.Decoder(x).decode for x in (StudySpec, StudyRecord, AnySource, AnyPolicy)]


class _Directory(Struct):
    """Decodes a Submitter's directory without its large environment."""

    cwd: str


class Database:
    def __init__(self, home: Home) -> None:
        """Raises Refusal, having written nothing, if the file is damaged or not this hpd's."""
        version = self.inspect(home, in_full=schema.needs_full_check(home.database))
        self._db = schema.open_database(home.database, version, lambda db: self._verify(home, db))
        self.relocation = Relocation(home)
        self._path = home.database
        self._damage: str | None = None
        self.reserve_room()

    @classmethod
    def inspect(cls, home: Home, in_full: bool = True) -> int:
        """Its version, or 0 if there is none yet. Raises Refusal."""
        version = schema.inspect(home.database, Folders(home).has_studies(), in_full)
        if version == schema.VERSION:
            with schema.reading(home.database) as db:
                cls._verify(home, db)
        return version

    @classmethod
    def _verify(cls, home: Home, db: sqlite3.Connection) -> None:
        """Raises Refusal unless all that a start needs can be read."""
        reader = cls.__new__(cls)
        reader._db, reader.relocation = db, Relocation(home)
        with schema.decoding(home.database):
            for study in reader.live_studies():
                reader.submitter(study.id)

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
        with self.stopping_on_damage(), self._writing() as db:
            write_all(db, writes)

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
                write_all(db, [receipt])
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

    def study(self, id: int) -> Study | None:
        """To be shown. The scheduler also needs what `load_details` adds."""
        return next(self._studies("WHERE id = ?", id), None)

    def named(self, name: str) -> Iterator[tuple[int, str]]:
        """The ids of those with that name, newest first, and where each was submitted from."""
        query = "SELECT id, submitter FROM studies WHERE name = ? ORDER BY id DESC"
        with contextlib.closing(self._db.execute(query, (name,))) as rows:
            for id, submitter in rows:
                yield id, msgpack.decode(submitter, type=_Directory).cwd

    def studies_after(self, id: int) -> list[Study]:
        """One page of them, to be shown."""
        return list(self._studies("WHERE id > ? ORDER BY id LIMIT ?", id, _PAGE))

    def load_details(self, study: Study) -> None:
        query = "SELECT name, costs FROM policy_tables WHERE study = ?"
        rows = self._db.execute(query, (study.id,))
        study.policy.tables.update({name: _table(blob) for name, blob in rows})
        study.outputs = OutputIndex(self.outputs(study.id))
        for trial in self.trials_in(study.id, ("waiting", "running", "paused")):
            study.admit(trial)

    def live_studies(self) -> list[Study]:
        studies = list(self._studies("WHERE live ORDER BY study"))
        for study in studies:
            self.load_details(study)
        return studies

    def outputs(self, study: int, trial: int | None = None) -> dict[int, Outputs]:
        """Of that trial, or else of all."""
        query = "SELECT trial, record FROM outputs WHERE study = ?1 AND trial = ifnull(?2, trial)"
        rows = self._db.execute(query, (study, trial))
        return {number: self.relocation.outputs(study, _outputs(blob)) for number, blob in rows}

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT name FROM studies")]

    def submitter(self, study: int) -> Submitter:
        query = "SELECT submitter FROM studies WHERE id = ?"
        return msgpack.decode(self._db.execute(query, (study,)).fetchone()[0], type=Submitter)

    def code(self, study: int) -> bytes:
        query = "SELECT archive FROM code WHERE study = ?"
        return bytes(self._db.execute(query, (study,)).fetchone()[0])

    def trial(self, study: int, number: int) -> Trial | None:
        return next(iter(self._trials("number = ?", study, number)), None)

    def trials_from(self, study: int, number: int) -> list[Trial]:
        """One page of them."""
        return self._trials("number >= ? ORDER BY number LIMIT ?", study, number, _PAGE)

    def completed_with(self, study: int, values: list[float], after: int) -> list[Trial]:
        """One page of the later trials that may have these values: all that do, and a few more."""
        # SQLite looks for the encoded values, which spares decoding the rest. Zero has two forms.
        encoded = b"" if 0 in values else msgpack.encode(values)
        clause = "state = 'completed' AND number > ? AND instr(record, ?) ORDER BY number LIMIT ?"
        return self._trials(clause, study, after, encoded, _PAGE)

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
        trials = [self.relocation.trial(_trial(record)) for (record,) in rows]
        earlier = "SELECT record FROM attempts WHERE study = ? AND trial = ? ORDER BY number"
        for trial in trials:
            if trial.attempts and trial.attempt.number:
                rows = self._db.execute(earlier, (trial.study, trial.number))
                trial.attempts[:0] = [_attempt(record) for (record,) in rows]
        return trials

    def _studies(self, clause: str, *arguments: object) -> Iterator[Study]:
        for id, *blobs in self._db.execute(f"{_STUDIES} {clause}", arguments).fetchall():
            study = Study(id, *(decode(x) for decode, x in zip(_STUDY_PARTS, blobs, strict=True)))
            disk = study.record.disk
            disk.to_delete = [self.relocation.path(id, path) for path in disk.to_delete]
            yield study
