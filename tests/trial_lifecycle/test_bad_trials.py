"""A bad trial costs one trial, leaves no process, and says what really happened."""

from pathlib import Path

import pytest

from hpd.trial.logfile import HEAD, PIECE
from tests.support.bench import is_alive, until

FAULTS = {
    "exception": (
        "raise ValueError('the real cause')",
        "exit status 1: ValueError: the real cause",
    ),
    "long message": ("raise KeyError(list(range(20_000)))", "exit status 1: KeyError: [0, 1, 2"),
    "segfault": ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV"),
    "abort": ("os.abort()", "killed by SIGABRT"),
    "sigkill": ("os.kill(os.getpid(), 9)", "killed by SIGKILL"),
    "group": ("os.killpg(0, 15)", "killed by SIGTERM"),
    "nan": ("print('loss=nan'); sys.exit()", "reported NaN for loss"),
    "silent": ("print('eval_loss=1'); sys.exit()", "Did you mean eval_loss?"),
    "status": ("print('loss=0'); sys.exit('no data')", "exit status 1: no data"),
    "hang": ("time.sleep(600)", "timed out after 3s"),
}


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_each_fault_fails_only_its_own_trial(hpd, warm):
    trials = hpd.study(
        f"""
        import os, sys, time, hpd
        exec({ {name: code for name, (code, _) in FAULTS.items()}!r}.get(hpd.params()["fault"], ""))
        print("loss=5")
        """,
        method="grid",
        metric="loss",
        parameters={"fault": [*FAULTS, "none"]},
        timeout=3,
        warm_start=warm,
    )
    *bad, good = trials
    for trial, (_, cause) in zip(bad, FAULTS.values(), strict=True):
        assert (trial["state"], trial["value"]) == ("failed", None)
        assert cause in trial["reason"]
    assert {t["attempts"][0]["start"] for t in trials} == {"warm" if warm else "cold"}
    assert hpd.json("best", "study")["number"] == good["number"]
    assert not hpd.titled("train.py")


def test_nan_is_recorded_as_such_and_never_wins(hpd):
    study = hpd.submit(
        "import hpd; hpd.report(score=float(hpd.params()['x']))",
        wait=True,
        method="grid",
        metric={"name": "score", "goal": "maximize"},
        parameters={"x": ["nan", "-2", "-1"]},
        max_concurrent=1,
    )
    assert study["best"]["value"] == -1
    assert hpd.trials(study)[0]["metrics"] == {"score": "NaN"}


def test_a_study_of_nothing_but_nan_fails(hpd):
    study = hpd.submit("print('loss: nan')", wait=True, status=1, metric="loss", run_cap=3)
    assert (study["state"], study["best"]) == ("failed", None)
    assert "NaN" in study["reason"]


def test_a_trial_that_dies_on_import_shows_its_status_and_traceback(hpd):
    (trial,) = hpd.study("import json\nimport no_such_package", status=1)
    assert (
        trial["reason"] == "exit status 1: ModuleNotFoundError: No module named 'no_such_package'"
    )
    assert 'train.py", line 2' in trial["output_tail"]


def test_a_study_whose_first_trials_fail_alike_stops_early_and_can_be_retried(hpd):
    hpd.write("train.py", "import sys\nraise KeyError(sys.argv[1])")
    hpd.write(
        "s.yaml",
        """
        command: python train.py
        metric: {name: loss}
        parameters: {x: {min: 0.0, max: 1.0}}
        run_cap: 20
        max_concurrent: 2
        """,
    )
    shown = hpd.ctl("submit", "s.yaml", "--wait", status=1).stderr
    assert "stopped early" in shown
    assert "raise KeyError(sys.argv[1])" in shown
    assert len(hpd.json("trials", "s")) <= 6
    hpd.write("train.py", "print('loss=1')")
    hpd.ctl("retry", "s", "0")
    assert hpd.json("wait", "s", status=1)["counts"]["completed"] == 1
    hpd.ctl("retry", "s")
    assert hpd.json("wait", "s")["counts"] == {"completed": 20}


@pytest.mark.long
def test_gigabytes_of_binary_output_are_capped_to_head_and_tail(hpd):
    study = hpd.submit(
        """
        import os, sys
        print("the first words")
        noise = os.urandom(2**20)
        for block in range(2048):
            sys.stdout.buffer.write(noise if block % 16 == 0 else bytes(2**20))
        print("\\nloss=0.25\\nthe last words")
        """,
        wait=True,
        metric="loss",
    )
    assert hpd.trials(study)[0]["metrics"] == {"loss": 0.25}
    stored = sum(path.stat().st_size for path in Path(study["dir"]).rglob("*") if path.is_file())
    assert stored <= HEAD + 2 * PIECE
    log = hpd.log(study)
    assert log.startswith("the first words\n")
    assert "GiB of output left out]" in log
    assert log.endswith("the last words\n")
    assert hpd.daemon().memory_info().rss < 200 * 2**20


ESCAPE = """
    import os, signal, time
    def announce():
        with open("pids", "a") as file:
            file.write(f"{os.getpid()}\\n")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            announce()
            os.execve("/bin/sleep", ["sleep", "600"], {})
        os._exit(0)
    announce()
    wait_for("go")
"""


@pytest.mark.parametrize("ending", ["exit", "cancel"])
def test_children_that_escape_and_ignore_sigterm_do_not_survive(hpd, ending):
    study = hpd.submit(ESCAPE)
    until(lambda: len(hpd.read("pids").split()) == 2)
    if ending == "exit":
        hpd.touch("go")
        assert hpd.json("wait", study["id"])["state"] == "completed"
    else:
        assert hpd.json("cancel", study["id"])["state"] == "cancelled"
    assert not any(map(is_alive, hpd.read("pids").split()))


def test_garbage_on_the_report_channel_harms_nobody(hpd):
    (trial,) = hpd.study(
        """
        import os, hpd
        from hpd.trial import channel, sockets
        sockets.connect(os.environ["HPD_CHANNEL"]).sendall(b"\\0\\0\\0\\2\\xc1\\xc1")
        hpd.report(loss=4)
        """,
        metric="loss",
    )
    assert trial["value"] == 4


def test_a_trial_can_be_cancelled_while_its_imports_hang(hpd):
    hpd.write("site-packages/slow.py", "open('importing', 'w').write('1'); wait_for('never')")
    study = hpd.submit("import slow", env={"PYTHONPATH": "site-packages"})
    hpd.read("importing")
    assert hpd.json("cancel", study["id"])["state"] == "cancelled"
    until(lambda: not hpd.titled("hpd template"), 5)
