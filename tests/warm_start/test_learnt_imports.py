"""Imports that only a running script shows are done once too, and no trial can tell."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks.warm_start_projects import PROJECTS
from benchmarks.warm_starts import ENV
from tests.warm_start.test_warm_start import other_pythons

SLOW = """
import logging, os, random, time, warnings
import base
time.sleep(0.2)
with open(os.environ["IMPORTS"], "a") as log:
    log.write("imported\\n")
SETTING, MODE, HAS_HANDLERS = os.getenv("SETTING"), base.MODE, logging.root.hasHandlers()
os.environ["SET_BY_SLOW"] = "yes"
print("slow says hello")
warnings.warn("slow is slow")
warnings.simplefilter("always", BytesWarning)
logging.getLogger("slow").warning("slow has logged")
DRAWN = random.random() < 2
base.patched = lambda: "patched"
base.Layer.forward = lambda self: "patched"
"""
BASE = """
MODE = "plain"
def patched(): return "original"
class Layer:
    def forward(self): return "original"
"""
TOP = """
import importlib, logging, os, random, sys, warnings, base
X = sys.argv[1].partition("=")[2]
"""
SHOW = """
print(slow.SETTING, slow.MODE, slow.HAS_HANDLERS, os.environ["SET_BY_SLOW"], base.patched())
print(warnings.filters, logging.getLogger("slow"), sys.path[:2])
"""
#: With the same set-up in every trial, these are learnt.
ALIKE = {
    "inside a function": "def main():\n global slow; import slow\nmain()",
    "by name": "slow = importlib.import_module('s' + 'low')",
    "behind a set-up": """
def setup():
    os.environ["SETTING"] = "given"
    sys.path.insert(0, "src")
    logging.basicConfig(format="own format: %(message)s", stream=sys.stdout)
    warnings.filterwarnings("ignore", "slow is")
setup()
import slow
""",
    "not there before its line": """
random.seed(1)
print("slow" in sys.modules, os.getenv("SET_BY_SLOW"), base.patched(), warnings.filters)
import slow
print(random.random())
""",
    "behind a variable that it doesn't read": "os.environ['SEED'] = X\nimport slow",
}
#: The last two trials differ from the first two, which a template could learn from.
UNLIKE = {
    "a variable": ("os.environ['SETTING'] = str(X > '1')\nimport slow", "SETTING differs"),
    "a setting": ("if X > '1': base.MODE = 'other'\nimport slow", "changes base.MODE"),
    "a folder": ("if X > '1': sys.path.insert(0, 'src')\nimport slow", "sys.path"),
    "a logger": ("if X > '1': logging.getLogger('slow').setLevel(50)\nimport slow", "sets up slow"),
    "no import": ("if X > '1': sys.exit(print(base.Layer().forward()))\nimport slow", "differ in"),
}


@pytest.fixture
def lab(hpd):
    hpd.write("site-packages/slow.py", SLOW)
    hpd.write("site-packages/base.py", BASE)
    hpd.env |= {"PYTHONPATH": str(hpd.work / "site-packages"), "PYTHONUNBUFFERED": "1"}
    hpd.env |= {"IMPORTS": str(hpd.work.parent / ".imports")}
    return hpd


def run_both_ways(lab, script):
    """Returns the study, and how often it imported the slow library."""
    (imports := lab.work.parent / ".imports").write_text("")
    space = {"method": "grid", "parameters": {"x": [0, 1, 2, 3]}, "max_concurrent": 1}
    study = lab.submit(TOP + script + SHOW, wait=True, **space)
    count = imports.read_text().count("imported")
    for x, trial in enumerate(lab.trials(study)):
        plain = lab.run("python", "train.py", f"--x={x}", stderr=subprocess.STDOUT).stdout
        log = lab.ctl("logs", study["id"], x).stdout
        assert log.endswith(plain) if trial["attempts"][1:] else log == plain, (log, plain)
        assert (trial["state"], trial["attempts"][-1]["start"]) == ("completed", "warm")
    return study, count


@pytest.mark.parametrize("script", ALIKE.values(), ids=ALIKE)
def test_only_the_first_trial_and_the_template_do_a_late_import(lab, script):
    study, count = run_both_ways(lab, script)
    assert (count, study["notes"]) == (2, [])
    assert [len(trial["attempts"]) for trial in lab.trials(study)] == [1] * 4


@pytest.mark.parametrize("command", list(other_pythons(in_ci=None)))
def test_other_pythons_learn_too(lab, command):
    lab.env["PATH"] = f"{Path(command[0]).parent}:{lab.env['PATH']}"
    for script in ALIKE.values():
        assert run_both_ways(lab, script)[1] == 2


@pytest.mark.parametrize(("script", "why"), UNLIKE.values(), ids=UNLIKE)
def test_a_trial_whose_import_could_differ_runs_again_without_it(lab, script, why):
    study, _ = run_both_ways(
        lab, f"os.mkdir('made-' + X + '-' + os.getenv('HPD_STUDY', ''))\n{script}"
    )
    assert [len(trial["attempts"]) for trial in lab.trials(study)] == [1, 1, 2, 1]
    (note,) = study["notes"]
    assert re.match(f"Each trial imports slow by itself, as .*{why}", note)


@pytest.mark.parametrize(
    ("addition", "why"),
    [
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "thread"),
        ("random.seed(1)", "seeds or draws"),
        ("logging.basicConfig()", "sets up logging"),
        ("import sys; print(sys.argv[1:])", "reads the command's arguments"),
        ("print(open('made.txt').read())", "made.txt"),
        (
            "if 'hpd template' in open('/proc/self/cmdline').read(): os._exit(1)",
            "exited",
        ),
    ],
)
def test_a_late_import_that_cannot_be_forked_is_left_to_trials(lab, addition, why):
    lab.write("site-packages/slow.py", SLOW + addition)
    study, _ = run_both_ways(lab, "with open('made.txt', 'w') as f: f.write(X)\nimport slow")
    assert [len(trial["attempts"]) for trial in lab.trials(study)] == [1] * 4
    assert why in study["notes"][0]


def test_a_trial_that_does_without_a_learnt_library_runs_once(lab):
    lab.write("site-packages/slow.py", SLOW.replace("base.Layer.forward", "unused"))
    study, _ = run_both_ways(lab, "if X > '1': sys.exit(print(base.patched()))\nimport slow")
    assert [len(trial["attempts"]) for trial in lab.trials(study)] == [1] * 4


def test_no_import_is_learnt_after_a_row_that_a_second_attempt_would_repeat(lab):
    script = "with open('rows.csv', 'a') as f: print(X, file=f)\nos.environ['SETTING'] = X\n"
    space = {"method": "grid", "parameters": {"x": [0, 1, 2]}, "max_concurrent": 1}
    lab.study(f"{TOP}{script}import slow", **space)
    assert sorted(lab.read("rows.csv").split()) == ["0", "1", "2"]


def test_an_import_that_inspects_its_stack_is_learnt_with_hpds_home_in_the_project(lab):
    lab.write("site-packages/slow.py", f"{SLOW}import inspect; inspect.stack()")
    lab.write("../train.py", f"{TOP}import slow")
    space = {"method": "grid", "parameters": {"x": [0, 1, 2]}, "max_concurrent": 1}
    study = lab.write("study.json", json.dumps({"command": "python train.py", **space}))
    assert lab.json("submit", study, "--wait", cwd=lab.home.parent)["notes"] == []
    assert lab.read("../.imports") == "imported\n" * 2


def test_a_trial_with_progress_keeps_it_when_it_has_to_start_again(lab):
    script = """
        import os, signal
        if os.environ["HPD_TRIAL"] == "1":
            os.environ["SETTING"] = "resumed" if os.environ["HPD_ATTEMPT"] != "0" else "new"
        else:
            os.environ["SETTING"] = "new"
        import slow
        mark = os.environ["HPD_TRIAL_DIR"] + "/progress"
        print(slow.SETTING, os.path.exists(mark))
        open(mark, "w").close()
        if slow.SETTING == "new" and os.environ["HPD_TRIAL"] == "1":
            os.kill(os.getppid(), signal.SIGTERM)
            signal.pause()
    """
    study = lab.submit(script, wait=True, run_cap=2, max_concurrent=1)
    assert len(lab.trials(study)[1]["attempts"]) == 2
    assert lab.log(study, 1).endswith("resumed True\n")


def test_a_trial_that_fails_before_a_late_import_costs_the_others_nothing(lab):
    lab.write("train.py", f"{TOP}assert X != '2'\nimport slow")
    space = {"method": "grid", "parameters": {"x": [0, 1, 2, 3]}, "max_concurrent": 1}
    study = lab.submit(wait=True, status=None, **space)
    assert [len(trial["attempts"]) for trial in lab.trials(study)] == [1] * 4
    assert lab.read("../.imports") == "imported\n" * 2


def test_a_console_script_that_reads_its_rank_stays_warm_on_a_card(bench):
    bench.start("--simulate-gpus=1x8GiB")
    bench.write("site-packages/ranked.py", "import os; RANK = os.getenv('LOCAL_RANK')")
    bench.write("tool", "#!/usr/bin/env python\nimport ranked").chmod(0o755)
    (trial,) = bench.study(command="./tool", env={"PYTHONPATH": "site-packages"})
    assert trial["attempts"][0]["start"] == "warm"


def test_a_note_says_that_a_python_which_the_script_starts_is_cold(lab):
    lab.write("inner.py", "import time\nwhile time.process_time() < 0.8: sum(range(10**5))")
    script = "import subprocess, sys; subprocess.run([sys.executable, 'inner.py'])"
    study = lab.submit(script, wait=True, run_cap=2, max_concurrent=1)
    assert "inner.py ...` as a new Python" in study["notes"][0]


IN_CI = ["loop"]
#: Counts the modules of libraries that the trial's own process has loaded from their files.
COUNTER = """
import atexit, os, sys
loaded = []
sys.addaudithook(lambda event, x: event == "exec" and loaded.append(repr(x[0])))
atexit.register(lambda: print("loaded", sum("site-packages" in x for x in loaded)))
"""


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.long])
        for name, project in PROJECTS.items()
        if project.command.startswith("python")
    ],
)
def test_real_libraries_are_imported_by_no_trial_after_the_first(offline, name):
    for file, text in PROJECTS[name].files.items():
        offline.write(file, COUNTER * (file == "train.py") + text)
    study = offline.submit(
        command=PROJECTS[name].command, wait=True, run_cap=3, max_concurrent=1, env=ENV
    )
    assert [[x["start"] for x in t["attempts"]] for t in offline.trials(study)] == [["warm"]] * 3
    first, _, last = (int(offline.log(study, x).split("loaded ")[-1].split()[0]) for x in range(3))
    assert last < first / 10
    assert not [note for note in study["notes"] if "cold" in note or "by itself" in note]
