"""Trials stay warm under `uv run`, and for console scripts, and are as they would be by hand."""

import os
import sys
import zipfile

import pytest

from hpd.protocol.launchers import launcher_of, ranks_for, with_port_option
from hpd.protocol.python_command import parse_python
from hpd.protocol.spec import Resources
from tests.support.bench import until

PROBE = """
import os, sys, lib
def shown(text): return str(text).replace(sys.prefix, "ENV") if ".tmp" in sys.prefix else text
print(shown([sys.argv, sys.orig_argv, sys.executable, sys.path, os.getcwd(), lib.WHERE]))
print(shown([os.environ.get(name) for name in ("VIRTUAL_ENV", "PATH", "SETTING")]), lib.SETTING)
print("imported in a trial" * lib.IS_IN_TRIAL)
"""
LIB = """
import os
WHERE, SETTING, IS_IN_TRIAL = {!r}, os.getenv("SETTING"), "HPD_TRIAL" in list(os.environ)
def main(): import runpy; runpy.run_path("probe.py")
"""
PYPROJECT = """
[project]
name = "project"
version = "0"
requires-python = ">=3.9"
dependencies = ["lib=={}"]
optional-dependencies = {{ more = ["more"] }}
"""


def write_wheel(folder, name, version, source):
    info = f"{name}-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name}-train = {name}:main")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def project(offline, tmp_path):
    for version in "123":
        write_wheel(tmp_path / "wheels", "lib", version, LIB.format(version))
    write_wheel(tmp_path / "wheels", "more", "1", "")
    offline.env |= {"UV_OFFLINE": "1", "UV_PYTHON": sys.executable, "UV_NO_PROGRESS": "1"}
    offline.env |= {"UV_CACHE_DIR": str(tmp_path / "cache"), "PYTHONUNBUFFERED": "1"}
    offline.env = {x: y for x, y in offline.env.items() if "INDEX" not in x and x != "VIRTUAL_ENV"}
    offline.write("../config/uv/uv.toml", f"no-index = true\nfind-links = ['{tmp_path}/wheels']")
    offline.write("pyproject.toml", PYPROJECT.format(1))
    offline.write("other/pyproject.toml", PYPROJECT.format(2))
    for name in ("probe.py", "other/probe.py"):
        offline.write(name, PROBE)
    return offline


def assert_warm_and_alike(bench, command):
    job = bench.json("submit", "--wait", "--", *command.split(), "--flag", "-m")
    (attempt,) = bench.trials(job)[0]["attempts"]
    assert (attempt["start"], attempt["cold_reason"]) == ("warm", None), command
    assert bench.log(job) == bench.run(*command.split(), "--flag", "-m").stdout


def test_a_trial_gets_the_very_environment_that_uv_gives(project):
    project.write(".env", "SETTING='from a file'\nPYTHONPATH=src")
    project.write("inline.py", f'# /// script\n# dependencies = ["lib==3"]\n# ///\n{PROBE}')
    project.write("extra.py", f"import more\n{PROBE}")
    project.write("tool", f"#!/usr/bin/env -S uv run --script\n{PROBE}").chmod(0o755)
    for command in [
        "uv run probe.py",  # no environment has been made yet
        "uv run --no-sync python -B probe.py",
        "uv -q run -m probe",
        "uv run lib-train",
        "uv run --project other probe.py",
        "uv run other/probe.py",
        "uv run --directory other -- python probe.py",
        "uv run --extra more --env-file .env extra.py",
        "env SETTING=given uv run --with lib==2 probe.py",
        "uv run --with=lib==2 lib-train",
        "uv run inline.py",
        "./tool",
    ]:
        assert_warm_and_alike(project, command)


def test_console_scripts_and_executable_scripts_start_warm(project):
    project.run("uv", "sync")
    project.run("uv", "venv", "--relocatable", "a b")
    project.run("uv", "pip", "install", "--python", "a b", "lib")
    project.write("run.py", f"#!/usr/bin/env python3\n{PROBE}").chmod(0o755)
    for folder in (".venv", "a b"):
        project.env["PATH"] = f"{project.work}/{folder}/bin:{project.env['PATH']}"
        for command in ("lib-train", "./run.py", "env SETTING=given ./run.py"):
            assert_warm_and_alike(project, command)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("uv run echo", "echo is not a Python script"),
        ("./run.sh", "./run.sh is not a Python script"),
        ("uv run python -c pass", "the command is not `python SCRIPT` or `python -m MODULE`"),
    ],
)
def test_a_cold_start_says_why(project, command, reason):
    project.write("run.sh", "#!/bin/sh\npython -c pass").chmod(0o755)
    study = project.submit(command=command, run_cap=2, wait=True)
    assert {x["attempts"][0]["cold_reason"] for x in project.trials(study)} == {reason}
    assert f"Trials start cold, because {reason}." in study["notes"]


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_code_is_frozen_and_packages_are_watched_under_uv(project, warm):
    project.run("uv", "sync")
    project.write("../elsewhere/editable.py", "VALUE = 'old'")
    (site_packages,) = project.work.glob(".venv/lib/*/site-packages")
    (site_packages / "editable.pth").write_text(str(project.work.parent / "elsewhere"))
    script = (
        "import os, lib, editable\nprint(editable.VALUE)\nwait_for('go' + os.getenv('HPD_TRIAL'))"
    )
    command = "uv run --with more train.py"
    study = project.submit(script, command=command, run_cap=3, max_concurrent=1, warm_start=warm)
    until(lambda: "old" in project.log(study, 0))
    project.write("../elsewhere/editable.py", "VALUE = 'new'")
    project.write("train.py", "raise SystemExit('edited')")
    project.touch("go0")
    until(lambda: len(project.trials(study)) > 1 and "old" in project.log(study, 1))
    project.write("pyproject.toml", PYPROJECT.format(2))
    project.run("uv", "sync")
    project.touch("go1")
    until(lambda: project.status(study)["state"] == "paused")
    assert "the package lib" in project.ctl("status", study["id"]).stdout


def test_the_environment_of_a_running_trial_outlasts_the_daemon(project):
    script = "import subprocess, sys\nprint('up')\nwait_for('go')\n"
    script += "subprocess.run([sys.executable, '-c', 'import more'], check=True)"
    study = project.submit(script, command="uv run --with more train.py")
    until(lambda: project.log(study))
    project.kill_daemon()
    until(lambda: not project.titled("hpd template"))
    project.start()
    project.touch("go")
    project.ctl("wait", study["id"])
    assert [x["outcome"] for x in project.trials(study)[0]["attempts"]] == ["completed"]


def test_a_script_that_is_missing_is_refused(project):
    refusal = project.refusal("submit", "--", "uv", "run", "--directory", "other", "prob.py")
    assert "Did you mean other/probe.py?" in refusal
    assert not os.path.exists(project.work / "other/.venv")


@pytest.mark.parametrize(
    "runner", ["uv run --extra run", "poetry run", "pixi run -e gpu", "conda run -n run", "pdm run"]
)
def test_a_runners_command_is_read_as_the_one_that_it_runs(runner):
    words, two = runner.split(), Resources(gpus=2)
    command = parse_python([*words, "python", "-u", "train.py", "-m", "x"])
    assert (command.target, command.is_module, command.arguments) == ("train.py", False, 2)
    assert ranks_for([*words, "python", "train.py"], two) == 2
    assert ranks_for([*words, "torchrun", "train.py"], two) == 1
    assert ranks_for([*words, "axolotl", "train"], two) == 1
    argv, at = with_port_option([*words, "accelerate", "launch", "train.py"])
    assert argv[at - 2 :] == ["launch", "--main_process_port", "", "train.py"]


def test_uv_needs_no_python_in_its_command():
    assert ranks_for(["uv", "run", "train.py"], Resources(gpus=2)) == 2
    assert launcher_of(["uv", "run", "-m", "torch.distributed.run", "x.py"]) == ("torchrun", 4)
