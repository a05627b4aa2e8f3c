"""The commands, as a user meets them."""

import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from tests.support.bench import until

SQUARE = "import hpd; print(f\"loss={(hpd.params()['x'] - 2) ** 2}\")"
GRID = {"method": "grid", "metric": "loss", "parameters": {"x": [0, 1, 2, 3]}}


def test_json_has_the_fixed_fields(hpd):
    study = hpd.submit(SQUARE, wait=True, name="square", **GRID)
    assert study | {"id": 1, "name": "square", "state": "completed", "reason": None} == study
    assert hpd.json("ls") == [study] == [hpd.json("status", "square")] == [hpd.json("wait", "1")]
    best = hpd.json("best", "square")
    assert best | study["best"] == best
    assert best | {"number": 2, "params": {"x": 2}, "value": 0, "checkpoint": None} == best
    assert (
        best["attempts"][0] | {"node": "local", "gpus": [], "outcome": "completed"}
        == best["attempts"][0]
    )
    assert Path(best["dir"]).is_dir()
    assert Path(best["dir"]).is_relative_to(study["dir"])
    assert hpd.json("logs", "square", "2") == {"output": "loss=0\n"}
    assert hpd.json("gpus") == []


def test_json_holds_a_file_name_that_is_not_utf_8(hpd):
    name = os.fsdecode(b"caf\xe9")
    hpd.write("train.py", "")
    assert hpd.json("init", "train.py", "-o", f"{name}.yaml")["file"] == f"{name}.yaml"
    hpd.ctl("submit", "--wait", "--", "true")
    assert Path(hpd.json("export", "1", "-o", f"{name}.csv")["path"]).is_file()


def test_tables_show_the_results(hpd):
    hpd.submit(SQUARE, wait=True, name="square", **GRID)
    assert hpd.ctl("ls").stdout.splitlines()[1].split()[:4] == ["1", "square", "completed", "4/4"]
    assert hpd.ctl("trials", "1").stdout.splitlines()[1].split()[:3] == ["0", "completed", "4"]
    assert "loss=0 (trial 2)" in hpd.ctl("status", "square").stdout


def test_the_rerun_command_works_and_shows_no_secret(hpd):
    hpd.env["TOKEN"] = "hunter 2"
    hpd.submit(
        "import os, sys; os.listdir(sys.argv[2]); print('loss=1', sys.argv[1:])",
        wait=True,
        command="python train.py --key=${envvar:TOKEN} ${trial_dir}",
        metric="loss",
        parameters={"text": "a b; $(touch oops)"},
    )
    shown = (
        hpd.ctl("best", "1", "--json").stdout + hpd.ctl("submit", "study.json", "--dry-run").stdout
    )
    assert "hunter" not in shown + (hpd.home / "hpd.log").read_text()
    again = hpd.run("sh", "-c", hpd.json("best", "1")["rerun"], cwd="/").stdout
    assert again == "loss=1 ['--key=hunter 2', 'rerun-1-0', '--text=a b; $(touch oops)']\n"


def test_a_job_shows_its_output_and_ends_by_its_status(hpd):
    result = hpd.ctl(
        "submit", "--wait", "--", "sh", "-c", "echo ${HPD_TRIAL} $0; echo 2 >&2", "--json"
    )
    assert result.stdout == "0 --json\n2\n"
    result = hpd.ctl(
        "submit", "--wait", "--name=bad", "--", "sh", "-c", "echo why; exit 7", status=1
    )
    assert result.stdout == "why\n"
    assert "exit status 7: why" in result.stderr
    hpd.ctl("wait", "bad", status=1)
    assert hpd.json("submit", "--wait", "--", "echo", "not json")["state"] == "completed"


def test_a_closed_pipe_ends_a_cold_command_as_it_would_in_a_shell(hpd):
    assert hpd.ctl("submit", "--wait", "--", "sh", "-c", "yes | head -1").stdout == "y\n"


def test_logs_follow_until_the_trial_ends(hpd):
    study = hpd.submit("print('one'); wait_for('go'); print('two')")
    follower = hpd.spawn("hpctl", "logs", "-f", study["id"])
    assert follower.stdout.readline() == "one\n"
    hpd.touch("go")
    assert (follower.communicate()[0], follower.returncode) == ("two\n", 0)


def test_ctrl_c_detaches_and_says_how_to_come_back(hpd):
    study = hpd.submit(f"{SQUARE}; hpd.params()['x'] == 3 and wait_for('go')", **GRID)
    waiter = hpd.spawn(
        "hpctl", "wait", study["id"], preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    until(lambda: "3/4 trials, best loss=0 (trial 2)" in waiter.stderr.readline())
    waiter.send_signal(signal.SIGINT)
    assert "hpctl wait 1" in waiter.communicate()[1]
    assert waiter.returncode == 130
    hpd.touch("go")
    assert hpd.json("wait", "1")["counts"] == {"completed": 4}


def test_cancel_one_trial_then_all_then_retry(hpd):
    study = hpd.submit(f"wait_for('go'); {SQUARE}", max_concurrent=2, **GRID)
    assert hpd.json("cancel", "1", "0")["counts"] == {"cancelled": 1, "running": 2}
    assert "hpctl cancel 1" in hpd.refusal("rm", "1")
    assert hpd.json("cancel", "1")["counts"] == {"cancelled": 3}
    hpd.ctl("wait", "1", status=1)
    hpd.touch("go")
    hpd.ctl("retry", "1", "1")
    assert hpd.json("wait", "1", status=1)["counts"] == {"cancelled": 2, "completed": 1}
    assert "is completed" in hpd.refusal("retry", "1", "1")
    hpd.ctl("retry", "1")
    assert hpd.json("wait", "1")["counts"] == {"completed": 4}
    assert [len(trial["attempts"]) for trial in hpd.trials(study)] == [2, 2, 2, 1]


def test_extend_goes_on_along_the_grid_and_never_past_it(hpd):
    study = hpd.submit(SQUARE, wait=True, run_cap=2, **GRID)
    assert "at most 2" in hpd.refusal("extend", "1", "--trials=3")
    hpd.ctl("extend", "1", "--trials=2")
    hpd.ctl("wait", "1")
    assert [trial["params"]["x"] for trial in hpd.trials(study)] == [0, 1, 2, 3]


def test_rm_deletes_the_folder_follows_no_link_and_ids_are_not_reused(hpd):
    kept = hpd.write("data/kept", "mine")
    study = hpd.submit(
        "import os; os.symlink(os.path.abspath('data'), os.environ['HPD_TRIAL_DIR'] + '/link')",
        wait=True,
        name="../../data",
    )
    hpd.ctl("rm", "../../data")
    assert (hpd.json("ls"), Path(study["dir"]).exists(), kept.read_text()) == ([], False, "mine")
    assert hpd.json("submit", "--", "true")["id"] == 2


def test_a_name_means_the_newest_study(hpd):
    for _ in range(2):
        hpd.ctl("submit", "--name=twin", "--", "true")
    assert hpd.json("status", "twin")["id"] == 2
    assert "Did you mean 'twin'?" in hpd.refusal("status", "twim")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("submit", "hpctl submit -- python"),
        ("submit python train.py", "hpctl submit -- python"),
        ("submit missing.yaml", "missing.yaml"),
        ("submit typo.yaml", "run_cap"),
        ("submit -- pyhton train.py", "PATH"),
        ("submit -- python trian.py", "There is no trian.py"),
        ("submit -- train.py", "python train.py"),
        ("submit --gpus 1 -- true", "Set `gpus` to 0"),
        ("submit --cpus 9 -- true", "9 cores, and the pool has 8"),
        ("submit --memory 900TiB -- true", "Lower `memory`"),
        ("submit --memory 6 -- true", "6GiB"),
        ("submit --timeout soon -- true", "90m"),
        ("status nothing", "hpctl ls"),
        ("list", "Did you mean `hpctl ls`?"),
    ],
)
def test_mistakes_are_refused_with_the_remedy(hpd, arguments, remedy):
    hpd.write("train.py", "")
    hpd.write("typo.yaml", "command: python train.py\nrun_cpa: 3")
    assert remedy in hpd.refusal(*arguments.split())
    assert hpd.json("ls") == []


def test_a_dry_run_shows_commands_and_submits_nothing(bench):
    bench.write("train.py", "")
    bench.write("s.yaml", "command: python train.py\nmethod: grid\nparameters: {lr: [1e-5, 0.1]}")
    assert "python train.py --lr=1e-05\n" in bench.ctl("submit", "s.yaml", "--dry-run").stdout
    bench.start()
    assert len(bench.json("submit", "s.yaml", "--dry-run")["samples"]) == 2
    assert "the pool has 8" in bench.refusal("submit", "s.yaml", "--dry-run", "--cpus=99")
    assert bench.json("ls") == []


def test_escape_sequences_never_reach_a_terminal(hpd):
    evil = "a\x1b]0;title\x07\x1b[2Jb"
    hpd.submit(
        "import sys; sys.exit(sys.argv[1])", wait=True, status=1, name="n", parameters={"p": evil}
    )
    hpd.ctl("submit", "--wait", f"--name={evil}", "--", "true")
    for command in ("ls", "status 1", "trials 1", "logs 1", "wait 2", "ls --json"):
        screen, terminal = pty.openpty()
        hpd.spawn("hpctl", *command.split(), stdout=terminal).communicate()
        shown = os.read(screen, 65536)
        os.close(screen)
        os.close(terminal)
        assert b"b" in shown
        assert not {0x1B, 0x07} & set(shown), command


def test_listing_loads_nothing_heavy(hpd):
    def loaded(code, *arguments):
        show = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
        return set(hpd.run(sys.executable, "-c", f"{show}; {code}", *arguments).stderr.split())

    floor = loaded("import click, msgspec, json, locale, socket, struct, fcntl, gc")
    more = loaded("import hpctl.cli as c; c.main()", "ls", "--json") - floor
    assert "hpd.protocol.connection" in more
    assert {name for name in more if not name.startswith("hpd.protocol")} == {
        *("hpctl", "hpctl.cli", "hpctl.commands", "hpctl.commands.ls", "hpctl.terminal.output"),
        "hpctl.queries",
        *("hpctl.terminal", "hpd", "hpd.trial", "hpd.trial.codec", "hpd.trial.sockets"),
    }
    assert len(more) <= 22
