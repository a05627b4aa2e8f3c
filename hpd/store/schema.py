"""Opens the database, and creates its tables."""

import sqlite3

from hpd.protocol.errors import Refusal

VERSION = 1
_APPLICATION_ID = 0x68706400  # "hpd"

# Blobs are MessagePack, of the Structs named beside them.
_TABLES = f"""
BEGIN;
CREATE TABLE studies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused
    name TEXT NOT NULL,
    spec BLOB NOT NULL,  -- StudySpec
    runtime TEXT NOT NULL,  -- the copy of hpd.trial that its trials get
    submitter BLOB NOT NULL  -- Submitter
);
CREATE INDEX studies_by_name ON studies (name);
CREATE TABLE progress (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    live INTEGER NOT NULL,
    record BLOB NOT NULL  -- Progress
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
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


def open_database(path: str) -> sqlite3.Connection:
    try:
        db = sqlite3.connect(path)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (application,) = db.execute("PRAGMA application_id").fetchone()
        is_new = db.execute("SELECT 1 FROM sqlite_master").fetchone() is None
        if not is_new and application != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it belongs to another program")
        if version > VERSION:
            raise Refusal(f"{path} was written by a newer hpd. Upgrade, or set another HPD_HOME.")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")  # in WAL mode, NORMAL doesn't sync each commit
        db.execute("PRAGMA foreign_keys = ON")
        if is_new:
            db.executescript(_TABLES)
    except sqlite3.DatabaseError as error:
        raise Refusal(
            f"Cannot use {path}: {error}. Restore it, move it aside, or set another HPD_HOME."
        ) from error
    return db
