"""Which copy of the trial code attempts get after an upgrade, and what becomes of the old one."""

import shutil
import subprocess
import sys

from hpd.agent.runtime_copy import Runtimes
from tests.support.bench import ROOT, until

HELD = "import hpd; print(hpd.__version__); open('began', 'w').write('1'); wait_for('go')"
SEARCH = f"""
import optuna
def objective(trial):
    {HELD}
    return trial.suggest_float("x", 0, 1)
optuna.create_study().optimize(objective, n_trials=2)
"""


def upgrade(bench):
    new = bench.work.parent / "new"
    shutil.copytree(ROOT / "hpd", new / "hpd")
    with open(new / "hpd/__init__.py", "a") as file:
        file.write("__version__ = '99.0'\n")
    bench.run("hpd", "stop")
    assert "hpd 99.0 started" in bench.start(env={"PYTHONPATH": str(new)})


def copies(bench):
    return [x for x in (bench.home / "runtimes").iterdir() if not x.is_symlink()]


def test_a_running_attempt_keeps_its_code_and_the_next_gets_the_new(hpd):
    study = hpd.submit(HELD, run_cap=2, max_concurrent=1)
    hpd.read("began")
    (old,) = copies(hpd)
    upgrade(hpd)
    assert hpd.log(hpd.submit("import hpd; print(hpd.__version__)", wait=True)) == "99.0\n"
    assert old in copies(hpd)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert hpd.log(study, 0) != hpd.log(study, 1) == "99.0\n"
    until(lambda: len(copies(hpd)) == 1 and old.is_symlink())


def test_a_saved_rerun_command_still_loads_the_hooks(hpd):
    script = "import hpd; print(hpd.__version__, 'loss=1'); open('best.pt', 'w').write('trial')"
    study = hpd.submit(script, wait=True, metric="loss")
    rerun = hpd.json("best", study["id"])["rerun"]
    (old,) = copies(hpd)
    upgrade(hpd)
    assert old.is_symlink()
    hpd.write("best.pt", "mine")
    assert hpd.run("sh", "-c", rerun).stdout.startswith("99.0")
    assert hpd.read("best.pt") == "mine"


def test_the_trials_of_a_scripts_own_search_all_get_the_code_that_began_it(hpd):
    hpd.write("search.py", SEARCH)
    study = hpd.json("submit", "--max-concurrent=1", "--", "python", "search.py")
    hpd.read("began")
    (old,) = copies(hpd)
    upgrade(hpd)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert [trial["state"] for trial in hpd.trials(study)] == ["completed"] * 2
    assert not any("99.0" in hpd.log(study, number) for number in (0, 1))
    until(old.is_symlink)


def test_a_new_copy_needs_no_compiling_and_replaces_a_link_of_its_name(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "hpd", installed := tmp_path / "site/hpd")
    subprocess.run([sys.executable, "-Em", "compileall", "-q", installed / "trial"], check=True)
    monkeypatch.setattr("hpd.__file__", str(installed / "__init__.py"))
    runtimes = Runtimes(str(tmp_path))
    (tmp_path / runtimes.current).symlink_to("site")
    copy = runtimes.path()
    code = f"import sys; sys.path.insert(0, {copy!r}); import hpd.trial.timeout_clock"
    log = subprocess.run([sys.executable, "-ISvc", code], capture_output=True, text=True).stderr
    assert f"matches {copy}/hpd/trial/timeout_clock.py" in log
    assert not (tmp_path / runtimes.current).is_symlink()
