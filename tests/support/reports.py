"""Reads a trial's recorded reports and outcomes."""

import sqlite3


def stored(bench, name, trial=0):
    """The steps and values of one metric, in the database."""
    db = sqlite3.connect(bench.home / "hpd.db")
    query = "SELECT step, value FROM reports WHERE name = ? AND trial = ? ORDER BY number"
    rows = db.execute(query, (name, trial)).fetchall()
    db.close()
    return [list(row) for row in rows]


def outcomes(trial):
    return [attempt["outcome"] for attempt in trial["attempts"]]
