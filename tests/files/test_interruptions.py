"""What becomes of shared files when an attempt is void, lost or cancelled."""

from pathlib import Path

import pytest

from tests.support.bench import until

GRID = {"method": "grid", "metric": "loss", "parameters": {"x": [1, 2, 3]}}


def test_a_void_attempt_leaves_no_checkpoint(hpd, search):
    script = """
        total = int(Path("last.ckpt").read_text()) if os.path.exists("last.ckpt") else 0
        Path("last.ckpt").write_text(str(total + x))
        with hpd.checkpoint(total + 1) as folder:
            (folder / "weights").write_text(str(total + x))
        hpd.report(loss=x - total, step=total + 1)
    """
    metric = {"name": "loss", "goal": "minimize", "summary": "best"}
    trials = search(script, "import hpd", max_concurrent=1, metric=metric)
    assert [len(x["attempts"]) for x in trials] == [1, 2, 1]
    assert sorted(x.read_text() for x in hpd.home.glob("studies/**/weights")) == ["1", "2", "3"]


def test_a_population_that_is_void_in_its_last_round_trains_again(hpd):
    hpd.write("run.sh", 'python train.py "$1"; sleep 0.5; cat model.txt; true')
    script = """
        import hpd
        last = hpd.last_checkpoint()
        for step in range(int((last / "step").read_text()) + 1 if last else 1, 5):
            hpd.report(loss=hpd.params()["x"] / step, step=step)
            with hpd.checkpoint(step) as folder:
                (folder / "step").write_text(str(step))
        open("model.txt", "w").write(f"of {hpd.params()['x']}")
    """
    pbt = {"population": 3, "interval": 3}
    space = {"x": {"min": 1.0, "max": 2.0}}
    trials = hpd.study(
        script, command="sh run.sh ${args}", method="pbt", pbt=pbt, metric="loss", parameters=space
    )
    assert [x["reason"] for x in trials if x["state"] == "failed"] == []
    completed = [x for x in trials if x["state"] == "completed"]
    assert len(completed) == 3
    for trial in completed:
        assert Path(trial["dir"], "files/model.txt").read_text() == f"of {trial['params']['x']}"


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("is_lost", [False, True])
def test_files_that_the_shell_replaced_are_back_after_a_cancel(hpd, at_once, is_lost):
    hpd.write("model.txt", "the user's")
    hpd.write("out/notes.txt", "the user's")
    hpd.write("out/model.pt", "the user's")
    hpd.write("train.py", "open('out/model.pt', 'w').write('of a trial')")
    steps = "rm -r out; mkdir out; python train.py; echo $1 > model.txt; echo >> began; sleep 600"
    hpd.write("run.sh", steps)
    study = hpd.submit(command="sh run.sh ${args}", max_concurrent=at_once, **GRID)
    hpd.read("began")
    if is_lost:  # as in a power cut
        hpd.close()
        hpd.start()
    hpd.ctl("cancel", study["id"])
    hpd.ctl("wait", study["id"], status=None)
    for name in ("model.txt", "out/notes.txt", "out/model.pt"):
        assert (hpd.work / name).read_text() == "the user's"


def test_a_file_that_void_attempts_overwrote_is_back_after_a_cancel(hpd):
    hpd.write("model.bin", "the user's")
    steps = """
        echo >> began
        [ $(wc -l < began) -le 3 ] || sleep 600
        until [ $(wc -l < began) -ge 3 ]; do sleep 0.05; done
        echo $1 | dd of=model.bin
        sleep 600
    """
    hpd.write("run.sh", steps)
    study = hpd.submit(command="sh run.sh ${args}", **GRID)
    until(lambda: len(hpd.read("began")) > 3)
    hpd.ctl("cancel", study["id"])
    hpd.ctl("wait", study["id"], status=None)
    assert hpd.read("model.bin") == "the user's"
    assert len(list(hpd.work.glob("model.bin.incomplete-*"))) == 1


def test_studies_are_kept_apart_though_the_daemon_restarts_between_them(hpd):
    script = """
        import hpd, os
        x = hpd.params()["x"]
        total = x + (int(open("last.ckpt").read()) if os.path.exists("last.ckpt") else 0)
        print("loss:", total, flush=True)
        open("last.ckpt", "w").write(str(total))
        if x < 10:
            wait_for("go")
    """
    first = hpd.submit(script, max_concurrent=1, **GRID)
    hpd.read("last.ckpt")
    hpd.kill_daemon()
    hpd.start()
    trials = hpd.study(**GRID | {"parameters": {"x": [10, 20]}})
    assert [x["value"] for x in trials] == [10, 20]
    hpd.touch("go")
    hpd.ctl("wait", first["id"])
    assert [x["value"] for x in hpd.trials(first)] == [1, 2, 3]
