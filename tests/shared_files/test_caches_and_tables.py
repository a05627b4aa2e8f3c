"""Caches, logs, databases and tables of results stay shared."""

import contextlib
import json
import pickle
import sqlite3
from pathlib import Path

import pytest

from hpd.trial.files import table_merging, unwrapped
from tests.support.bench import until


def copies(trials):
    return [x for trial in trials for x in Path(trial["dir"], "files").rglob("*") if x.is_file()]


def test_a_cache_that_all_find_missing_is_kept_once(hpd, search):
    script = """
        if not os.path.exists("cache/features.npy"):
            with open("builds.txt", "a") as file:
                file.write("x")
            meet("building")
            os.makedirs("cache", exist_ok=True)
            Path("cache/features.npy").write_text("features")
        assert Path("cache/features.npy").read_text() == "features"
        print("loss:", x)
    """
    trials = search(script, values=(3, 1, 2, 4, 5), max_concurrent=3)
    assert (hpd.work / "builds.txt").read_text() == "xxx"
    assert (copies(trials), [len(x["attempts"]) for x in trials]) == ([], [1] * 5)


def test_nobody_reads_half_a_cache(hpd, search):
    script = """
        if x != 3:
            meet("begun")
        if not os.path.exists("shards"):
            os.mkdir("shards")
            for shard in range(4):
                with open(f"shards/{shard}", "w") as file:
                    file.write("half")
                    file.flush()
                    if shard == 0:
                        meet("begun")
                    time.sleep(0.1)
                    file.write(" and half")
        assert [path.read_text() for path in Path("shards").iterdir()] == ["half and half"] * 4
        meet("training")
        print("loss:", x)
    """
    assert copies(search(script)) == []


def test_a_cache_that_differs_between_trials_is_each_ones_own(search):
    script = """
        if not os.path.exists("features.npy"):
            if x < 4:
                meet("building")
            Path("features.npy").write_text(str(x))
        print("loss:", Path("features.npy").read_text())
    """
    trials = search(script, values=(3, 1, 2, 4, 5, 6), max_concurrent=3)
    assert [x["value"] for x in trials] == [3, 1, 2, 4, 5, 6]


def test_a_tie_names_the_cache_that_all_read(hpd, search):
    script = """
        if not os.path.exists("features.npy"):
            Path("features.npy").write_text(str(x))
        print("loss:", Path("features.npy").read_text())
    """
    search(script, max_concurrent=1)
    assert hpd.json("best", search.study["id"])["tie_read"] == {"features.npy": 0}
    assert "features.npy, which trial 0 wrote" in hpd.ctl("best", search.study["id"]).stdout


def test_datasets_own_cache_is_built_once(hpd, search):
    hpd.write("rows.csv", "a\n1\n2\n")
    script = """
        meet("loading")
        rows = datasets.load_dataset("csv", data_files="rows.csv", cache_dir="cache")["train"]
        rows = rows.map(lambda row: {"b": row["a"] * 2})
        rows.map(lambda row: {"c": x}).save_to_disk("prepared")
        meet("training")
        assert list(rows["b"]) == [2, 4]
        print("loss:", datasets.load_from_disk("prepared")[0]["c"])
    """
    trials = search(script, "import datasets", env={"HF_HUB_OFFLINE": "1"})
    assert [x["value"] for x in trials] == [3, 1, 2]
    assert {x.parent.name for x in copies(trials)} == {"prepared"}


@pytest.mark.parametrize("is_there", [False, True])
def test_logs_databases_and_tables_lose_no_row(hpd, search, is_there):
    if is_there:
        hpd.write("results.json", '[{"x": 9}]')
        hpd.write("results.csv", "x,loss\n9,0.1\n")
        hpd.write("appended.csv", "x\n9\n")
        (hpd.work / "results.pkl").write_bytes(pickle.dumps({9: 0.1}))
    script = """
        import json, pickle, sqlite3
        print("loss:", x)
        load = lambda name, read, empty: read(Path(name)) if os.path.exists(name) else empty
        rows = load("results.json", lambda path: json.loads(path.read_text()), [])
        scores = load("results.pkl", lambda path: pickle.loads(path.read_bytes()), {})
        frame = load("results.csv", pandas.read_csv, pandas.DataFrame())
        has_header = os.path.exists("appended.csv")
        if x < 4:
            meet("loaded")
        Path("results.json").write_text(json.dumps([*rows, {"x": x}], indent=2))
        Path("results.pkl").write_bytes(pickle.dumps({**scores, x: x / 7}))
        frame = pandas.concat([frame, pandas.DataFrame([{"x": x, "loss": x / 7}])])
        frame.sort_values("x").to_csv("results.csv", index=False)
        if not has_header:
            Path("appended.csv").write_text("x\\n")
        with open("appended.csv", "a") as file:
            print(x, file=file)
        with sqlite3.connect("runs.db", timeout=60) as db:
            db.execute("create table if not exists runs (x)")
            db.execute("insert into runs values (?)", [x])
    """
    trials = search(script, "import pandas", values=(3, 1, 2, 4, 5, 6), max_concurrent=3)
    assert [len(x["attempts"]) for x in trials] == [1] * 6
    every = [1, 2, 3, 4, 5, 6] + [9] * is_there
    assert sorted(x["x"] for x in json.loads(hpd.read("results.json"))) == every
    assert sorted(pickle.loads((hpd.work / "results.pkl").read_bytes())) == every
    for name in ("results.csv", "appended.csv"):
        assert sorted(int(x.partition(",")[0]) for x in hpd.read(name).split()[1:]) == every
    with contextlib.closing(sqlite3.connect(hpd.work / "runs.db")) as db:
        assert sorted(x for (x,) in db.execute("select x from runs")) == every[:6]


def test_what_is_done_under_a_lock_is_shared(hpd, search):
    script = """
        print("loss:", x)
        with filelock.FileLock("total.lock"):
            total = int(Path("total").read_text()) if os.path.exists("total") else 0
            Path("total").write_text(str(total + x))
            Path("best.pt").write_text(str(x))
        with open("mutex", "w") as file:
            meet("opened")
            fcntl.flock(file, fcntl.LOCK_EX)
            count = int(Path("count").read_text()) if os.path.exists("count") else 0
            time.sleep(0.05)
            Path("count").write_text(str(count + 1))
        meet("added")
        assert Path("best.pt").read_text() == str(x)
    """
    search(script, "import fcntl, filelock")
    assert (hpd.read("total"), hpd.read("count")) == ("6", "3")


@pytest.mark.parametrize(
    ("name", "base", "own"),
    [
        ("config.json", b'{"lr": 1, "depth": 2}', b'{"lr": 3, "depth": 2}'),
        ("config.json", b'{"net": "a"}', b'{"net": "a", "lr": 3}'),
        ("progress.json", b'{"epoch": 1, "seen": [1]}', b'{"epoch": 2, "seen": [1, 2]}'),
        ("metrics.json", b"", b'{"loss": 1, "accuracy": 2}'),
        ("predictions.csv", b"", b"id,y\n1,0\n2,1\n"),
        ("train.csv", b"id,y\n1,0\n", b"id,y\n1,1\n2,1\n"),
        ("score.txt", b"0.5", b"0.7"),
    ],
)
def test_a_file_that_is_rewritten_is_no_table(name, base, own):
    with pytest.raises(table_merging.NotATable):
        table_merging.merged(name, base, own, base or own.replace(b"1", b"5"), is_sure=False)


@pytest.mark.parametrize(
    ("name", "base", "own", "current", "whole"),
    [
        ("a.csv", b"x\n1\n", b"x,f1\n1,\n2,.5\n", b"x\n1\n3\n", b"x,f1\n1,\n3,\n2,.5\n"),
        ("a.csv", b"id\n7\n", b"id,m2\n7,b\n", b"id,m3\n7,c\n", b"id,m3,m2\n7,c,b\n"),
        ("a.yaml", b"", b"b:\n  x: 1\n", b"a:\n  x: 1\n", b"a:\n  x: 1\nb:\n  x: 1\n"),
        (
            "summary.json",
            b'{"runs": [1], "at": 1}',
            b'{"runs": [1, 2], "at": 2}',
            b'{"runs": [1, 3], "at": 3}',
            b'{"runs": [1, 3, 2], "at": 2}',
        ),
    ],
)
def test_rows_and_columns_join_those_added_meanwhile(name, base, own, current, whole):
    assert table_merging.merged(name, base, own, current, is_sure=False) == whole


def test_a_file_that_is_started_afresh_and_appended_to_is_the_trials_own(search):
    script = """
        if os.path.exists("preds.txt"):
            os.remove("preds.txt")
        if not os.path.exists("corpus.txt"):
            if x < 4:
                meet("building")
            for line in range(10):
                with open("corpus.txt", "a") as file:
                    print(line, file=file)
        assert len(Path("corpus.txt").read_text().split()) == 10
        for epoch in range(2):
            print("train loss: 1")
            with open("preds.txt", "a") as file:
                print(x, file=file)
            if x < 4:
                meet(epoch)
        print("loss:", sum(map(int, open("preds.txt"))) / 2)
    """
    trials = search(script, values=(3, 1, 2, 4), max_concurrent=3)
    assert [x["value"] for x in trials] == [3, 1, 2, 4]


def test_half_a_cache_goes_with_the_trial_that_is_cancelled(hpd):
    script = """
        import hpd, os
        x = hpd.params()["x"]
        if x:
            wait_for("begun")
        if not os.path.exists("cache.dat"):
            with open("cache.dat", "w") as file:
                print("half", file=file, flush=True)
                if not x:
                    open("begun", "a")
                    wait_for("never")
                print("half", file=file)
        print("loss:", len(open("cache.dat").readlines()))
    """
    study = hpd.submit(script, method="grid", metric="loss", parameters={"x": [0, 1]})
    until((hpd.work / "begun").exists)
    hpd.ctl("cancel", study["id"], 0)
    assert hpd.json("wait", study["id"])["best"]["value"] == 2
    assert hpd.read("cache.dat") == "half\nhalf\n"


@pytest.mark.parametrize("at_once", [1, 3])
def test_new_tables_that_are_saved_at_each_epoch_lose_no_row(hpd, search, at_once):
    script = """
        for epoch in range(3):
            sheet, rows = Path("all.csv"), Path("all.json")
            text = sheet.read_text() if sheet.exists() else "x,epoch\\n"
            earlier = json.loads(rows.read_text()) if rows.exists() else []
            sheet.write_text(f"{text}{x},{epoch}\\n")
            rows.write_text(json.dumps([*earlier, [x, epoch]]))
            print("loss:", x)
    """
    search(script, "import json", max_concurrent=at_once)
    rows = [[x, epoch] for x in (1, 2, 3) for epoch in range(3)]
    assert sorted(json.loads(hpd.read("all.json"))) == rows
    assert sorted(hpd.read("all.csv").split()) == [*(f"{x},{y}" for x, y in rows), "x,epoch"]
    assert not [x for x in search.study["notes"] if "missing" in x]


def test_a_table_whose_heading_is_written_with_its_folder_loses_no_row(hpd, search):
    script = """
        is_missing = not os.path.exists("results")
        meet("looked")
        if is_missing:
            os.makedirs("results")
            Path("results/all.csv").write_text("x\\n")
        Path("results/curve.csv").write_text("loss\\n")
        for epoch in range(2):
            print(x, file=open("results/curve.csv", "a"))
            print("loss:", x)
        print(x, file=open("results/all.csv", "a"))
    """
    search(script)
    assert sorted(hpd.read("results/all.csv").split()) == ["1", "2", "3", "x"]
    assert hpd.read("results/curve.csv").split() == ["loss", "1", "1"]


@pytest.mark.parametrize(
    "question",
    [
        "os.path.isdir(Racing('features'))",
        "os.access(Racing('features'), os.F_OK)",
        "'last.ckpt' in os.listdir(Racing('.'))",
        "succeeds(open, Racing('last.ckpt'))",
        "succeeds(os.open, Racing('features'), os.O_DIRECTORY)",
    ],
)
def test_what_another_trial_makes_during_a_look_stays_hidden(search, question):
    script = f"""
        class Racing:
            "Lets the other trial act between hpd's look at the ledger and the call itself."
            def __init__(self, path):
                self.path, self.has_raced = path, False
            def __fspath__(self):
                if sys._getframe(1).f_code.co_name != "fsdecode" and not self.has_raced:
                    self.has_raced = True
                    meet("looking", 2)
                    meet("made", 2)
                return self.path

        def succeeds(call, *arguments):
            try:
                return bool(call(*arguments))
            except FileNotFoundError:
                return False

        if x == 1:
            assert not {question}
        else:
            meet("looking", 2)
            if not os.path.exists("features"):
                os.mkdir("features")
            if "ckpt" in {question!r}:
                print("train loss: 1", flush=True)
                Path("last.ckpt").write_text("weights")
            meet("made", 2)
        meet("answered", 2)
        print("loss:", x)
    """
    search(script, values=(1, 2))


@pytest.mark.parametrize(
    ("change", "moment"),
    [
        ("Path('out/last.pt').unlink(missing_ok=True)", "event == 'c_call' and what is unlink"),
        ("shutil.rmtree('out', ignore_errors=True)", "frame.f_globals is vars(shutil)"),
        (
            "Path('out/last.pt').touch(); assert not os.path.getsize('out/last.pt')",
            "event == 'return' and frame.f_code.co_name == 'find'",
        ),
    ],
    ids=["unlink", "rmtree", "touch"],
)
def test_what_another_trial_makes_during_a_change_stays_its_own(hpd, search, change, moment):
    hpd.write(".cache/keep", "")  # meeting there takes no record in the ledger
    script = f"""
        import fcntl, shutil
        from posix import unlink

        def let_the_other_act(frame=None, event=None, what=None):
            if frame is None or ({moment}):
                sys.setprofile(None)
                meet(".cache/decided", 2)
                meet(".cache/acted", 2)

        def must_wait():
            with open(os.environ["HPD_TRIAL_DIR"] + "/../../files.ledger", "a") as ledger:
                try:
                    fcntl.lockf(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    return True

        def save():
            os.makedirs("out", exist_ok=True)
            Path("out/last.pt").write_text("weights")

        print("train loss: 1", flush=True)
        if "rmtree" not in {change!r}:
            os.makedirs("out", exist_ok=True)
        meet(".cache/ready", 2)
        if x == 1:
            sys.setprofile(let_the_other_act)
            {change}
            if sys.getprofile():
                let_the_other_act()
        else:
            meet(".cache/decided", 2)
            if not (is_late := must_wait()):
                save()
            meet(".cache/acted", 2)
            if is_late:
                save()
        meet(".cache/done", 2)
        assert x == 1 or Path("out/last.pt").read_text() == "weights"
        print("loss:", x)
    """
    assert [len(x["attempts"]) for x in search(script, values=(1, 2))] == [1, 1]


def test_a_file_at_the_top_of_the_disk_needs_no_folder_made(monkeypatch):
    """A container's script may run in `/`, and its files are copied to and from there."""
    made = []
    monkeypatch.setattr(unwrapped.posix, "mkdir", made.append)
    unwrapped.make_parents("/model.pt")
    unwrapped.make_parents("/hpd-missing/runs/model.pt")
    assert made == ["/hpd-missing", "/hpd-missing/runs"]
