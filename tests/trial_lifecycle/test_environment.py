"""Trials run where, and with what, the user submitted them."""

import json
import os
import sys
import venv

import pytest

both_ways = pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])


@both_ways
def test_the_submitters_interpreter_directory_and_variables_are_used(bench, warm):
    """The daemon has a bare environment, as under systemd, and the user's has no hpd or msgspec."""
    bench.start(cwd="/", env={"ONLY_THE_DAEMON": "1"}, umask=0o077)
    venv.create(bench.work / "env", symlinks=True)
    bench.write("data/value", "0.125")
    bench.write(
        "train.py",
        """
        import importlib.util, json, os, sys
        import hpd
        hpd.report(loss=float(open("data/value").read()))
        with open("seen", "w") as file:
            json.dump([sys.prefix, importlib.util.find_spec("msgspec"), dict(os.environ)], file)
        """,
    )
    bench.write(
        "s.json", json.dumps({"command": "python train.py", "metric": "loss", "warm_start": warm})
    )
    env = {"PATH": f"{bench.work}/env/bin:{bench.env['PATH']}", "MINE": "caf\udce9"}
    best = bench.json("submit", "s.json", "--wait", env=env, umask=0o027)["best"]
    assert (best["value"], best["attempts"][0]["start"]) == (0.125, "warm" if warm else "cold")
    prefix, msgspec, variables = json.loads(bench.read("seen"))
    assert (prefix, msgspec) == (str(bench.work / "env"), None)
    assert "ONLY_THE_DAEMON" not in variables
    expected = {"HPD_STUDY": "1", "HPD_TRIAL": "0", "HPD_ATTEMPT": "0", "HPD_PARAMS": "{}"}
    expected |= {
        "HPD_TRIAL_DIR": best["dir"],
        "HPD_HOME": str(bench.home),
        "CUDA_VISIBLE_DEVICES": "",
    }
    assert variables | expected | {"MINE": "caf\udce9"} == variables
    assert (bench.work / "seen").stat().st_mode & 0o777 == 0o640


@both_ways
def test_a_value_is_one_argument_whatever_it_holds(hpd, warm):
    values = ["a b", "$(touch oops); 'q' \"r\"", "${trial_dir}", "日本\n語", "--help", ""]
    trials = hpd.study(
        "import json, os, sys; json.dump(sys.argv[1:], open(os.environ['HPD_TRIAL'], 'w'))",
        method="grid",
        parameters={"text": values},
        warm_start=warm,
    )
    assert [json.loads(hpd.read(str(t["number"]))) for t in trials] == [
        [f"--text={x}"] for x in values
    ]


@pytest.mark.parametrize(
    ("cpus", "env", "first_line", "threads"),
    [
        (1, {}, "", 1),
        (2, {}, "", 2),
        (1, {"OMP_NUM_THREADS": "2"}, "", 2),
        (1, {}, "import os; os.environ['OMP_NUM_THREADS'] = '2'", 2),
    ],
    ids=["one core", "two cores", "the user's variable wins", "the script's wins"],
)
def test_thread_counts_follow_the_lease(hpd, cpus, env, first_line, threads):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenBLAS takes no more threads than there are cores")
    (trial,) = hpd.study(
        f"""
        {first_line}
        import numpy, threadpoolctl
        print("threads =", threadpoolctl.threadpool_info()[0]["num_threads"])
        """,
        metric={"name": "threads", "goal": "minimize"},
        resources={"cpus": cpus},
        env=env,
    )
    assert (trial["value"], trial["attempts"][0]["start"]) == (threads, "warm")


@both_ways
def test_the_users_own_sitecustomize_still_runs(hpd, warm):
    hpd.write("lib/sitecustomize.py", "MARK = 7")
    (trial,) = hpd.study(
        "import sitecustomize; print('mark =', sitecustomize.MARK)",
        metric={"name": "mark", "goal": "minimize"},
        warm_start=warm,
        env={"PYTHONPATH": "lib"},
    )
    assert trial["value"] == 7


def test_a_job_can_use_hpctl(hpd):
    assert '"name": "hpctl"' in hpd.ctl("submit", "--wait", "--", "hpctl", "ls", "--json").stdout


@pytest.mark.parametrize(("options", "start"), [("", "warm"), ("-E", "cold")])
def test_a_wrapper_around_python_runs_the_script_once_for_each_trial(hpd, options, start):
    """As pyenv's does. One that hides hpd's start-up hook must not run the script as a template."""
    wrapper = hpd.write(
        "bin/python", f'#!/bin/sh\nexport WRAPPED=1\nexec {sys.executable} {options} "$@"'
    )
    wrapper.chmod(0o755)
    trials = hpd.study(
        "import os; print(os.environ['WRAPPED'], file=open('runs', 'a'))",
        command="bin/python train.py",
        run_cap=2,
    )
    assert [trial["attempts"][0]["start"] for trial in trials] == [start] * 2
    assert hpd.read("runs").replace("\n", "") == "11"


@pytest.mark.parametrize("command", ["python train.py", "sh -c 'python train.py'"])
def test_the_submitters_resource_limits_are_used(hpd, command):
    hpd.write("train.py", "import resource; print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])")
    assert (
        hpd.run("sh", "-c", f"ulimit -Sn 333; hpctl submit --wait -- {command}").stdout == "333\n"
    )
