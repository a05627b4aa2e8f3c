"""An edit after submit reaches no trial."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from hpd.agent.snapshot import source_files
from tests.support.bench import until
from tests.warm_start.test_warm_start import PROBES, other_pythons

TRAIN = """
    import beside
    from package import inner
    def main():
        import lazy, space.deep
        print("ran", "old", beside.WORD, inner.WORD, lazy.WORD, space.deep.WORD)
    if __name__ == "__main__":
        main()
"""
MODULES = ["beside.py", "lazy.py", "package/inner.py", "space/deep.py"]
ALL_OLD = "ran old old old old old\n"


@pytest.fixture
def project(hpd):
    hpd.write("train.py", TRAIN)
    hpd.write("package/__init__.py", "")
    hpd.write("package/__main__.py", TRAIN)
    for name in MODULES:
        hpd.write(name, "WORD = 'old'")
    return hpd


def queue(bench, *commands, cwd=None, **study):
    """Submits studies that wait behind a job on every core, until `release`."""
    bench.ctl("submit", "--cpus=8", "--", "sh", "-c", "until [ -e go ]; do sleep 0.02; done")
    studies = []
    for command in commands:
        path = bench.write("study.json", json.dumps({"command": command, **study}))
        studies.append(bench.json("submit", path, cwd=cwd))
    return studies


def release(bench, studies):
    bench.touch("go")
    return [bench.json("wait", study["id"], status=None) for study in studies]


def edit(folder):
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text().replace("old", "new"))


def delete(folder):
    for path in folder.glob("*.py"):
        path.unlink()
    for name in ("package", "space"):
        shutil.rmtree(folder / name)


def replace(folder):
    delete(folder)
    for name in ("train.py", "package.py", "space.py"):
        (folder / name).write_text("not even Python")
    (folder / "beside").mkdir()
    (folder / "beside/__init__.py").write_text("WORD = 'new'")


def flags(bench, study):
    attempts = [attempt for trial in bench.trials(study) for attempt in trial["attempts"]]
    return [[y.rpartition("/")[2] for y in x["code_changed"]] for x in attempts if x["started"]]


@pytest.mark.parametrize("change", [edit, delete])
def test_a_change_reaches_no_queued_trial(project, change):
    project.write("run.sh", "python train.py")
    project.write(
        "spawns.py",
        """
        import multiprocessing, train
        def work(): train.main() if "old" == "o" + "ld" else None
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
        """,
    )
    commands = ["python train.py", "python -m package", "sh run.sh", "python spawns.py"]
    studies = queue(project, *commands)
    studies.append(project.submit(warm_start=False))
    ranks = project.submit(resources={"ranks": 2})
    change(project.work)
    release(project, [*studies, ranks])
    assert [project.log(study) for study in studies] == [ALL_OLD] * 5
    assert project.log(ranks).count("old") == 10
    starts = [project.trials(study)[0]["attempts"][0]["start"] for study in studies]
    assert starts == ["warm", "warm", "cold", "warm", "cold"]
    assert [flags(project, study) for study in studies] == [[[]]] * 5


def test_a_module_may_be_replaced_by_a_package(project):
    studies = queue(project, "python -c 'import train; train.main()'")
    replace(project.work)
    assert project.log(*release(project, studies)) == ALL_OLD


def test_torchrun_runs_the_frozen_script(project):
    studies = queue(project, "python -m torch.distributed.run --nproc-per-node=1 train.py")
    edit(project.work)
    assert ALL_OLD in project.log(*release(project, studies))


@pytest.mark.parametrize(
    "command",
    [
        ["python", "probe.py"],
        pytest.param(["python", "-P", "./probe.py"], marks=pytest.mark.long),
        *other_pythons(),
    ],
)
def test_a_deleted_script_runs_as_under_plain_python(hpd, command):
    names = ["identity", "traceback", "syntax error", "order of leaving"]
    hpd.write("lib.py", "")
    hpd.env |= {"PYTHONUNBUFFERED": "1", "PYTHONPATH": str(hpd.work)}
    studies, expected = queue(hpd), []
    for name in names:
        hpd.write("probe.py", PROBES[name])
        plain = hpd.run(*command, status=None, stderr=subprocess.STDOUT)
        expected.append((plain.stdout, plain.returncode))
        studies.append(hpd.json("submit", "--", *command))
    (hpd.work / "probe.py").unlink()
    attempts = [hpd.trials(study)[0]["attempts"][0] for study in release(hpd, studies)]
    found = [(hpd.log(x), y["exit_status"]) for x, y in zip(studies, attempts, strict=True)]
    assert found == expected


@pytest.mark.parametrize("command", [["python", "probe.py"], *other_pythons()])
def test_an_edit_in_mid_run_shows_in_no_import_source_or_traceback(hpd, command):
    hpd.write("lazy.py", "def fail():\n    raise ValueError('o' + 'ld')  # old")
    hpd.write(
        "probe.py",
        """
        print("waiting"); wait_for("go")
        import inspect, threading, traceback, lazy
        print(inspect.getsource(lazy.fail))
        thread = threading.Thread(target=lazy.fail); thread.start(); thread.join()
        try: lazy.fail()  # old
        except ValueError: traceback.print_exc()
        lazy.fail()  # old
        """,
    )
    job = hpd.json("submit", "--", *command)
    until(lambda: hpd.log(job))
    edit(hpd.work)
    log = hpd.log(*release(hpd, [job]))
    assert (log.count("# old"), log.count("# new")) == (6, 0)


def test_bytecode_is_not_shared_with_plain_python(project):
    studies = queue(project, "python train.py")
    edit(project.work)
    assert "old" not in project.run("python", "train.py").stdout
    cached = {path: path.read_bytes() for path in project.work.rglob("*.pyc")}
    assert project.log(*release(project, studies)) == ALL_OLD
    assert cached == {path: path.read_bytes() for path in project.work.rglob("*.pyc")} != {}


def test_numbas_cache_is_kept_with_the_copy(hpd):
    script = "# @numba.njit(cache=True)\nimport os; print(os.environ['NUMBA_CACHE_DIR'])"
    study = hpd.submit(script, wait=True)
    assert hpd.log(study).startswith(f"{study['dir']}/code-")


def test_code_is_frozen_wherever_the_script_gets_it(hpd):
    hpd.run(sys.executable, "-m", "venv", "--without-pip", "env")
    site = sysconfig.get_path("purelib", vars={"base": "env"})
    hpd.write(f"{site}/plain.pth", f"{hpd.work}/checkout\nimport __editable___x_finder")
    hpd.write(
        f"{site}/__editable___x_finder.py",
        f"""
        import importlib.util, os, sys
        MAPPING = {{"mapped": "{hpd.work}/other/source"}}
        class Finder:
            def find_spec(name, *_):
                if name in MAPPING and os.path.exists(path := MAPPING[name] + "/__init__.py"):
                    return importlib.util.spec_from_file_location(name, path)
        sys.meta_path.append(Finder)
        """,
    )
    folders = ["checkout", "given", "shared", "other"]
    names = ["checkout/listed", "given/on_path", "shared/sibling", "other/source/__init__"]
    for name in [*names, "other/source/part", "app/plugins/by_name", "app/configs/by_path"]:
        hpd.write(f"{name}.py", "WORD = 'old'")
    hpd.write(
        "app/train.py",
        """
        import importlib, os, runpy, sys
        sys.path.append(os.path.join(os.path.dirname(__file__), "..", "shared"))
        import sibling
        for name in "sibling listed on_path mapped mapped.part plugins.by_name".split():
            print(importlib.import_module(name).WORD)
        print(runpy.run_path("configs/by_path" + os.extsep + "py")["WORD"])
        """,
    )
    command = "env PYTHONPATH=../given ../env/bin/python train.py"
    studies = queue(hpd, command, cwd=hpd.work / "app")
    edit(hpd.work / "app")
    for folder in folders:
        shutil.rmtree(hpd.work / folder)
    assert hpd.log(*release(hpd, studies)) == "old\n" * 7


@pytest.mark.parametrize("command", ["python writes.py", "sh writes.sh"])
def test_a_generated_module_is_imported_even_if_an_earlier_run_left_one(hpd, command):
    hpd.write("reads.py", "import made; print(made.N)")
    hpd.write("writes.sh", 'echo "N = $HPD_STUDY$HPD_TRIAL" > made.py\npython reads.py')
    hpd.write(
        "writes.py",
        """
        import os, pathlib
        pathlib.Path("made.py").write_text("N = {HPD_STUDY}{HPD_TRIAL}".format(**os.environ))
        import reads
        """,
    )
    studies = [hpd.submit(command=command, run_cap=2, max_concurrent=1, wait=True) for _ in "12"]
    assert [hpd.log(x, n).strip() for x in studies for n in (0, 1)] == ["10", "11", "20", "21"]
    assert any("made.py is new or generated" in note for note in studies[0]["notes"])


@pytest.mark.parametrize("name", ["made.py", "generated/made.py"])
def test_trials_side_by_side_each_import_the_module_that_they_generate(hpd, name):
    script = f"""
        import glob, os, runpy, sys, time
        os.makedirs("generated", exist_ok=True)
        with open("{name}", "w") as file: file.write("N = " + os.environ["HPD_TRIAL"])
        open(os.environ["HPD_TRIAL_DIR"] + "/ready", "w").close()
        while len(glob.glob(os.environ["HPD_TRIAL_DIR"] + "/../*/ready")) < 3: time.sleep(0.01)
        sys.path.append(os.path.abspath("generated"))
        import made
        print("loss=" + str(made.N + runpy.run_path("{name}")["N"]))
    """
    for _ in range(2):  # the second time, one is left from before
        assert [x["value"] for x in hpd.study(script, metric="loss", run_cap=3)] == [0, 2, 4]
        hpd.write(name, "N = 9")


def test_a_retry_takes_mended_code_and_a_restart_keeps_it(hpd):
    study = hpd.submit("raise SystemExit('broken')", wait=True, status=1)
    hpd.ctl("retry", study["id"])
    assert hpd.json("wait", study["id"], status=1)["notes"] == []
    queue(hpd)
    hpd.write("train.py", "print('mended')")
    hpd.ctl("retry", study["id"])
    hpd.write("train.py", "print('later')")
    hpd.kill_daemon()
    hpd.start()
    (study,) = release(hpd, [study])
    assert hpd.log(study).endswith("mended\n")
    assert "The code has changed" in study["notes"][0]


def test_mended_code_is_not_credited_with_the_old_codes_checkpoint(hpd):
    saves = "import hpd\nwith hpd.checkpoint(1) as folder: (folder / 'w').write_text('w')\n1 / 0"
    study = hpd.submit(saves, metric="loss", wait=True, status=1)
    assert hpd.trials(study)[0]["checkpoint"]
    hpd.write("train.py", "print('loss=2')")
    hpd.ctl("retry", study["id"])
    best = hpd.json("wait", study["id"])["best"]
    assert (best["value"], best["checkpoint"]) == (2, None)


def test_the_commit_is_recorded_with_whether_the_tree_was_dirty(hpd):
    def state():
        study = hpd.submit()
        return study["git_commit"], study["git_dirty"]

    hpd.write("train.py", "import extra")
    assert state() == (None, None)
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "train.py"], ["commit", "--no-gpg-sign", "-m", "first"]):
        hpd.run(*git, *words)
    commit = hpd.run("git", "rev-parse", "HEAD").stdout.strip()
    assert state() == (commit, False)
    hpd.write("extra.py", "")
    assert state() == (commit, True)
    hpd.write("train.py", "")
    assert state() == (commit, True)
    assert f"{commit}, dirty" in hpd.ctl("status", 4).stdout


def test_past_the_limits_imports_are_frozen_first_and_a_note_says_so(project):
    for folder, suffix in [("data", ".png"), ("venv", ".py")]:
        project.write(f"{folder}/pyvenv.cfg" if folder == "venv" else "data/0.png", "")
        for number in range(source_files.MOST_FILES):
            project.touch(f"{folder}/{number}{suffix}")
    assert project.submit()["notes"] == []
    (project.work / "venv/pyvenv.cfg").unlink()
    studies = queue(project, "python train.py")
    delete(project.work)
    assert "Not all code is frozen" in studies[0]["notes"][0]
    assert project.log(*release(project, studies)) == ALL_OLD


def test_a_home_directory_is_not_searched_through(project):
    project.env["HOME"] = str(project.work)
    project.write("unrelated/secret.py", "NOT_FOR_THIS_STUDY = 1")
    studies = queue(project, "python train.py")
    edit(project.work)
    assert project.log(*release(project, studies)) == ALL_OLD
    assert "a folder of its own" in studies[0]["notes"][0]
    (sources,) = project.home.glob(f"studies/{studies[0]['id']}/code-*/sources")
    assert b"NOT_FOR_THIS_STUDY" not in sources.read_bytes()
