"""A command of the user's runs when a study ends."""

import json
import sys

import pytest

from tests.support.bench import is_alive, until

TELL = """
import json, os, sys
told = {k: v for k, v in os.environ.items() if k.startswith(("HPD_STUDY", "HPD_BEST", "MINE"))}
with open("told", "a") as file:
    file.write(json.dumps(told | {"argv": sys.argv[1:]}) + "\\n")
"""
TRAIN = """
import hpd
with hpd.checkpoint(0) as folder:
    (folder / "weights").touch()
hpd.report(step=0, loss=hpd.params()["x"])
"""


def told(bench, times):
    until(lambda: bench.read("told").count("\n") >= times)
    return [json.loads(line) for line in bench.read("told").splitlines()]


def test_it_is_told_the_result_each_time_that_the_study_ends(hpd):
    hpd.write("tell.py", TELL)
    name = "a $(touch oops) b"
    study = hpd.submit(
        TRAIN,
        wait=True,
        env={"MINE": "kept"},
        name=name,
        method="grid",
        metric="loss",
        parameters={"x": [2, 1]},
        run_cap=1,
        on_end="python tell.py 'two words' '${trial_dir}'",
    )
    assert "no shell expands ${trial_dir}" in study["notes"][0]
    assert told(hpd, 1) == [
        {
            "HPD_STUDY": "1",
            "HPD_STUDY_NAME": name,
            "HPD_STUDY_STATE": "completed",
            "HPD_STUDY_REASON": "",
            "HPD_STUDY_DIR": study["dir"],
            "HPD_BEST_TRIAL": "0",
            "HPD_BEST_VALUE": "2.0",
            "HPD_BEST_PARAMS": '{"x": 2}',
            "HPD_BEST_CHECKPOINT": study["best"]["checkpoint"],
            "HPD_BEST_DIR": study["best"]["dir"],
            "MINE": "kept",
            "argv": ["two words", "${trial_dir}"],
        }
    ]
    hpd.ctl("extend", "1", "--trials=1")
    assert [each["HPD_BEST_VALUE"] for each in told(hpd, 2)] == ["2.0", "1.0"]
    assert not (hpd.work / "oops").exists()


def test_a_job_that_fails_is_retried_and_is_cancelled(hpd):
    hpd.write("tell.py", TELL)
    hpd.write("job.py", "raise SystemExit('no data')")
    hpd.ctl("submit", "--on-end=python tell.py", "--", "python", "job.py")
    (first,) = told(hpd, 1)
    assert (first["HPD_STUDY_STATE"], first["HPD_BEST_VALUE"]) == ("failed", "")
    assert "no data" in first["HPD_STUDY_REASON"]
    hpd.write("job.py", "wait_for('never')")
    hpd.ctl("retry", "1")
    hpd.ctl("cancel", "1")
    assert [each["HPD_STUDY_STATE"] for each in told(hpd, 2)] == ["failed", "cancelled"]


def test_a_scripts_own_search_submitted_from_python(hpd):
    hpd.write("tell.py", TELL)
    hpd.write(
        "search.py",
        """
        import optuna
        study = optuna.create_study()
        study.enqueue_trial({"x": 3})
        study.optimize(lambda trial: trial.suggest_int("x", 0, 9), n_trials=1)
        """,
    )
    submit = "hpctl.submit(['python', 'search.py'], on_end=['python', Path('tell.py'), 'a b'])"
    hpd.run(sys.executable, "-c", f"import hpctl; from pathlib import Path; {submit}.wait()")
    (only,) = told(hpd, 1)
    assert (only["HPD_BEST_PARAMS"], only["argv"]) == ('{"x": 3}', ["a b"])


def test_its_failure_is_noted_until_it_works(hpd):
    def notes():
        return "\n".join(hpd.json("status", "1")["notes"])

    def write(text):
        hpd.write("tell", f"#!/bin/sh\n{text}\n").chmod(0o755)

    write("")
    hpd.ctl("submit", "--wait", "--on-end=./tell", "--", "sh", "-c", "rm -f tell; false", status=1)
    until(lambda: "on_end could not be started" in notes())
    hpd.ctl("rm", "1")

    write("echo no network; exit 7")
    study = hpd.json("submit", "--wait", "--on-end=./tell", "--", "false", status=1)
    (note,) = until(lambda: hpd.status(study)["notes"])
    assert "on_end exited with status 7" in note
    with open(note.rpartition("See ")[2]) as log:
        assert log.read() == "no network\n"
    write("")
    hpd.ctl("retry", study["id"])
    until(lambda: hpd.status(study)["notes"] == [])


def test_what_cannot_run_is_refused_at_submit(bench):
    for command, remedy in [
        ("notfy me", "on_end: There is no command 'notfy'"),
        ("python missing.py", "on_end: There is no missing.py"),
        ("echo done > file", "sh -c"),
    ]:
        assert remedy in bench.refusal("submit", "--on-end", command, "--", "true")
    bench.write("s.yaml", "command: 'true'\non_end: notfy")
    bench.ctl("submit", "s.yaml", "--dry-run", "--on-end=")


@pytest.mark.parametrize("point", ["decided RunOnEnd", "recorded RunOnEnd", "performed RunOnEnd"])
def test_a_death_of_the_daemon_does_not_leave_it_out(bench, point):
    bench.write("tell.py", TELL)
    bench.start(env={"HPD_FAIL_AT": point})
    doomed = bench.daemon()
    bench.ctl("submit", "--on-end=python tell.py", "--", "true")
    until(lambda: not is_alive(doomed.pid))
    assert not (bench.work / "told").exists()
    bench.start()
    assert [each["HPD_STUDY_STATE"] for each in told(bench, 1)] == ["completed"]
    until(lambda: bench.query("SELECT * FROM notices") == [])


def test_it_outlives_the_daemon_and_is_not_run_again(hpd):
    hpd.write("tell.py", f"{TELL}\nwait_for('go')\nopen('finished', 'w').write('yes')")
    hpd.ctl("submit", "--on-end=python tell.py", "--", "true")
    told(hpd, 1)
    until(lambda: hpd.query("SELECT * FROM notices") == [])
    hpd.kill_daemon()
    hpd.start()
    hpd.touch("go")
    assert hpd.read("finished") == "yes"
    assert len(told(hpd, 1)) == 1
