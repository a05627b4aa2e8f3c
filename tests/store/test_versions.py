"""What each version has stored opens whole, and what cannot be trusted is left alone."""

import contextlib
import json
import os
import shutil
import sqlite3

import pytest
from msgspec import msgpack

from hpd.core.actions import SaveStudy
from hpd.protocol.home import Home
from hpd.store.database import Database
from hpd.store.schema import VERSION
from tests.store.make_fixture import HOMES, SCRIPT, shown
from tests.support.bench import is_alive, until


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


def test_damage_in_a_large_database_is_found_after_the_start_and_then_refused(hpd):
    hpd.study("")
    hpd.run("hpd", "stop")
    database = hpd.home / "hpd.db"
    run(database, "REPLACE INTO code VALUES (1, zeroblob(9000000))")
    sound = database.read_bytes()
    with open(database, "r+b") as file:
        file.seek(-20 * 4096, os.SEEK_END)
        file.write(bytes(4096))
    before = database.read_bytes()
    hpd.start()
    until(lambda: "is damaged" in (hpd.home / "hpd.log").read_text())
    assert "damaged" in hpd.run("hpd", "doctor", status=1).stdout
    daemon, client = hpd.daemon(), hpd.spawn("hpctl", "extend", "1", "--trials=1")
    until(lambda: not is_alive(daemon.pid))
    client.kill()
    client.communicate()
    assert "damaged" in hpd.run("hpd", "start", status=2).stderr
    assert database.read_bytes() == before

    for suffix in ("-wal", "-shm"):
        (hpd.home / f"hpd.db{suffix}").unlink(missing_ok=True)
    database.write_bytes(sound)
    (hpd.home / "hpd.log").unlink()  # with the traceback of the refused write
    hpd.start()
    assert not (hpd.home / "hpd.db-suspect").exists()


def test_rungs_are_carried_over_from_an_older_version(bench):
    restore(bench, 2)
    path, rungs = bench.home / "hpd.db", {"0 1": {7: 0.5, 2: 0.25}}
    [(spec, progress)] = bench.query(
        "SELECT spec, record FROM studies JOIN progress ON id = study WHERE id = 1"
    )
    rule = {"early_terminate": {"type": "asha", "min_iter": 1, "rungs": [1]}}
    run(
        path,
        "UPDATE studies SET spec = ? WHERE id = 1",
        (msgpack.encode(msgpack.decode(spec) | rule),),
    )
    progress = msgpack.encode(msgpack.decode(progress) | {"rungs": rungs})
    run(path, "UPDATE progress SET record = ? WHERE study = 1", (progress,))
    for _ in range(2):
        with contextlib.closing(Database(Home(str(bench.home)))) as db:
            study = db.study(1)
            assert repr(study.rungs) == repr(rungs)  # in order, since the oldest is dropped first
            db.commit([SaveStudy(study)])
