"""Every trial runs the same experiment, or the study pauses. If none can start, it waits."""

import contextlib
import json
import os
import shutil
import sqlite3
import sys
import sysconfig

import pytest

from hpd.trial.snapshot import input_ledger
from tests.snapshot.test_frozen_code import flags, queue, release
from tests.support.bench import until

#: Follows a script's own lines. The first trial holds still until the test has made its change.
HOLD = "\nprint(f'loss={loss}'); wait_for('go')"


def begin(hpd, script, **study):
    study = hpd.submit(script + HOLD, metric="loss", max_concurrent=1, **{"run_cap": 3} | study)
    until(lambda: hpd.status(study)["counts"].get("running") and "loss=" in hpd.log(study, 0))
    return study


def reaches(hpd, study, state):
    return until(lambda: (now := hpd.status(study))["state"] == state and now)


def pauses(hpd, study):
    hpd.touch("go")
    now = until(lambda: (x := hpd.status(study))["state"] in ("paused", "completed") and x)
    assert (now["state"], now["counts"]["completed"]) == ("paused", 1)
    return now["reason"]


def values(hpd, study):
    hpd.touch("go")
    now = until(lambda: ((x := hpd.status(study))["ended"] or x["state"] == "paused") and x)
    assert now["state"] == "completed", now["reason"]
    return [trial["value"] for trial in hpd.trials(study)]


def make_venv(hpd):
    hpd.run(sys.executable, "-m", "venv", "--without-pip", ".venv")
    hpd.env["PATH"] = f"{hpd.work}/.venv/bin:{hpd.env['PATH']}"
    return sysconfig.get_path("purelib", vars={"base": ".venv"})


def test_hydras_configuration_is_frozen(hpd):
    hpd.write("conf/config.yaml", "defaults: [_self_, {model: small}]\nepochs: 1")
    hpd.write("conf/model/small.yaml", "depth: 10")
    script = (
        "import hydra\nwith hydra.initialize(version_base=None, config_path='conf'):\n"
        "    c = hydra.compose('config')\nloss = c.epochs + c.model.depth"
    )
    study = begin(hpd, script)
    hpd.write("conf/config.yaml", "epochs: 3")
    shutil.rmtree(hpd.work / "conf/model")
    assert values(hpd, study) == [11] * 3
    edited = hpd.json("best", study["id"])["edited_since"]
    assert edited == [f"{hpd.work}/conf/config.yaml", f"{hpd.work}/conf/model/small.yaml"]
    assert "has changed since" in hpd.ctl("best", study["id"]).stdout


def test_configuration_that_is_hidden_or_that_a_trial_writes_is_read_as_it_is(hpd):
    names = [".token.json", "by_job.json", "by_shell.json", "by_child.json", "edited.json"]
    for name in names:
        hpd.write(name, "1")
    hpd.write("run.sh", 'F=by_shell.json\nsed -i s/1/2/ "$F"; python train.py edited.json')
    hpd.write(
        "train.py",
        "import os\nos.system('echo 2 > by_child.json')\n"
        f"print(*(open(x).read().strip() for x in {names}))",
    )
    (study,) = queue(hpd, "sh run.sh")
    job = "open('by_job.json', 'w').write('2'); open('go', 'w')"
    hpd.write(".token.json", "2")
    hpd.write("edited.json", "2")
    hpd.ctl("submit", "--priority=1", "--cpus=8", "--", "python", "-c", job)
    assert hpd.log(*release(hpd, [study])) == "2 2 2 2 1\n"


def test_queued_submits_each_run_their_own_version_of_a_shell_script(hpd):
    studies = queue(hpd)
    for word in ("one", "two"):
        text = f'#!/bin/bash\ncd "$(dirname "${{BASH_SOURCE[0]}}")"\n. ./env.sh\n./in.sh {word} $X'
        hpd.write("bin/run.sh", text).chmod(0o755)
        hpd.write("bin/in.sh", f'#!/bin/sh\necho {word} "$@" $0').chmod(0o755)
        hpd.write("bin/env.sh", f"X={word}")
        studies += [hpd.json("submit", "--", *x, "bin/run.sh") for x in ([], ["bash"])]
    hpd.write("bin/run.sh", "exit 1")
    logs = [hpd.log(study) for study in release(hpd, studies)]
    assert logs == ["one one one ./in.sh\n"] * 2 + ["two two two ./in.sh\n"] * 2


def test_a_project_that_is_moved_with_a_link_left_behind_stays_frozen(hpd):
    hpd.write("project/lib.py", "WORD = 'old'")
    hpd.write("project/c.yaml", "old")
    hpd.write("project/train.py", "import lib; print('old', lib.WORD, open('c.yaml').read())")
    hpd.write("project/run.sh", "python train.py; echo old")
    studies = queue(hpd, "python train.py", "sh run.sh", cwd=hpd.work / "project")
    (hpd.work / "project").rename(hpd.work / "moved")
    (hpd.work / "project").symlink_to("moved")
    for path in (hpd.work / "moved").iterdir():
        path.write_text(path.read_text().replace("old", "new"))
    assert [hpd.log(x).split() for x in release(hpd, studies)] == [["old"] * 3, ["old"] * 4]


def test_changed_data_pauses_the_study_until_it_is_resumed(hpd):
    data = hpd.write("data/train.csv", "1")
    study = begin(hpd, "loss = open('data/train.csv').read()")
    data.write_text("2")
    hpd.kill_daemon()
    hpd.start()
    assert f"{data} has changed" in pauses(hpd, study)
    hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [1, 2, 2]
    assert flags(hpd, study) == [[], ["train.csv"], ["train.csv"]]
    assert "CHANGED" in hpd.ctl("trials", study["id"]).stdout
    data.write_text("3")
    hpd.ctl("extend", study["id"], "--trials=1")
    reaches(hpd, study, "paused")
    data.write_text("2")
    reaches(hpd, study, "completed")
    assert values(hpd, study) == [1, 2, 2, 2]
    assert len([x for x in hpd.status(study)["notes"] if "went on" in x]) == 1


def test_a_file_that_joins_those_that_trials_read_pauses_the_study(hpd):
    for name in ("data/a.csv", "data/notes.txt"):
        hpd.write(name, "1")
    study = begin(hpd, "import glob\nloss = len([open(x) for x in glob.glob('data/*.csv')])")
    for name in ("data/about.txt", "data/b.csv"):
        hpd.write(name, "1")
    assert "/data has gained b.csv" in pauses(hpd, study)
    hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [1, 2, 2]


def test_a_trial_that_reads_data_after_a_change_is_marked(hpd):
    data = hpd.write("train.csv", "1")
    script = """
        import os
        if os.environ["HPD_TRIAL"] == "1": open("waits", "a").write("."); wait_for("go")
        print("loss=" + open("train.csv").read())
    """
    study = hpd.submit(script, metric="loss", run_cap=2, max_concurrent=1)
    hpd.read("waits")
    data.write_text("2")
    assert values(hpd, study) == [1, 2]
    assert flags(hpd, study) == [[], ["train.csv"]]


@pytest.mark.parametrize("name", ["large", "one of many"])
def test_a_change_of_the_same_size_is_seen_in(hpd, name):
    size, count = (
        (input_ledger.LARGEST_READ + 1, 1) if name == "large" else (1, input_ledger.MOST_DATA + 200)
    )
    (hpd.work / "data").mkdir()
    for number in range(count):
        (hpd.work / f"data/{number}").write_bytes(b"a" * size)
    script = f"loss = sum(len(open(f'data/{{x}}', 'rb').read(1)) for x in range({count}))"
    study = begin(hpd, script, run_cap=1)
    assert values(hpd, study) == [count]
    sampled, last = hpd.home / "studies/1/inputs/local/0.sampled", f"data/{count - 1}\0"
    until(lambda: count == 1 or (sampled.exists() and last in sampled.read_text()))
    (hpd.work / f"data/{count - 1}").touch()
    hpd.ctl("extend", study["id"], "--trials=1")
    assert values(hpd, study) == [count] * 2
    (hpd.work / f"data/{count - 1}").write_bytes(b"b" * size)
    hpd.ctl("extend", study["id"], "--trials=1")
    assert f"data/{count - 1} has changed" in reaches(hpd, study, "paused")["reason"]


def test_what_is_no_input_pauses_nothing(hpd):
    site = make_venv(hpd)
    hpd.write(f"{site}/used/__init__.py", "")
    hpd.write(f"{site}/other-1.dist-info/METADATA", "Name: other\nVersion: 1")
    edited = [".env", "cache/features.npy", "x_cache.npy", f"{site}/other-1.dist-info/METADATA"]
    names = [*edited, "data.csv", "results.csv", "theirs.csv", "by_shell.csv", "train.py"]
    for name in names[:-1]:
        hpd.write(name, "1")
    script = (
        "import os, used\nos.system('echo $HPD_TRIAL > by_c.$(echo bin)')\n"
        f"loss = len([open(x).read() for x in {[*names, 'by_c.bin']}])\n"
        "open('results.csv', 'a').write('row')"
    )
    study = begin(hpd, script)
    for name in [*edited, f"{site}/unused/__init__.py", "train.py"]:
        hpd.write(name, "22")
    for name in ("data.csv", f"{site}/used/__init__.py"):
        hpd.touch(name)
    hpd.ctl("submit", "--wait", "--", "python", "-c", "open('theirs.csv', 'w').write('22')")
    hpd.ctl("submit", "--wait", "--", "sh", "-c", "echo 22 > by_shell.csv")
    assert values(hpd, study) == [10] * 3
    assert flags(hpd, study) == [[]] * 3


@pytest.mark.parametrize("warm", [True, False])
def test_a_changed_package_pauses_the_study(hpd, warm):
    site = make_venv(hpd)
    hpd.write(f"{site}/lib/__init__.py", "from lib.deep import N")
    hpd.write(f"{site}/lib/deep.py", "N = 1")
    study = begin(hpd, "import lib\nloss = lib.N", warm_start=warm)
    hpd.write(f"{site}/lib/deep.py", "N = 22")
    assert "the package lib in" in pauses(hpd, study)
    hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [1, 22, 22]


def test_trials_do_not_move_to_the_next_python_unasked(hpd):
    make_venv(hpd)
    study = begin(hpd, "import sys\nloss = int('/work/.venv' in sys.prefix)")
    shutil.rmtree(hpd.work / ".venv")
    assert f"the interpreter {hpd.work}/.venv/bin/python has given way" in pauses(hpd, study)
    hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [1, 0, 0]


def test_an_edit_to_code_that_cannot_be_frozen_pauses_the_study(hpd):
    for name in ("train.py", "train.pl", "settings.ini"):
        hpd.write(name, "")
    studies = queue(hpd, "python -E train.py", "cat train.pl", "cat settings.ini")
    for name in ("train.py", "train.pl", "settings.ini"):
        hpd.write(name, "#")
    hpd.touch("go")
    reasons = [reaches(hpd, study, "paused")["reason"].split()[0] for study in studies]
    assert list(map(os.path.basename, reasons)) == ["train.py", "train.pl", "settings.ini"]


def test_a_file_that_keeps_changing_stops_pausing_the_study(hpd):
    hpd.write("table.csv", "")
    study = hpd.submit(
        command=["sh", "-c", 'echo row >> "$0"', "table.csv"], run_cap=5, max_concurrent=1
    )
    for _ in range(2):
        reaches(hpd, study, "paused")
        hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [None] * 5


def test_a_retry_starts_afresh_only_after_the_data_or_a_used_file_is_mended(hpd):
    script = """
        import hpd, os
        start = "resumed" if hpd.last_checkpoint() else "afresh"
        print(start, open("c.yaml").read(), open("d").read())
        with hpd.checkpoint(1) as folder: (folder / "w").write_text("w")
        1 / 0
    """
    hpd.write("d", "1")
    hpd.write("c.yaml", "1")
    study = hpd.submit(script, wait=True, status=1)
    starts = []
    for name in ("unused.json", "d", "plot.py", "c.yaml"):
        hpd.write(name, str(len(starts) + 2))
        hpd.ctl("retry", study["id"])
        hpd.json("wait", study["id"], status=1)
        starts += [x for x in hpd.log(study).splitlines() if x.startswith(("res", "afr"))][-1:]
    assert starts == ["resumed 1 1", "afresh 1 3", "resumed 1 3", "afresh 5 3"]


@pytest.mark.parametrize("away", ["project", "env", "data"])
def test_a_study_waits_and_loses_no_trial_without_its(hpd, away):
    hpd.run(sys.executable, "-m", "venv", "--without-pip", "env")
    hpd.write("data/x.csv", "1")
    script = f"loss = open('{hpd.work}/data/x.csv').read()" + HOLD.replace("go", f"{hpd.work}/go")
    hpd.write("project/train.py", script)
    spec = {"command": "../env/bin/python train.py", "run_cap": 4, "max_concurrent": 1}
    path = hpd.write("study.json", json.dumps(spec | {"metric": "loss"}))
    study = hpd.json("submit", path, cwd=hpd.work / "project")
    until(lambda: hpd.status(study)["counts"].get("running") and "loss=" in hpd.log(study, 0))
    (hpd.work / away).rename(hpd.work / "elsewhere")
    hpd.touch("go")
    until(lambda: f"{hpd.work}/{away}" in (hpd.json("why", study["id"])["reason"] or ""))
    reaches(hpd, study, "waiting")
    (hpd.work / "elsewhere").rename(hpd.work / away)
    assert values(hpd, study) == [1] * 4


def test_a_trial_that_fails_as_the_project_goes_away_runs_again(hpd):
    place = hpd.write("project/x.txt", "1").parent
    script = f"print('began'); wait_for('{hpd.work}/go'); print(open('{place}/x.txt').read())"
    hpd.write("project/train.py", script)
    job = hpd.json("submit", "--", "python", "train.py", cwd=place)
    until(lambda: hpd.log(job))
    place.rename(hpd.work / "elsewhere")
    hpd.touch("go")
    assert f"cannot enter {place}" in reaches(hpd, job, "waiting")["reason"]
    (hpd.work / "elsewhere").rename(place)
    assert values(hpd, job) == [None]


@pytest.mark.long
def test_a_study_waits_and_loses_no_trial_while_shims_cannot_start(hpd):
    hpd.write("train.py", "")
    (study,) = queue(hpd, "python train.py")
    for attempt in range(3):
        for trial in ("0", "job"):
            os.makedirs(f"{study['dir']}/logs/{trial}.{attempt}.log")
    hpd.touch("go")
    until(lambda: "could not start a trial" in (hpd.status(study)["reason"] or ""))
    assert values(hpd, study) == [None]
    (hpd.home / "hpd.log").unlink()  # it holds the tracebacks of those shims


@pytest.mark.parametrize("mended", ["data", "code"])
def test_a_script_does_not_find_its_old_checkpoint_after_a_mend(hpd, mended):
    script = """
        import hpd, os, pathlib
        own = pathlib.Path(os.environ["HPD_TRIAL_DIR"], "last.txt")
        if not own.exists(): own.write_text(str(int(open("d").read()) + 0))
        with hpd.checkpoint(int(own.read_text()) + 1) as folder: (folder / "w").write_text("w")
        print(f"loss={1 / int(own.read_text())}")
    """
    hpd.write("d", "0")
    study = hpd.submit(script, metric="loss", run_cap=1, wait=True, status=1)
    hpd.write(*(("d", "2") if mended == "data" else ("train.py", script.replace("+ 0", "+ 2"))))
    hpd.ctl("retry", study["id"])
    assert values(hpd, study) == [0.5]
    assert [x.read_text() for x in hpd.home.glob("studies/*/trials/0.before-*/last.txt")] == ["0"]
    assert [x.name for x in hpd.home.glob("studies/*/trials/*/checkpoints/step-*")] == ["step-3"]
    assert any("progress is dropped" in x for x in hpd.status(study)["notes"])


def test_a_single_job_does_not_find_its_checkpoints_in_the_project_after_a_mend(hpd):
    script = """
        import glob, os
        print("found", glob.glob("out/checkpoint-*"))
        os.makedirs("out/checkpoint-4")
        for name in ("checkpoint-4/w", "table.csv"): open(f"out/{name}", "a").write("w")
        1 / int(open("d").read())
    """
    hpd.write("d", "0")
    hpd.write("out/checkpoint-1/w", "the user's")
    study = hpd.submit(script, wait=True, status=1)
    hpd.write("d", "1")
    hpd.ctl("retry", study["id"])
    values(hpd, study)
    assert hpd.log(study).splitlines()[-1] == "found ['out/checkpoint-1']"
    assert [x.name for x in hpd.work.glob("out/.before-attempt-*/*")] == ["checkpoint-4"]


def test_what_only_a_shell_reads_pauses_the_study_unless_it_is_just_shown_or_written(hpd):
    read = ["a.tsv", "config.yaml", "conf/small.sh", "Makefile"]
    others = ["conf/large.sh", "README", "score.txt", "run.sh"]
    for name in read + others:
        hpd.write(name, "\n")
    hpd.write("Makefile", "all:\n")
    hpd.write("train.py", "loss = 1" + HOLD)
    lines = ["M=small; source conf/$M.sh", "E=$(grep epochs config.yaml | cut -d: -f2)", "make"]
    lines += [
        "cat README",
        "touch score.txt; S=$(cat score.txt)",
        "cut -f1 a.tsv | python train.py",
    ]
    hpd.write("run.sh", "\n".join(lines))
    study = begin(hpd, "loss = 1", command="bash run.sh", run_cap=9)
    for name in others:
        hpd.write(name, "#")
    for name in read[1:]:
        hpd.write(name, "#")
    reason = pauses(hpd, study)
    assert all(f"{name} has changed" in reason for name in read[1:])
    assert "more" not in reason
    hpd.write("a.tsv", "2")
    hpd.ctl("resume", study["id"])
    values(hpd, study)
    assert sorted(flags(hpd, study)[-1]) == sorted(map(os.path.basename, read))


def test_a_study_that_trials_have_read_from_is_not_removed(hpd):
    script = "import hpd\nwith hpd.checkpoint(1) as folder: (folder / 'm').write_text('1')"
    first = hpd.submit(script, wait=True)
    (hpd.work / "pretrained").symlink_to(hpd.trials(first)[0]["checkpoint"])
    study = begin(hpd, "loss = open('pretrained/m').read()")
    assert "step-1/m" in hpd.refusal("rm", first["id"])
    os.remove(hpd.work / "pretrained/m")
    assert "pretrained/m has gone" in pauses(hpd, study)


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


def test_data_is_watched_however_it_is_named_or_reached(hpd):
    site = make_venv(hpd)
    files = ["apache_cached_requests.csv", "HDFS.log", "other.csv"]
    for name in [*files, "v1/t", "v2/t", "classes/a/1.txt", f"{site}/lib-1.dist-info/METADATA"]:
        hpd.write(name, "1")
    hpd.write(f"{site}/lib.py", "try: import unrelated\nexcept ImportError: pass")
    (hpd.work / "link").symlink_to("v1")
    for name in ("data.db", "results.db"):
        execute(hpd.work / name, "create table t (v)")
    script = f"""
import glob, lib, os, sqlite3
try: import fast
except ImportError: pass
sqlite3.connect("data.db").execute("select v from t")
with sqlite3.connect("results.db") as db: db.execute("insert into t values (1)")
loss = len([open(x) for x in [*{files}, os.path.realpath("link/t"), *glob.glob("classes/*/*")]])"""
    study = begin(hpd, script, command="python train.py --out_of_domain=other.csv")
    for name in [*files, "classes/b/1.txt", f"{site}/fast.py", f"{site}/unrelated.py"]:
        hpd.write(name, "22")
    os.rename(hpd.work / site / "lib-1.dist-info", hpd.work / site / "lib-2.dist-info")
    (hpd.work / "link").unlink()
    (hpd.work / "link").symlink_to("v2")
    execute(hpd.work / "data.db", "insert into t values (1)")
    pauses(hpd, study)
    hpd.ctl("resume", study["id"])
    assert values(hpd, study) == [5, 6, 6]
    changed = [*files, "classes", "data.db", "fast.py", "lib", "link"]
    assert sorted(flags(hpd, study)[-1]) == sorted(changed)


def test_data_is_watched_when_load_dataset_has_it_cached(hpd):
    hpd.env["HF_HOME"] = str(hpd.work / ".hf")
    data = hpd.write("t.csv", "v\n1")
    script = (
        "import datasets\nloss = datasets.load_dataset('csv', data_files='t.csv')['train'][0]['v']"
    )
    hpd.run(sys.executable, "-c", script)
    study = begin(hpd, script)
    data.write_text("v\n2")
    assert f"{data} has changed" in pauses(hpd, study)


def test_a_study_goes_on_once_a_file_is_back_unless_a_person_has_paused_it(hpd):
    data = hpd.write("d.csv", "1")
    studies = [begin(hpd, "loss = open('d.csv').read()") for _ in range(2)]
    data.unlink()
    assert all("has gone" in pauses(hpd, study) for study in studies)
    hpd.ctl("pause", studies[1]["id"])
    data.write_text("2")
    until(lambda: "has changed" in (hpd.status(studies[0])["reason"] or ""))
    data.write_text("1")
    reaches(hpd, studies[0], "completed")
    assert flags(hpd, studies[0]) == [[]] * 3
    assert hpd.status(studies[1])["state"] == "paused"


def test_a_backup_of_the_project_makes_no_input_of_it(hpd):
    hpd.write("README.md", "1")
    script = (
        "import os, shutil\nshutil.copytree('.', os.environ['HPD_TRIAL_DIR'] + '/code')\nloss = 1"
    )
    study = begin(hpd, script)
    hpd.write("README.md", "22")
    assert values(hpd, study) == [1] * 3


def test_a_name_that_means_another_projects_study_says_so(hpd):
    hpd.write("b/.git/HEAD", "")
    hpd.submit("print('loss=1')", name="train", metric="loss", run_cap=1, wait=True)
    assert hpd.ctl("best", "train").stderr == ""
    whose = f"submitted from {hpd.work}."
    assert whose in hpd.ctl("best", "train", cwd=hpd.work / "b").stderr
    assert whose in hpd.refusal("cancel", "train", cwd=hpd.work / "b")
