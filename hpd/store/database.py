"""Reads and writes studies, trials and reports. Nothing counts until `commit` returns."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Struct, msgpack

from hpd.core.actions import (
    DropReports,
    OweNotice,
    ReplaceReports,
    SaveReport,
    SaveSpec,
    SaveStudy,
    SaveTrial,
    Write,
)
from hpd.core.records import Progress, Trial
from hpd.core.state import Study
from hpd.protocol.home import Home
from hpd.protocol.spec import StudySpec, Submitter
from hpd.store import schema
from hpd.store.folders import Folders

_PAGE = 200
_MOST_RECEIPTS = 10_000
_STUDIES = "SELECT id, spec, record FROM studies JOIN progress ON id = study"
_trial = msgpack.Decoder(Trial).decode


class NewStudy(Struct, frozen=True):
    id: int
    spec: StudySpec
    submitter: Submitter
    runtime: str


class NewCode(Struct, frozen=True):
    study: int
    archive: bytes


class Receipt(Struct, frozen=True):
    """Committed with what a request changed, so that it is known if it comes again."""

    key: bytes
    study: int
    answer: bytes = b""  # where the study can no longer give one


Record = Write | NewStudy | NewCode | Receipt


class Database:
    def __init__(self, home: Home) -> None:
        """Raises Refusal, having written nothing, unless it can be trusted."""
        self._db = schema.open_database(home.database, self.inspect(home))
        self._log = f"{home.database}-wal"
        self.reserve_room()

    @classmethod
    def inspect(cls, home: Home) -> int:
        """Its version, or 0 if there is none yet. Raises Refusal."""
        path, reader = home.database, cls.__new__(cls)
        version = schema.inspect(path, Folders(home).has_studies())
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

    def next_id(self) -> int:
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'studies'").fetchone()
        return int(row[0]) + 1 if row else 1

    def receipt(self, key: bytes) -> Receipt | None:
        row = self._db.execute("SELECT record FROM receipts WHERE key = ?", (key,)).fetchone()
        return msgpack.decode(row[0], type=Receipt) if row else None

    def commit(self, writes: Iterable[Record]) -> None:
        """All of them or none, synced to disk."""
        studies, trials = {}, {}  # each is written once, as it is now
        with self._db as db:
            for write in writes:
                match write:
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
                    case SaveStudy(study):
                        studies[study.id] = study
                    case SaveTrial(trial):
                        trials[trial.study, trial.number] = trial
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
                    case DropReports(at, name):
                        db.execute(
                            "DELETE FROM reports WHERE (study, trial, attempt, name) = (?,?,?,?)",
                            (at.study, at.trial, at.number, name),
                        )
            db.executemany(
                "INSERT OR REPLACE INTO progress VALUES (?, ?, ?)",
                [(x.id, not x.progress.end, msgpack.encode(x.progress)) for x in studies.values()],
            )
            db.executemany(
                "INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)",
                [(x.study, x.number, x.state, msgpack.encode(x)) for x in trials.values()],
            )

    def remove_study(self, receipt: Receipt) -> None:
        with self._db as db:
            db.execute("DELETE FROM studies WHERE id = ?", (receipt.study,))
            self._keep(receipt)
        with contextlib.suppress(sqlite3.OperationalError):  # the log has copies of its pages
            self._db.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
        self.reserve_room()

    def reserve_room(self) -> None:
        """SQLite writes its log over and over from the start, and stops reading it at zeros. With
        this, commits go on after trials have filled the disk, so that they can be cancelled."""
        for size in (schema.LOG_SIZE, schema.LOG_SIZE // 2, schema.LOG_SIZE // 8):
            with contextlib.suppress(OSError), open(self._log, "r+b") as file:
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
        return next(self._studies("WHERE id = ?", id), None)

    def study_named(self, name: str) -> Study | None:
        return next(self._studies("WHERE name = ? ORDER BY id DESC LIMIT 1", name), None)

    def studies_after(self, id: int) -> list[Study]:
        """One page of them."""
        return list(self._studies("WHERE id > ? ORDER BY id LIMIT ?", id, _PAGE))

    def live_studies(self) -> list[Study]:
        studies = list(self._studies("WHERE live"))
        for study in studies:
            for trial in self.trials_in(study.id, ("waiting", "running", "paused")):
                study.admit(trial)
        return studies

    def names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT name FROM studies")]

    def submitter(self, study: int) -> tuple[Submitter, str]:
        """With the name of the study's runtime."""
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
        return [_trial(record) for (record,) in self._db.execute(query, arguments)]

    def _studies(self, clause: str, *arguments: object) -> Iterator[Study]:
        rows = self._db.execute(f"{_STUDIES} {clause}", arguments).fetchall()
        for id, spec, progress in rows:
            yield Study(
                id, msgpack.decode(spec, type=StudySpec), msgpack.decode(progress, type=Progress)
            )
