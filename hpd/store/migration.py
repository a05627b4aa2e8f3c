"""Brings a database of an earlier release to the present format.

Each step works on plain dicts, so that it holds whatever becomes of the model's Structs.
"""

import sqlite3
from collections import defaultdict
from typing import Any

from msgspec.msgpack import decode, encode

Row = dict[str, Any]

_TRIAL_NAMES = {"setbacks": "retries", "needed": "needed_checkpoint", "saved": "latest"}
_ATTEMPT_NAMES = {
    "entries": "entries_applied",
    "cold": "cold_reason",
    "use": "usage",
    "strayed": "strayed_to",
    "inputs": "inputs_version",
    "changed": "changed_inputs",
    "pausing": "pause_reason",
}
_USAGE_NAMES = {
    "busy": "load",
    "samples": "load_samples",
    "trainer": "has_trainer",
    "exercised_at": "evaluated_at",
    "by_torch": "is_from_torch",
    "alone": "is_alone",
    "vouched_at": "seen_busy_at",
    "beside": "foreign_peak",
}


def from_format_3(db: sqlite3.Connection) -> None:
    """Moves earlier attempts, checkpoints, sources and policies out of the records."""
    db.execute("ALTER TABLE rungs RENAME TO policy_tables")
    for column in ("source", "policy"):
        db.execute(f"ALTER TABLE progress ADD COLUMN {column} BLOB NOT NULL DEFAULT x''")
    studies = "SELECT id, spec, record FROM studies JOIN progress ON id = study"
    for id, spec, blob in db.execute(studies).fetchall():
        old = decode(blob)
        slots = _convert_trials(db, id, first=(old["driver"] or {}).get("first", 0))
        live = "SELECT number FROM trials WHERE study = ? AND state IN (?, ?, ?)"
        numbers = {x for (x,) in db.execute(live, (id, "waiting", "running", "paused"))}
        for trial, outputs in _outputs(old).items():
            if trial in numbers:  # a retried trial's checkpoints still told of its earlier end
                outputs["ending"] = None
            db.execute("INSERT INTO outputs VALUES (?, ?, ?)", (id, trial, encode(outputs)))
        parts = _record(old), _source(old), _policy(decode(spec), old, slots)
        update = "UPDATE progress SET record = ?, source = ?, policy = ? WHERE study = ?"
        db.execute(update, (*map(encode, parts), id))


def _renamed(row: Row, names: dict[str, str]) -> Row:
    return {names.get(name, name): value for name, value in row.items()}


def _convert_trials(db: sqlite3.Connection, study: int, first: int) -> int:
    """Returns how many slots of a population the trials from `first` on have filled."""
    slots = 0
    numbers = db.execute("SELECT rowid, number FROM trials WHERE study = ?", (study,)).fetchall()
    for rowid, number in numbers:
        (blob,) = db.execute("SELECT record FROM trials WHERE rowid = ?", (rowid,)).fetchone()
        trial = _renamed(decode(blob), _TRIAL_NAMES)
        if (slot := trial["member"]) is not None:
            slots = max(slots, slot + 1) if number >= first else slots
            rounds = {"round_step": trial["judged_at"], "round_reports": trial["judged_reports"]}
            trial["member"] = {"slot": slot, "parent": trial["parent"], **rounds}
        attempts = [_renamed(attempt, _ATTEMPT_NAMES) for attempt in trial["attempts"]]
        for attempt in attempts:
            attempt["usage"] = _renamed(attempt["usage"], _USAGE_NAMES)
            if reason := attempt.pop("pruned_for"):
                attempt["pruned"] = {"type": "pruned", "reason": reason}
        earlier = [(study, number, x["number"], encode(x)) for x in attempts[:-1]]
        db.executemany("INSERT INTO attempts VALUES (?, ?, ?, ?)", earlier)
        trial["attempts"] = attempts[-1:]
        db.execute("UPDATE trials SET record = ? WHERE rowid = ?", (encode(trial), rowid))
    return slots


def _outputs(old: Row) -> dict[int, Row]:
    found = defaultdict[int, Row](lambda: {"checkpoints": {}})
    for path, kept in old["kept"].items():
        found[kept["trial"]]["checkpoints"][path] = kept
        found[kept["trial"]] |= {"ending": kept["ending"], "cost": kept["cost"]}
    for trial, (size, cost) in old.get("files", {}).items():
        found[trial] |= {"files_size": size, "cost": cost}
    return found


def _record(old: Row) -> Row:
    sizes = [kept["size"] for kept in old["kept"].values()]
    files = sum(size for size, _ in old.get("files", {}).values())
    has_worked = any(map(old["counts"].get, ("completed", "pruned", "paused")))
    return _renamed(old, {"budget": "planned", "made": "created", "turns": "contested_paths"}) | {
        "has_worked": has_worked or old["round"] > 0,
        "paused": {"reason": old["paused"]} if old["paused"] else None,
        "footprint": _renamed(old["footprint"], {"busy": "load"}),
        "inputs": {"version": old.get("inputs", 0), "changes": old.get("changed", {})},
        "disk": {
            "budget": old["max_size"],
            "is_shared": old.get("shares_disk", False),
            "used": old["for_good"] + sum(sizes) + files,
            "largest_checkpoint": max([old["largest_for_good"], *sizes]),
            "to_delete": old["doomed"],
        },
        **dict.fromkeys(("kept", "files", "driver", "memo")),  # which are stored elsewhere
    }


def _source(old: Row) -> Row:
    if driver := old["driver"]:
        return {"type": "script", "process": driver, **_renamed(driver, {"method": "method_name"})}
    return {"type": "job" if old["intercepts"] else "sampler", "memo": old["memo"]}


def _policy(spec: Row, old: Row, slots: int) -> Row:
    if spec.get("pbt"):
        return {"type": "pbt", "round": old["round"], "slots": slots, "vacant": old["vacant"]}
    return {"type": "pruning" if spec.get("early_terminate") else "run to end"}
