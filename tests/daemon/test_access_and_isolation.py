"""Only the owner gets in, and no client or trial holds up another."""

import os
import socket
import stat

import msgspec
import pytest

from hpd.protocol import framing
from hpd.protocol.messages import VERSION, Answer, Envelope, GetLog, GetStudy, ListStudies
from hpd.trial import sockets
from tests.support.bench import until
from tests.top.terminal import Terminal

TOKEN = "hf_this-must-stay-private"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be a second user")


def frame(request, version=VERSION):
    return framing.encode(Envelope(version, msgspec.Raw(msgspec.msgpack.encode(request))))


def answer_to(bench, data):
    with sockets.connect(str(bench.home / "hpd.sock")) as line:
        line.sendall(data)
        return framing.read(line.makefile("rb"), Answer)


def as_nobody(action):
    """A socket is known by the user who connected it, or made it listen."""
    os.seteuid(NOBODY)
    try:
        action()
    finally:
        os.seteuid(0)


def test_a_home_that_others_could_read_is_closed(bench):
    bench.home.mkdir()
    bench.home.chmod(0o777)
    said = bench.run("sh", "-c", "umask 0; hpd start --gpus=none").stderr
    assert "closed to other users" in said
    bench.study("")
    ours = [bench.home, *bench.home.iterdir()]
    assert [x.name for x in ours if stat.S_IMODE(x.stat().st_mode) & 0o077] == []


def test_a_shared_folder_is_refused_as_a_home(bench):
    bench.home.mkdir()
    bench.home.chmod(0o1777)
    assert "a folder of your own" in bench.run("hpd", "start", status=2).stderr
    assert stat.S_IMODE(bench.home.stat().st_mode) == 0o1777


@needs_root
def test_another_user_is_refused_even_at_an_open_socket(hpd):
    (hpd.home / "hpd.sock").chmod(0o777)
    opened = os.open(hpd.home / "hpd.sock", os.O_PATH)
    with socket.socket(socket.AF_UNIX) as line:
        as_nobody(lambda: line.connect(f"/proc/self/fd/{opened}"))
        os.close(opened)
        assert "another user's" in framing.read(line.makefile("rb"), Answer).text


@needs_root
def test_the_client_sends_nothing_to_another_users_socket(bench):
    bench.home.mkdir()
    with sockets.listen(str(bench.home / "hpd.sock")) as listener:
        as_nobody(listener.listen)
        assert "another user's" in bench.ctl("submit", "--", "true", status=3).stderr
        with listener.accept()[0] as line:
            assert line.recv(100) == b""


def test_the_environment_is_never_shown_and_goes_with_its_study(hpd):
    def holders():
        files = (x for x in hpd.home.rglob("*") if x.is_file())
        return {x.name for x in files if TOKEN.encode() in x.read_bytes()}

    hpd.write("train.py", f"import sys; print('loss=1'); assert len(sys.argv[1]) == {len(TOKEN)}")
    command = ["python", "train.py", "${envvar:TOKEN}"]
    hpd.submit(command=command, metric="loss", wait=True, env={"TOKEN": TOKEN})
    looks = [["hpctl", x, "1"] for x in ("status", "trials", "best", "why", "logs", "wait")]
    for look in [*looks, ["hpctl", "ls"], ["hpctl", "submit", "--dry-run", "study.json"]]:
        shown = hpd.run(*look, "--json", env={"TOKEN": TOKEN})
        assert TOKEN not in shown.stdout + shown.stderr
    assert set() < holders() <= {"hpd.db", "hpd.db-wal"}
    hpd.ctl("rm", "1")
    assert holders() == set()


def test_a_name_steers_no_path_and_reaches_no_shell(hpd, tmp_path):
    study = hpd.submit("", name="../../x; $(touch y)", wait=True)
    assert study["dir"] == f"{hpd.home}/studies/1"
    hpd.ctl("rm", study["name"])
    assert [x for x in tmp_path.rglob("*") if x.name == "y" or x.name.startswith("x;")] == []


def test_versions_work_together_or_say_what_to_do(hpd):
    assert "Upgrade it" in answer_to(hpd, frame(None, VERSION - 1)).text
    for unknown in ({"type": "Levitate"}, {"type": "GetStudy", "study": "1", "colour": "red"}):
        assert "hpd stop && hpd start" in answer_to(hpd, frame(unknown)).text
    later = {"version": VERSION, "request": ListStudies(), "hint": "from a later client"}
    assert type(answer_to(hpd, framing.encode(later))).__name__ == "Done"


def test_a_refusal_that_quotes_a_very_long_name_is_cut_short(hpd):
    assert "There is no study" in answer_to(hpd, frame(GetStudy("\1" * 9_000_000))).text
    assert hpd.json("ls") == []


def test_a_refusal_may_quote_a_name_that_is_not_utf_8(hpd):
    hpd.write("study.json", '{"command": ["python", "${envvar:NOTEBOOK}"]}')
    refused = hpd.ctl("submit", "study.json", env={"NOTEBOOK": "caf\udce9.ipynb"}, status=2)
    assert "Cannot read caf?.ipynb" in refused.stderr
    assert hpd.json("ls") == []


def test_a_client_that_does_not_read_holds_up_nobody(hpd):
    hpd.submit("print('x' * 6_000_000)", wait=True)
    with sockets.connect(str(hpd.home / "hpd.sock")) as deaf:
        deaf.sendall(frame(GetLog("1")))
        assert deaf.recv(1, socket.MSG_PEEK)
        assert hpd.study("print('loss=2')", metric="loss")[0]["value"] == 2


def test_a_trial_that_garbles_or_floods_its_line_costs_nothing_but_that(hpd):
    (trial,) = hpd.study(
        """
        import hpd, os
        from hpd.trial import channel, codec, sockets
        kept = []
        endless = {"type": "report", "step": float("inf"), "values": {}}
        for junk in (b"\\xff" * 9, b"\\0\\0\\1\\0half", codec.frame(codec.pack(endless))):
            kept.append(sockets.connect(os.environ["HPD_CHANNEL"]))
            kept[-1].sendall(junk)
        for step in range(1500):
            channel.note(str(step), "again")
            hpd.report({f"m{x}": step for x in range(300)}, step=step, loss=-step)
        """,
        metric="loss",
    )
    assert (trial["value"], trial["metrics"]["m299"], len(trial["attempts"])) == (-1499, 1499, 1)
    assert hpd.query("SELECT count(*) FROM reports")[0][0] < 300_000


def test_a_huge_grid_starts_at_once(hpd):
    axes = {name: {"min": 1, "max": 1000} for name in "abcde"}
    study = hpd.submit("", method="grid", parameters=axes)
    assert study["planned"] == 10**15
    until(lambda: hpd.status(study)["counts"].get("completed"))
    assert hpd.json("cancel", study["id"])["state"] == "cancelled"


def test_32_trials_report_while_top_is_open_and_no_report_is_lost(bench):
    bench.start("--cpus=32")
    study = bench.submit(
        """
        import hpd
        open("ready", "a").write("x")
        wait_for("go")
        for step in range(200):
            hpd.report(step=step, loss=step)
        """,
        metric="loss",
        run_cap=32,
        resources={"memory": "10MiB"},
    )
    watchers = [bench.spawn("hpctl", *x) for x in (["wait", "1"], ["logs", "-f", "1"])]
    until(lambda: len(bench.read("ready")) == 32)
    with Terminal(bench) as top:
        top.shows("0/32", "● running")
        bench.touch("go")
        top.shows("32/32", "199", without=["running"])
        assert top.quit() == 0
    assert all(trial["state"] == "completed" for trial in bench.trials(study))
    assert [watcher.wait() for watcher in watchers] == [0, 0]
    assert bench.query("SELECT count(*), sum(value) FROM reports GROUP BY trial") == (
        [(200, sum(range(200)))] * 32
    )


def test_a_command_that_cannot_run_is_named_without_its_variables(hpd):
    study = hpd.submit(command=["${envvar:TOKEN}/x"], wait=True, status=1, env={"TOKEN": TOKEN})
    assert "cannot run ${envvar:TOKEN}/x" in study["reason"]
