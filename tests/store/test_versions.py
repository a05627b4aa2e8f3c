"""What each version has stored opens whole, and what cannot be trusted is left alone."""

import json
import os
import shutil
import sqlite3

import pytest
from msgspec import msgpack

from hpd.store.schema import VERSION
from tests.store.make_fixture import HOMES, SCRIPT, shown


def restore(bench, version):
    """The study's directory was a scratch folder, for which the bench's stands in."""
    bench.home.mkdir(mode=0o700)
    shutil.copy(HOMES / f"v{version}.db", bench.home / "hpd.db")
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


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_stored_home_opens_whole_and_its_search_goes_on(bench, version):
    then = json.loads((HOMES / f"v{version}.json").read_text())
    restore(bench, version)
    reports = bench.query(
        "SELECT * FROM reports WHERE (study, trial) != (3, 2)"
    )  # that one runs again
    bench.write("train.py", SCRIPT)
    bench.touch("never")
    bench.start("--simulate-gpus=2x8GiB")
    assert bench.json("wait", "unfinished")["counts"] == {"completed": 5}
    now = shown(bench)
    assert holds(now[:2], then[:2])
    assert holds(now[2]["trials"][:2], then[2]["trials"][:2])
    assert now[2]["trials"][2]["params"] == then[2]["trials"][2]["params"]
    assert len({trial["params"]["x"] for trial in now[2]["trials"]}) == 5
    assert set(reports) < set(bench.query("SELECT * FROM reports"))
    assert bench.query("PRAGMA user_version") == [(VERSION,)]


def test_a_migration_that_is_cut_short_leaves_the_old_version(bench):
    restore(bench, 1)
    bench.run("hpd", "start", status=2, env={"HPD_FAIL_AT": "migrating Connection"})
    assert bench.query("PRAGMA user_version") == [(1,)]
    bench.start()
    assert len(bench.json("ls")) == 3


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
def test_a_database_that_cannot_be_trusted_is_refused_untouched(bench, harm, complaint):
    restore(bench, 1)
    (bench.home / "studies/1").mkdir(parents=True)
    database = bench.home / "hpd.db"
    harm(database)
    before = database.read_bytes()
    said = bench.run("hpd", "start", status=2).stderr
    assert complaint in said
    assert "HPD_HOME" in said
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
