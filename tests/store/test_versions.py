"""What each version has stored opens whole, and what cannot be trusted is left alone."""

import json
import os
import sqlite3
from pathlib import Path

import pytest
from msgspec import msgpack

from hpd.protocol.home import Home
from hpd.store.database import Database
from hpd.store.schema import VERSION
from tests.store.make_fixture import GATES, HOMES, SCRIPT, shown
from tests.support.bench import is_alive, until


def restore(bench, archive=HOMES / f"v{VERSION}.tar.xz"):
    """The study's directory was a scratch folder, for which the bench's stands in."""
    bench.run("tar", "-xf", archive, "-C", bench.home.parent)
    db = sqlite3.connect(bench.home / "hpd.db")
    with db:
        for id, blob in db.execute("SELECT id, submitter FROM studies").fetchall():
            env = {b"PATH": bench.env["PATH"].encode(), b"HPD_HOME": b"set"}
            moved = msgpack.decode(blob) | {"cwd": str(bench.work), "env": env}
            db.execute("UPDATE studies SET submitter = ? WHERE id = ?", (msgpack.encode(moved), id))
    db.close()


def holds(now, then):
    """Fields may have been added since."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def accept_this_interpreter(bench, study):
    """It is not the one that the study was submitted with, which pauses it from format 4 on."""
    until(lambda: bench.json("status", study)["state"] in ("paused", "completed"))
    if (shown := bench.json("status", study))["state"] == "paused":
        assert shown["reason"].startswith("the interpreter")
        bench.ctl("resume", study)


@pytest.mark.parametrize("archive", sorted(HOMES.glob("v*.tar.xz")), ids=lambda x: x.name)
def test_a_stored_home_opens_whole_and_its_search_goes_on(bench, archive):
    then = json.loads((HOMES / archive.name.replace("tar.xz", "json")).read_text())
    restore(bench, archive)
    reports = bench.query("SELECT * FROM reports")
    bench.write("train.py", SCRIPT)
    for gate in GATES:
        bench.touch(gate)
    bench.start("--simulate-gpus=2x8GiB")
    accept_this_interpreter(bench, 4)
    assert bench.json("wait", "unfinished")["counts"].keys() <= {"completed", "pruned"}
    now = shown(bench)
    assert holds(now[:3], then[:3])
    assert set(reports) < set(bench.query("SELECT * FROM reports"))
    assert bench.ctl("logs", 3).stdout == "a job\n"
    best = bench.json("best", 1)
    assert Path(best["checkpoint"], "weights").read_text() == f"{best['params']['x']} 2"

    trials = now[3]["trials"]
    assert [x["params"] for x in trials[:4]] == [x["params"] for x in then[3]["trials"]]
    assert [x["value"] for x in trials[:2]] == [x["value"] for x in then[3]["trials"][:2]]
    assert len({trial["params"]["x"] for trial in trials}) == 6
    # One had finished, and one had saved, by their journals alone.
    started = [[x for x in trial["attempts"] if x["started"]] for trial in trials]
    assert list(map(len, started)) == [1, 1, 1, 2, 1, 1]
    assert [x["metrics"]["loss"] for x in trials] == [x["params"]["x"] / 3 for x in trials]
    assert bench.ctl("logs", 4, 3).stdout == f"from {trials[3]['params']['x']} 1\n"
    assert len(list(bench.home.glob("studies/4/**/weights"))) == 3

    bench.ctl("extend", 1, "--trials=2")
    accept_this_interpreter(bench, 1)
    assert sum(bench.json("wait", 1)["counts"].values()) == 14


def test_a_migrated_database_has_the_tables_of_a_new_one(bench, tmp_path):
    def tables(home):
        Database(Home(str(home))).close()
        db = sqlite3.connect(home / "hpd.db")
        query = "SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c ORDER BY 1"
        return db.execute(query).fetchall()

    restore(bench, HOMES / "v3.tar.xz")
    (tmp_path / "new").mkdir()
    assert tables(bench.home) == tables(tmp_path / "new")


def test_a_trial_that_was_retried_before_the_upgrade_is_not_taken_for_ended(bench):
    restore(bench, HOMES / "v3.tar.xz")
    ((blob,),) = bench.query("SELECT record FROM progress WHERE study = 4")
    record = msgpack.decode(blob)
    for kept in record["kept"].values():
        kept["ending"] = "failed" if kept["trial"] == 3 else kept["ending"]
    run(
        bench.home / "hpd.db",
        "UPDATE progress SET record = ? WHERE study = 4",
        (msgpack.encode(record),),
    )
    endings = {n: x.ending for n, x in Database(Home(str(bench.home))).outputs(4).items()}
    assert (endings[0], endings[3]) == ("completed", None)


def run(path, *statement):
    db = sqlite3.connect(path)
    with db:
        db.execute(*statement)
    db.close()


def zero_a_page(path):
    with open(path, "r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


def add_a_field(path):
    spec = msgpack.encode({"name": "s", "command": [], "from_the_future": 1})
    run(path, "UPDATE studies SET spec = ?", (spec,))


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (lambda path: run(path, "PRAGMA user_version = 99"), "newer hpd"),
        (lambda path: run(path, "PRAGMA user_version = 2"), "format 2"),
        (add_a_field, "newer hpd"),
        (lambda path: run(path, "PRAGMA application_id = 7"), "another program"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: os.truncate(path, 20_000), "damaged"),
        (lambda path: os.truncate(path, 0), "damaged"),
        (zero_a_page, "damaged"),
        (lambda path: run(path, "UPDATE trials SET record = x'c1'"), "damaged"),
        (lambda path: run(path, "DROP TABLE trials"), "damaged"),
    ],
)
@pytest.mark.parametrize("version", [3, VERSION])
def test_a_database_that_cannot_be_trusted_is_refused_untouched(bench, version, harm, complaint):
    restore(bench, HOMES / f"v{version}.tar.xz")
    database = bench.home / "hpd.db"
    harm(database)
    before = database.read_bytes()
    said = bench.run("hpd", "start", status=2).stderr
    assert complaint in said
    assert "HPD_HOME" in said
    if version == VERSION:  # the records of an earlier format are read only as they are migrated
        assert complaint in bench.run("hpd", "doctor", status=1).stdout
    assert database.read_bytes() == before


def test_the_log_of_a_refused_database_is_left_too(hpd):
    hpd.study("")
    reader = sqlite3.connect(hpd.home / "hpd.db")
    reader.execute("PRAGMA user_version = 99")
    reader.close()
    hpd.kill_daemon()
    files = [hpd.home / "hpd.db", hpd.home / "hpd.db-wal"]
    before = [file.read_bytes() for file in files]
    assert "newer hpd" in hpd.run("hpd", "start", status=2).stderr
    assert [file.read_bytes() for file in files] == before


def test_damage_in_a_large_database_is_reported_when_met_and_ends_all_writing(hpd):
    hpd.study("print('loss=1')", metric="loss")
    hpd.run("hpd", "stop")
    database = hpd.home / "hpd.db"
    run(database, "REPLACE INTO code VALUES (1, zeroblob(9000000))")
    ((page,),) = hpd.query("SELECT rootpage FROM sqlite_master WHERE name = 'reports'")
    sound = database.read_bytes()
    with open(database, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    before = database.read_bytes()
    assert "damaged" in hpd.run("hpd", "doctor", status=1).stdout
    hpd.start()
    assert "is damaged" in hpd.refusal("report", 1, "-o", "report.html")
    daemon, client = hpd.daemon(), hpd.spawn("hpctl", "extend", "1", "--trials=1")
    until(lambda: not is_alive(daemon.pid))
    client.kill()
    client.communicate()
    assert "is damaged" in (hpd.home / "hpd.log").read_text()
    assert "damaged" in hpd.run("hpd", "start", status=2).stderr
    assert database.read_bytes() == before

    for suffix in ("-wal", "-shm"):
        (hpd.home / f"hpd.db{suffix}").unlink(missing_ok=True)
    database.write_bytes(sound)
    hpd.start()
    assert not (hpd.home / "hpd.db-suspect").exists()
