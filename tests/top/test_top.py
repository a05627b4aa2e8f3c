"""`hpctl top` in a terminal, against a real daemon."""

import contextlib
import re
import sqlite3

from msgspec import msgpack

from hpd.protocol.connection import answers
from hpd.protocol.messages import Watch, Watched
from hpd.protocol.views import NEWEST, Focus
from tests.support.bench import until
from tests.support.gpus import GIB
from tests.top.terminal import Terminal

HOLDER = """
import card, hpd, os
card.hold(4096, busy=30)
for step in range(1, 8):
    hpd.report(step=step, loss=8 - step)
print("begun attempt", os.environ["HPD_ATTEMPT"], flush=True)
wait_for("more")
print("0%\\r50%\\rall done", flush=True)
wait_for("go")
"""
#: Markup, a new window title, and a change of colour.
SLY = "[bold]a[/]\x1b]0;owned\x07\x1b[35m"


def line(screen, *texts):
    (found,) = (x for x in screen.splitlines() if all(text in x for text in texts))
    return found


def test_cards_studies_and_trials_are_shown_and_steered(bench, install_gpus):
    gpus = install_gpus(24, 24)
    gpus.set(0, temperature=71)
    gpus.set(1, mig=1)
    gpus.occupy(0, 3 * GIB, graphics=True)
    bench.start()
    study = bench.submit(
        HOLDER,
        name="first",
        metric="loss",
        method="grid",
        parameters={"size": [11, 22, 33], "fixed": {"value": "same"}},
        resources={"gpu_memory": "8GiB"},
    )
    with Terminal(bench, size=(160, 40)) as top:
        screen = top.shows("60% 71°C", "11G/24G", "▇▆▅▄▃▂▁", "next: needs 8 GiB", "MIG mode")
        assert re.search(r"▒+ first #0 █*░+ first #1 █*░+·+", screen)
        assert "1 unusable" in screen
        assert line(screen, "STEP").split()[-1] == "size"
        until(lambda: re.search(r"running +0 +7 +1 .* 4.0G/8.0G .* 22", top.text))
        assert "local" not in screen

        top.press("enter")
        top.shows("Trial 1", "Attempts", "begun attempt 0")
        bench.touch("more")
        top.shows("all done", without=["50%"])
        top.press("escape", "c")
        top.shows("Cancel trial 1 of study 1 (first)?")
        top.press("n", "+", "+")
        top.shows("1 of 2")  # the cursor stays on that trial, and no longer on the top row
        until(lambda: bench.status(study)["priority"] == 2)
        assert bench.status(study)["counts"] == {"running": 2}

        top.press("down", "c", "y")
        top.shows("Cancelled trial 0", "- cancelled")
        until(lambda: bench.status(study)["counts"] == {"running": 2, "cancelled": 1})
        top.press("r")
        assert "needs 8 GiB" in line(top.shows("○ waiting"), "○ waiting")
        top.press("r")
        top.shows("Only a failed or cancelled trial can be retried")

        top.press("p")
        top.shows("‖ pausing")
        top.press("p")
        top.shows("Resumed study 1", without=["‖"])
        bench.ctl("cancel", 1, 1)
        top.press("enter")
        top.shows("begun attempt 1")
        top.press("left")
        top.shows("begun attempt 0", without=["begun attempt 1"])
        top.press("escape", "?")
        top.shows("sort by the next column")

        top.press("escape")
        top.resize(80, 24)
        gpus.set("driver", new=1)
        gpus.set(0, temperature=91)
        top.shows("91°C", "first", "Trial 0", without=["sort by"])
        top.press("tab", "c", "y")
        until(lambda: bench.status(study)["state"] == "cancelled")
        assert top.quit() == 0


def test_it_rides_through_a_restart_and_text_stays_text(bench):
    bench.start("--simulate-gpus=2x8GiB")
    with Terminal(bench, size=(200, 60), env={"NO_COLOR": "1"}) as top:
        top.shows("2 \u00d7 Simulated GPU", "No studies yet")
        bench.submit(
            f"print({SLY!r}, 'said', flush=True); wait_for('go'); exit({SLY!r} + 'bad')",
            name="[red]x[/]",
            parameters={"word": {"value": SLY}},
        )
        top.shows("[red]x[/]", r"word=[bold]a[/]\x1b]0;owned\x07\x1b[35m", "● running")
        bench.kill_daemon()
        top.shows("The daemon is away")
        top.press("enter")
        top.shows("The output comes when it is back")
        top.press("escape")
        bench.touch("go")
        bench.start("--simulate-gpus=2x8GiB")
        top.shows("✗ failed", without=["away", "running"])
        top.press("enter")
        top.shows("[bold]a[/] said", "[bold]a[/]bad")
        top.press("escape")
        assert top.quit() == 0
    assert b"\x1b]0;owned" not in top.received
    styles = b";".join(re.findall(rb"\x1b\[([\d;]*)m", top.received)).split(b";")
    assert set(styles) <= {b"", b"0", b"1", b"2", b"7", b"39", b"49"}  # none is a colour

    printed = bench.ctl("top").stdout
    assert "\x1b" not in printed
    assert "Simulated GPU" in printed
    assert "exit status 1" in line(printed, "✗ failed", "[bold]a[/]\\x1b")
    assert bench.json("top", "[red]x[/]")["trials"][0]["trial"]["params"] == {"word": SLY}
    assert "no study 'nope'" in bench.refusal("top", "nope")
    bench.run("hpd", "stop")
    assert "hpd start" in bench.ctl("top", status=3).stderr


def test_it_goes_where_the_work_is_and_shows_a_script_beside_its_trials(hpd):
    hpd.json("submit", "--wait", "--name=job", "--", "echo", "from the job")
    hpd.write(
        "search.py",
        """
        import optuna

        def objective(trial):
            if trial.number == 2:
                wait_for("go")
            return trial.suggest_float("x", 0, 1)

        print("from the script", flush=True)
        optuna.create_study().optimize(objective, n_trials=40)
        """,
    )
    with Terminal(hpd) as top:
        top.shows("No GPUs", "Trials  job")
        hpd.json("submit", "--name=search", "--max-concurrent=1", "--", "python", "search.py")
        screen = top.shows("Trials  search", "2/40", "script  ● running", "LEFT")
        assert re.search(r"search .* ~\d", screen)
        top.press("down", "enter")
        top.shows("Script  search", "from the script")
        top.press("escape", "right")
        top.shows("Trials  job", "Trial 0")
        top.press("enter")
        top.shows("from the job")


def multiply(bench, count):
    """Copies the one trial of a study that has ended. Trial 1234 gets the lowest loss."""
    with contextlib.closing(sqlite3.connect(bench.home / "hpd.db")) as db, db:
        trial = msgpack.decode(db.execute("SELECT record FROM trials").fetchone()[0])
        for number in range(count):
            trial |= {"number": number, "params": {"x": number / 2}}
            trial["phase"]["values"] = [abs(number - 1234) + 0.25]
            row = number, msgpack.encode(trial)
            db.execute("REPLACE INTO trials VALUES (1, ?, 'completed', ?)", row)
        progress = msgpack.decode(db.execute("SELECT record FROM progress").fetchone()[0])
        progress |= {"created": count, "planned": count, "counts": {"completed": count}}
        db.execute("UPDATE progress SET record = ?", [msgpack.encode(progress)])


def test_a_large_study_is_sent_only_as_far_as_it_is_needed(hpd, monkeypatch):
    hpd.study(command=["echo", "loss=1"], metric="loss")
    multiply(hpd, 10_000)
    monkeypatch.setenv("HPD_HOME", str(hpd.home))
    with contextlib.closing(answers(Watch(Focus()), Watched)) as watch:
        keys = sorted(row.key for row in next(watch).update.trials)
        assert keys == list(range(10_000 - NEWEST, 10_000))
        with Terminal(hpd, size=(80, 24)) as top:
            top.shows("9999  ✓", "9996  ✓", "10,000 in all")
            assert next(watch).update.trials == []
            top.click(10, top.text.splitlines().index(line(top.text, "9996  ✓")))
            top.shows("4 of 10,000", "Trial 9996")
            top.press("end")
            top.shows("10,000 of 10,000", "Trial 0")
            top.press("s")
            top.shows("by best", "Trial 1234")
            top.press("S")
            top.shows("by best, reversed", "Trial 9999")
            top.press("/completed x<=1.5", "enter")  # its c and p are not commands
            top.shows("4 of 10,000 match", "Trial 0")
            top.press("/ none", "enter")
            top.shows("0 of 10,000 match")
            top.press("c", "?")
            top.shows("sort by the next column", without=["Cancel study"])
            top.press("escape", "escape", "escape")
            top.shows("10,000 in all", "Trial 9999", without=["by best"])


def test_only_the_live_view_loads_textual(hpd):
    def imports(*arguments):
        return hpd.ctl(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr

    assert "hpctl.top.layout" in (snapshot := imports("top"))
    assert "textual" not in snapshot
    assert not re.search(r"\| +(textual|rich)\b", imports("ls"))
