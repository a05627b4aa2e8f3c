"""A home that is moved or copied."""

import shutil
from pathlib import Path

import psutil
import pytest

from tests.support.bench import is_alive, until

SCRIPT = """
import hpd, os
x, start = hpd.params()["x"], hpd.last_checkpoint()
print("from", start)
for step in range(int(start.name[5:]) + 1 if start else 0, 2):
    with hpd.checkpoint(step) as folder:
        (folder / "weights").write_text(str(x))
    hpd.report(step=step, loss=x)
    if x == 1:
        open("pid", "w").write(str(os.getpid()))
        wait_for("go")
"""
STUDY = {"method": "grid", "metric": "loss", "max_concurrent": 1, "parameters": {"x": [2, 1]}}


@pytest.fixture
def halfway(hpd):
    """One trial is done, and a better one has saved its first checkpoint."""
    hpd.submit(SCRIPT, **STUDY, checkpoints={"keep_best": 1})
    until(lambda: [x["step"] for x in hpd.json("trials", 1)] == [1, 0])
    old = hpd.home
    yield hpd
    hpd.close()
    hpd.home = old


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def check_that_it_goes_on(bench):
    bench.touch("go")
    assert bench.json("wait", 1)["counts"] == {"completed": 2}
    trial = bench.home / "studies/1/trials/1"
    assert bench.ctl("logs", 1, 1).stdout == f"from {trial}/checkpoints/step-0\n"
    assert list(bench.home.rglob("weights")) == [trial / "checkpoints/step-1/weights"]
    assert bench.json("best", 1)["checkpoint"] == f"{trial}/checkpoints/step-1"


def test_a_copy_has_its_own_checkpoints_and_leaves_the_original_alone(halfway):
    bench, original = halfway, halfway.home
    best = bench.json("best", 1)["checkpoint"]
    bench.ctl("submit", "--cpus=8", "--", "echo", best)
    bench.run("hpd", "stop", "--kill")
    before, bench.home = contents(original), original.with_name("copy")
    bench.run("cp", "-a", original, bench.home)
    bench.start()
    copied = best.replace(str(original), str(bench.home))
    assert bench.json("best", 1)["checkpoint"] == copied
    bench.touch("go")
    assert [bench.json("wait", id)["state"] for id in (1, 2)] == ["completed"] * 2
    assert bench.ctl("logs", 2).stdout == f"{copied}\n"
    bench.ctl("rm", 1)
    assert contents(original) == before


def test_trials_that_outlast_a_move_go_on_in_the_new_place(halfway):
    bench, pid = halfway, halfway.read("pid")
    bench.run("hpd", "stop")
    bench.home = bench.home.rename(bench.home.with_name("moved"))
    bench.start()
    until(lambda: not is_alive(pid))
    check_that_it_goes_on(bench)


@pytest.mark.parametrize("is_to_another_disk", [False, True])
def test_a_home_that_is_moved_while_running_never_has_two_daemons(halfway, is_to_another_disk):
    bench, old, pid, daemon = halfway, halfway.home, halfway.read("pid"), halfway.daemon()
    bench.home = old.with_name("moved")
    if is_to_another_disk:
        bench.run("cp", "-a", old, bench.home)
        shutil.rmtree(old)
        until(lambda: not is_alive(daemon.pid))
    else:
        old.rename(bench.home)
    assert "started" in bench.start()
    assert not is_alive(daemon.pid)
    until(lambda: not is_alive(pid))
    check_that_it_goes_on(bench)
    assert not old.exists()


def test_with_a_link_left_behind_nothing_is_interrupted(halfway):
    bench, daemon = halfway, halfway.daemon()
    bench.home.symlink_to(bench.home.rename(bench.home.with_name("moved")))
    bench.touch("go")
    bench.ctl("wait", 1)
    assert [len(x["attempts"]) for x in bench.json("trials", 1)] == [1, 1]
    assert psutil.pid_exists(daemon.pid)


def test_a_copy_that_shares_the_originals_studies_is_refused(bench):
    bench.home.mkdir(mode=0o700)
    (bench.work / "big disk").mkdir()
    Path(bench.home, "studies").symlink_to(bench.work / "big disk")
    bench.start()
    bench.run("hpd", "stop")
    bench.run("cp", "-a", bench.home, copy := bench.home.with_name("copy"))
    said = bench.run("hpd", "start", status=2, env={"HPD_HOME": str(copy)}).stderr
    assert "leads to the very same folder" in said
