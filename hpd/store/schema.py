"""Defines the database's tables, and checks a database without writing before it is opened."""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from urllib.parse import quote

import msgspec

from hpd.protocol.errors import Refusal, TemporaryRefusal
from hpd.store import migration

_APPLICATION_ID = 0x68706400  # "hpd"

VERSION = 4
_FIRST_RELEASED = 3
# Blobs are MessagePack, of the Structs named beside them.
_TABLES_SINCE_4 = """
    CREATE TABLE attempts (  -- all but the latest of each trial, which is in its record
        study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
        trial INTEGER NOT NULL,
        number INTEGER NOT NULL,
        record BLOB NOT NULL,  -- Attempt
        PRIMARY KEY (study, trial, number)
    );
    CREATE TABLE outputs (
        study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
        trial INTEGER NOT NULL,
        record BLOB NOT NULL,  -- Outputs
        PRIMARY KEY (study, trial)
    );
"""
_TABLES = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    CREATE TABLE studies (
        id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused
        name TEXT NOT NULL,
        spec BLOB NOT NULL,  -- StudySpec
        runtime TEXT NOT NULL,  -- unused. Dropping a column takes SQLite 3.35
        submitter BLOB NOT NULL  -- Submitter
    );
    CREATE INDEX studies_by_name ON studies (name);
    CREATE TABLE progress (  -- one without a study marks a removal that is under way
        study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
        live INTEGER NOT NULL,
        record BLOB NOT NULL,  -- StudyRecord
        source BLOB NOT NULL,  -- AnySource
        policy BLOB NOT NULL  -- AnyPolicy
    );
    CREATE TABLE trials (
        study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
        number INTEGER NOT NULL,
        state TEXT NOT NULL,
        record BLOB NOT NULL,  -- Trial
        PRIMARY KEY (study, number)
    );
    CREATE INDEX trials_by_state ON trials (study, state, number);
    CREATE TABLE reports (
        study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
        trial INTEGER NOT NULL,
        attempt INTEGER NOT NULL,
        name TEXT NOT NULL,
        number INTEGER NOT NULL,  -- its place in the attempt's journal
        step INTEGER,
        value REAL,  -- NULL is NaN
        PRIMARY KEY (study, trial, attempt, name, number)
    ) WITHOUT ROWID;
    CREATE TABLE receipts (  -- of the latest requests that changed something
        number INTEGER PRIMARY KEY,
        key BLOB NOT NULL UNIQUE,
        record BLOB NOT NULL  -- Receipt
    );
    CREATE TABLE code (
        study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
        archive BLOB NOT NULL
    );
    CREATE TABLE notices (  -- studies that have ended, and whose on_end has yet to be started
        study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE
    );
    CREATE TABLE policy_tables (
        study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
        name TEXT NOT NULL,
        costs BLOB NOT NULL,  -- by trial
        PRIMARY KEY (study, name)
    );
    CREATE INDEX live_studies ON progress (study) WHERE live;
"""
LOG_SIZE = 8 * 2**20
#: A larger database would delay the start if it were read in full first.
_LARGEST_FULLY_CHECKED = 8 * 2**20
_SUSPECT = "-suspect"

_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE


def damaged(path: str, cause: object) -> Refusal:
    return Refusal(
        f"{path} is damaged ({cause}), and has been left as it is. Restore it from a backup, "
        "move it aside with any hpd.db-wal to start afresh, or set another HPD_HOME. "
        "Running trials that the database then doesn't know are ended."
    )


@contextlib.contextmanager
def reading(path: str) -> Iterator[sqlite3.Connection]:
    """A read-only connection, which leaves the file as it is even when it closes."""
    uri = f"file:{quote(os.fsencode(path))}?mode=ro"
    with _explaining(path), contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
        yield db


def mark_suspect(path: str) -> None:
    """Makes each start read the whole database, until one finds it sound."""
    with contextlib.suppress(OSError):
        open(path + _SUSPECT, "wb").close()


def needs_full_check(path: str) -> bool:
    is_large = os.path.exists(path) and os.path.getsize(path) > _LARGEST_FULLY_CHECKED
    return not is_large or os.path.exists(path + _SUSPECT)


def inspect(path: str, has_studies: bool, in_full: bool) -> int:
    """Its version, which is 0 for a new one. Raises Refusal."""
    if not os.path.exists(path) or not os.path.getsize(path):
        # SQLite would take it for new, and delete the log that may hold all that is left.
        has_log = os.path.exists(f"{path}-wal") and os.path.getsize(f"{path}-wal")
        if has_log or (has_studies and os.path.exists(path)):
            raise damaged(path, "it is empty")
        return 0
    with reading(path) as db:
        if db.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            return 0
        if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
            raise Refusal(f"{path} belongs to another program. Set another HPD_HOME.")
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise newer(path)
        if version < _FIRST_RELEASED:
            raise Refusal(
                f"{path} is in format {version}, which this hpd cannot read, and has been left as "
                "it is. Set another HPD_HOME."
            )
        if in_full and (finding := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise damaged(path, finding.splitlines()[-1])
    return version


def newer(path: str) -> Refusal:
    return Refusal(
        f"{path} was written by a newer hpd, and has been left as it is. "
        "Upgrade hpd, or set another HPD_HOME."
    )


def open_database(
    path: str, version: int, verify: Callable[[sqlite3.Connection], None]
) -> sqlite3.Connection:
    """One of an earlier format is migrated, unless `verify` then raises."""
    with _explaining(path):
        db = sqlite3.connect(path, timeout=1)  # whoever else has it open must not stop the loop
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")  # in WAL mode, NORMAL doesn't sync each commit
        db.execute("PRAGMA foreign_keys = ON")
        db.execute("PRAGMA secure_delete = ON")  # a removed study's environment may hold tokens
        db.execute(f"PRAGMA journal_size_limit = {LOG_SIZE}")
        if version < VERSION:
            with db:  # a failure or a crash leaves it in the format that it had
                db.executescript(f"BEGIN; {'' if version else _TABLES} {_TABLES_SINCE_4}")
                if version:
                    with decoding(path):
                        migration.from_format_3(db)
                    verify(db)
                db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("SELECT 1 FROM studies").fetchone()  # which opens the log
    with contextlib.suppress(OSError):
        os.unlink(path + _SUSPECT)
    return db


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Raises Refusal for a record that cannot be read."""
    try:
        yield
    except (msgspec.DecodeError, ValueError, TypeError, LookupError) as error:
        raise newer(path) if "unknown field" in str(error) else damaged(path, error) from None


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            raise damaged(path, error) from error
        raise TemporaryRefusal(
            f"Cannot open {path}: {error}. See that its disk has room, and that it is yours."
        ) from error
