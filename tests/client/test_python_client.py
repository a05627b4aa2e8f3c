"""`import hpctl`, as scripts and notebooks use it, and what it shares with `hpctl submit`."""

import json
import math
import os
import re
import signal
import socket
import sys
from itertools import pairwise

import msgspec
import numpy
import pytest
from jupyter_client import KernelManager

import hpctl
from hpd.protocol import framing
from hpd.protocol.messages import Envelope, Refused, Request
from tests.client.test_pbt_commands import CLIMB, PAIR
from tests.support.bench import ROOT, until

ECHO = {"command": ["echo", "loss=${x}"], "metric": "loss", "method": "grid"}
GATED = "wait_for('go')\nprint('loss=1')"


@pytest.fixture(autouse=True)
def at_the_bench(bench, monkeypatch):
    monkeypatch.chdir(bench.work)
    for name in os.environ.keys() - bench.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in {**bench.env, "HPD_HOME": str(bench.home)}.items():
        monkeypatch.setenv(name, value)


def refusal(call, *arguments, **options):
    with pytest.raises(hpctl.Refusal) as caught:
        call(*arguments, **options)
    return str(caught.value)


def test_the_examples_in_the_docs_run(hpd):
    hpd.write("train.py", "print('loss=0.25')")
    page = (ROOT / "docs/python.md").read_text()
    hpd.write("examples.py", "\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    output = hpd.run("python", "examples.py").stdout
    assert re.search(r"\{'lr': .*loss +lr +batch.*\nloss=0.25\n$", output, re.S)
    assert hpctl.study("spam").status().state == "cancelled"
    methods = [name for name in dir(hpctl.Study) if name[0] != "_"]
    assert [x for x in hpctl.__all__ + methods if not re.search(rf"[`.]{x}\b", page)] == []


def test_a_users_script_is_type_checked(bench):
    bench.write(
        "user.py",
        """
        from pathlib import Path
        from typing import assert_type
        import hpctl

        study = hpctl.submit(Path("study.yaml"), gpus=1, timeout="2h")
        hpctl.submit(["python", Path("train.py"), "--lr", 0.1], intercept=False)
        assert_type(hpctl.dry_run({"command": "true"}).samples[0].command, list[str])
        assert_type(study.wait(timeout=3).best, hpctl.Trial | None)
        assert_type(study.best().pareto_front[0].attempts[0], hpctl.Attempt)
        hpctl.submit("study.yaml", gpus="one")
        hpctl.sumbit("study.yaml")
        """,
    )
    bench.write(
        "mypy.ini", "[mypy]\n[mypy-pandas.*]\nfollow_imports=skip\nfollow_imports_for_stubs=1"
    )
    env = {"MYPYPATH": f"{ROOT}:{ROOT / 'client'}"}
    found = bench.run("mypy", "--strict", "--follow-imports=silent", "user.py", env=env, status=1)
    assert re.findall(r"^(\S+): error", found.stdout, re.M) == ["user.py:10", "user.py:11"]


def test_names_load_on_first_use(bench):
    script = """
import sys, hpctl
print([x for x in sys.modules if x.startswith(("hpctl.", "hpd", "click", "msgspec"))])
from hpctl import *
print([x for x in ("pandas", "yaml", "IPython") if x in sys.modules])
"""
    assert bench.run("python", "-c", script).stdout == "[]\n[]\n"


def test_a_study_is_submitted_read_and_removed(bench, capsys, monkeypatch):
    bench.start("--simulate-gpus=1x8GiB")
    study = hpctl.submit({**ECHO, "parameters": {"x": numpy.arange(1, 3)}, "colour": 1}, gpus=0)
    status = study.wait()
    assert capsys.readouterr().err.count("note: study: colour") == 1
    assert msgspec.to_builtins(status) == json.loads(json.dumps(bench.json("status", study.id)))
    assert "(echo) completed: 2/2 trials (2 completed); best loss=1 (trial 0)" in repr(status)
    assert repr(study.trials()[1]) == "<Trial 1 completed: value 2; x=2>"
    assert isinstance(study.best(), hpctl.Trial)
    assert (study.best().params, study.best().command) == ({"x": 1}, ["echo", "loss=1"])
    assert study.logs(numpy.int64(1)) == "loss=2\n"
    assert hpctl.studies() == [study] == [hpctl.study("echo")]
    assert "8 GiB free" in repr(hpctl.gpus())
    assert "not a whole number" in refusal(study.logs, "1")
    assert "Give seconds" in refusal(study.wait, "5m")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("HPD_HOME", str(bench.work))
        assert "Set HPD_HOME back" in refusal(study.remove)
        with pytest.raises(hpctl.NoDaemon, match="hpd start"):
            hpctl.studies()
    study.remove()
    assert "no study" in refusal(study.status)


def test_a_failed_job_raises_and_can_be_retried(hpd, capsys):
    job = hpctl.submit(["cat", hpd.work / "data"])
    with pytest.raises(hpctl.StudyFailed, match=r"study 1 \(cat\) failed"):
        job.wait(progress=False)
    assert capsys.readouterr().err == ""
    assert job.wait(check=False).state == "failed"
    assert "1 failed like trial 0" in repr(job.why())
    hpd.write("data", "é")
    job.retry()
    assert job.wait().state == "completed"
    assert job.logs() == "é"
    assert "No such file" in job.logs(attempt=0)


def test_waiting_times_out_detaches_and_rides_through_a_restart(hpd):
    hpd.write("train.py", GATED)
    study = hpctl.submit({"command": "python train.py", "metric": "loss"})
    until(lambda: study.status().counts.get("running"))
    with pytest.raises(hpctl.WaitTimeout, match="It goes on"):
        study.wait(0.2)
    script = "import hpctl; print(hpctl.study(1).wait().best.value)"
    impatient, patient = (hpd.spawn("python", "-c", script) for _ in range(2))
    assert "0/1 trials" in impatient.stderr.readline()
    impatient.send_signal(signal.SIGINT)
    assert "hpctl.study(1).wait()" in impatient.communicate()[1]
    assert "0/1 trials" in patient.stderr.readline()
    updates = study.updates(timeout=60)
    assert next(updates).state == "running"
    hpd.kill_daemon()
    with pytest.raises(TimeoutError):
        study.wait(0.2)
    hpd.touch("go")
    hpd.start()
    assert list(updates)[-1].state == "completed"
    assert patient.communicate()[0] == "1.0\n"


def test_a_nan_among_the_best_trials_metrics_is_no_change(hpd):
    gate = "import sys\nif sys.argv[1] == '1':\n    wait_for('go')\n"
    hpd.write("train.py", gate + "print('loss=1 grad_norm=nan')")
    keys = {"command": "python train.py ${x}", "parameters": {"x": {"values": [0, 1]}}}
    study = hpctl.submit(ECHO | keys)
    until(lambda: study.status().best)
    assert math.isnan(study.status().best.metrics["grad_norm"])
    seen = []
    with pytest.raises(hpctl.WaitTimeout):
        seen.extend(map(msgspec.msgpack.encode, study.updates(timeout=0.5)))
    assert seen
    assert all(before != after for before, after in pairwise(seen))


def test_a_population_is_paused_resumed_and_traced(hpd):
    hpd.write("train.py", CLIMB)
    study = hpctl.submit({"command": "python train.py", **PAIR})
    until(lambda: [trial.step for trial in study.trials()] == [1, 1])
    with pytest.raises(hpctl.WaitTimeout, match="had not paused"):
        study.pause(wait=True, timeout=0.1)
    hpd.touch("go")
    assert study.pause(wait=True).state == "paused"
    assert "such as 6GiB" in refusal(study.resume, max_size=6)
    assert study.resume(max_size="1GiB").checkpoints_budget == 2**30
    assert " rounds; " in repr(study.wait())
    assert [stage.params["rate"] for stage in study.ancestry()] == [2, 4, 8]
    assert study.ancestry(0) == [hpctl.Stage(0, 0, 0, 4, {"rate": 2, "tag": "=1+1"})]
    frame = study.dataframe()[["member", "parent", "parent_step"]].head(4)
    assert frame.fillna(-1).to_numpy().tolist() == [[0, -1, -1], [1, -1, -1], [1, 0, 2], [0, 2, 4]]


def test_the_dataframe_keeps_every_name_apart(hpd, monkeypatch):
    study = hpctl.submit(
        {
            "command": ["sh", "-c", "echo loss=${loss} seconds=7; exit ${loss}"],
            "method": "grid",
            "metric": ["loss", "seconds"],
            "parameters": {
                "loss": range(2),
                "state": "on",
                "net": {"parameters": {"head": {"values": [{"size": 2**60 + 1}, None]}}},
            },
        }
    )
    study.wait()
    frame = study.dataframe().sort_values(["params.loss", "net.head.size"])
    assert list(frame["state"]) == ["completed"] * 2 + ["failed"] * 2
    assert list(frame["loss"].fillna(-1)) == [0, 0, -1, -1]
    assert list(frame["metrics.loss"]) == [0, 0, 1, 1]
    assert list(frame["values.seconds"].dropna()) == [7, 7]
    assert list(frame["net.head.size"].dropna()) == [2**60 + 1] * 2
    assert set(frame["params.state"]) == {"on"}
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="-m pip install pandas"):
        study.dataframe()


@pytest.mark.parametrize(
    "keys", [{"n_trials": 3}, {"parameters": {"x": {"min": 2, "max": 1}}}, {"timeout": "soon"}]
)
def test_a_dict_is_refused_in_the_words_of_a_file(bench, keys):
    study = {"command": "true", **keys}
    bench.write("s.json", json.dumps(study))
    of_file = refusal(hpctl.dry_run, "s.json")
    assert refusal(hpctl.dry_run, study) == of_file.replace("s.json:1", "study")


@pytest.mark.parametrize(
    ("work", "options", "words"),
    [
        ("python train.py --lr 1", {}, "as a list of words"),
        ("train.py", {}, "as a list of words"),
        ("my study.yaml", {}, "cannot read this file"),
        ([], {}, "Cannot submit []"),
        (len, {}, "Cannot submit <built-in"),
        (["echo", None], {}, "None cannot be a word"),
        (["echo", "\0"], {}, "holds a NUL"),
        (["python", "gone.py"], {}, "There is no gone.py"),
        ("gone.ipynb", {}, "There is no gone.ipynb"),
        (["true"], {"gpus": 0.5}, "gpus: '0.5' is not a valid integer"),
        (["true"], {"memory": 6}, "such as 6GiB"),
        (["true"], {"gpu": 1}, "Did you mean gpus?"),
        (["true"], {"wait": True}, "Call .wait()"),
        ({**ECHO, "parameters": {"x": [len]}}, {}, "parameters.x[0]: <built-in function len>"),
        ({**ECHO, "parameters": {"x": {1, 2}}}, {}, "Give a list"),
        ({**ECHO, "parameters": {"x": range(10**12)}}, {}, "more than 100,000 items"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(work, options, words):
    assert words in refusal(hpctl.submit, work, **options)


def test_a_notebook_is_a_python_job(bench):
    bench.write("nb.ipynb", "{}")
    for words in (["nb.ipynb"], ["--", "nb.ipynb", "--fast"]):
        found = bench.json("submit", "--dry-run", *words)
        command = ["python", *(word for word in words if word != "--")]
        assert (found["name"], found["samples"][0]["command"]) == ("nb", command)
    assert hpctl.dry_run(bench.work / "nb.ipynb").name == "nb"


@pytest.mark.parametrize(
    ("command", "variable", "expected"),
    [
        (["hpctl", "submit", "--", "true"], "", True),
        (["hpctl", "submit", "--", "true"], "Off", False),
        (["hpctl", "submit", "--no-intercept", "--", "true"], "1", False),
        (["hpctl", "submit", "s.yaml"], "1", False),
        (["hpctl", "submit", "--no-intercept", "s.yaml"], "", False),
        (["python", "-c", "import hpctl; hpctl.submit(['true'])"], "", True),
        (["python", "-c", "import hpctl; hpctl.submit(['true'], intercept=False)"], "", False),
    ],
)
def test_only_jobs_ask_for_interception(bench, command, variable, expected):
    bench.write("s.yaml", "command: 'true'")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("hpd.sock")
        listener.listen()
        client = bench.spawn(*command, env={"HPD_HOME": ".", "HPD_INTERCEPT": variable})
        with listener.accept()[0] as peer, peer.makefile("rb") as stream:
            request = msgspec.msgpack.decode(framing.read(stream, Envelope).request, type=Request)
            peer.sendall(framing.encode(Refused("heard")))
    assert "heard" in client.communicate()[1]
    assert request.intercept is expected


def test_a_kernels_trials_get_its_python_and_not_its_variables(hpd, tmp_path, monkeypatch):
    hpd.write("other/python", "#!/bin/sh\nexit 9").chmod(0o755)
    hpd.write(
        "train.py",
        """
        import os, sys
        print(sys.executable, [x for x in os.environ if x.startswith(("MPLB", "JPY_", "FORCE_"))])
        """,
    )
    cell = """
import hpctl, os
assert "inline" in os.environ["MPLBACKEND"]
for work in (["python", "train.py"], {"program": "train.py"}, ["sh", "-c", "python train.py"]):
    study = hpctl.submit(work)
    study.wait()
    print(study.logs(), end="")
"""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PATH", f"{hpd.work / 'other'}:/usr/bin:/bin")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"), ip="k")
    manager.start_kernel()
    client, said = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute_interactive(cell, output_hook=lambda x: said.append(x["content"]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", said
    out, err = (
        "".join(x["text"] for x in said if x.get("name") == n) for n in ("stdout", "stderr")
    )
    assert out == f"{sys.executable} []\n" * 3
    assert "\r[" in err
    assert "\x1b" not in err
