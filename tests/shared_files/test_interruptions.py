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


RESUMING = """
    import hpd, os
    from pathlib import Path
    x, last = hpd.params()["x"], Path("last.pt")
    total = x + (int(last.read_text()) if last.exists() else 0)
    print("train loss: 1", flush=True)
    last.write_text(str(total))
    open("saved", "a").write("x")
    wait_for("go")
    print("loss:", total)
"""


def values(hpd, study):
    hpd.ctl("wait", study["id"])
    return [x["value"] for x in hpd.trials(study)]


def test_a_cancelled_study_leaves_nothing_for_the_next_to_resume_from(hpd):
    study = hpd.submit(RESUMING, **GRID)
    until(lambda: len(hpd.read("saved")) == 3)
    hpd.ctl("cancel", study["id"])
    hpd.ctl("wait", study["id"], status=None)
    assert [Path(x["dir"], "files/last.pt").read_text() for x in hpd.trials(study)] == list("123")
    hpd.touch("go")
    assert values(hpd, hpd.submit(**GRID)) == [1, 2, 3]


def test_a_losers_file_does_not_stay_where_the_winner_has_removed_its_own(hpd):
    hpd.touch("go")
    script = RESUMING + "    if x == 1:\n        last.unlink()\n"
    trials = hpd.study(script, max_concurrent=1, **GRID)
    assert not (hpd.work / "last.pt").exists()
    assert [Path(x["dir"], "files/last.pt").read_text() for x in trials[1:]] == ["2", "3"]


def test_added_trials_do_not_resume_from_what_a_run_by_hand_has_left(hpd):
    hpd.touch("go")
    study = hpd.submit(RESUMING, wait=True, run_cap=2, **GRID)
    hpd.write("last.pt", "100")
    hpd.ctl("extend", study["id"], "--trials=1")
    assert values(hpd, study) == [1, 2, 3]
    assert hpd.read("last.pt") == "100"


def test_a_note_says_that_trials_resume_from_the_users_file(hpd):
    hpd.touch("go")
    hpd.write("last.pt", "100")
    study = hpd.submit(RESUMING, wait=True, **GRID)
    assert values(hpd, study) == [101, 102, 103]
    assert [x for x in study["notes"] if "Trials load last.pt, which was there before" in x]


def test_a_trial_whose_model_a_run_by_hand_overwrites_runs_again(hpd):
    script = RESUMING.replace('"loss:", total', '"loss:", last.read_text()')
    study = hpd.submit(script, **GRID)
    until(lambda: b"\0stamped " in (hpd.home / "studies/1/files.ledger").read_bytes())
    hpd.write("last.pt", "-100")
    hpd.touch("go")
    assert values(hpd, study) == [1, 2, 3]
    assert sorted(len(x["attempts"]) for x in hpd.trials(study)) == [1, 1, 2]
    assert hpd.read("last.pt") == "-100"


def test_a_finished_trial_gets_its_model_while_a_rival_still_runs(hpd):
    script = """
        import hpd, os
        x = hpd.params()["x"]
        print("loss:", x, flush=True)
        if x == 2:
            wait_for("../home/studies/1/trials/0/saved")
        open("best.pt", "w").write(str(x))
        open(os.environ["HPD_TRIAL_DIR"] + "/saved", "w")
        wait_for("../home/studies/1/trials/1/saved" if x == 1 else "go")
    """
    study = hpd.submit(script, **GRID | {"parameters": {"x": [1, 2]}})
    assert hpd.read("../home/studies/1/trials/0/files/best.pt") == "1"
    assert hpd.trials(study)[1]["state"] == "running"
    hpd.touch("go")
    assert values(hpd, study) == [1, 2]


def test_a_trials_own_later_saves_are_not_taken_for_someone_elses(hpd):
    script = """
        import os, shutil, time
        from pathlib import Path
        ledger = Path(os.environ["HPD_TRIAL_DIR"], "../../files.ledger")
        print("loss: 1", flush=True)
        if os.environ["HPD_TRIAL_DIR"].endswith("1"):
            wait_for("saved")
            Path("best.pt").write_text("a rival's")
            raise SystemExit
        Path("new").write_text("renamed")
        for count, save in enumerate([
            lambda: Path("best.pt").write_text("first"),
            lambda: Path("best.pt").write_text("rewritten"),
            lambda: shutil.copy2("train.py", "best.pt"),
            lambda: os.replace("new", "best.pt"),
        ]):
            while ledger.read_bytes().count(b"\\0stamped ") < count:
                time.sleep(0.05)
            save()
            open("saved", "a")
    """
    trials = hpd.study(script, metric="loss", run_cap=2)
    assert [len(x["attempts"]) for x in trials] == [1, 1]


def test_another_program_may_rewrite_a_model_at_a_path_of_the_trials_own(search):
    script = """
        print("train loss: 1", flush=True)
        Path(f"model-{x}.bin").write_text("9")
        time.sleep(2.5)  # longer than a shim takes to see that it is saved
        subprocess.run(["sh", "-c", 'echo $X > "model-$(echo $X).bin"'], env={"X": str(x)})
        print("loss:", Path(f"model-{x}.bin").read_text())
    """
    trials = search(script, "import subprocess")
    assert [(x["value"], len(x["attempts"])) for x in trials] == [(3, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("reports", [False, True])
def test_a_cancelled_trials_outputs_stay_where_they_are(hpd, reports):
    script = f"""
        import os
        if not os.path.exists("results"):
            os.makedirs("results")
        with open("results/model.pkl", "w") as file:
            file.write("weights")
        if {reports}:
            curve = open("results/curve.txt", "w")
            print("loss: 1", flush=True)
        open("began", "a").write("x")
        wait_for("never")
    """
    study = hpd.submit(script, max_concurrent=1, **GRID)
    hpd.read("began")
    until(lambda: not reports or hpd.trials(study)[0]["metrics"])
    hpd.ctl("cancel", study["id"])
    hpd.ctl("wait", study["id"], status=None)
    assert len(list(hpd.work.glob("results/*"))) == 1 + reports


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("then", ["goes on", "is retried", "is submitted again"])
def test_no_trial_takes_half_a_folder_for_a_cache(hpd, at_once, then):
    script = """
        import os
        from pathlib import Path
        if not os.path.isdir("features"):
            os.makedirs("features")
            for part in range(4):
                Path(f"features/{part}.dat").write_text("rows")
                if part == 1:
                    open("halfway", "a").write("x")
                    wait_for("go")
        print("loss:", len(os.listdir("features")))
    """
    study = hpd.submit(script, max_concurrent=at_once, **GRID)
    until(lambda: len(hpd.read("halfway")) == at_once)
    if then == "goes on":
        hpd.ctl("cancel", study["id"], 0)
        until(lambda: hpd.trials(study)[0]["state"] == "cancelled")
        hpd.touch("go")
        hpd.ctl("retry", study["id"], 0)
    else:
        hpd.ctl("cancel", study["id"])
        hpd.ctl("wait", study["id"], status=None)
        hpd.touch("go")
        study = hpd.json("retry", study["id"]) if then == "is retried" else hpd.submit(**GRID)
    assert values(hpd, study) == [4, 4, 4]
    assert len(list((hpd.work / "features").iterdir())) == 4


def test_a_trial_that_reads_a_cache_rebuilt_by_hand_is_marked(hpd):
    script = """
        import os
        if not os.path.exists("rows.dat"):
            open("rows.dat", "w").write("1")
        print("loss:", open("rows.dat").read())
    """
    study = hpd.submit(script, wait=True, run_cap=2, max_concurrent=1, **GRID)
    hpd.write("rows.dat", "0.5")
    hpd.ctl("extend", study["id"], "--trials=1")
    hpd.ctl("wait", study["id"])
    assert [bool(x["attempts"][0]["code_changed"]) for x in hpd.trials(study)] == [
        False,
        False,
        True,
    ]


def test_configuration_that_trials_save_back_stays_frozen(hpd):
    hpd.write("config.json", '{"epochs": 10}')
    script = """
        import hpd, json
        config = json.load(open("config.json"))
        json.dump(config | hpd.params(), open("config.json", "w"))
        open("saved", "a").write("x")
        wait_for("go")
        print("loss:", config["epochs"])
    """
    study = hpd.submit(script, max_concurrent=1, **GRID)
    hpd.read("saved")
    hpd.write("config.json", '{"epochs": 1}')
    hpd.touch("go")
    assert values(hpd, study) == [10, 10, 10]


def test_a_further_attempt_replaces_what_it_saved_by_a_moved_folders_old_name(hpd):
    hpd.write("config.yaml", "x: 0\nhydra: {run: {dir: out}}")
    script = """
        import hydra, os
        from pathlib import Path

        @hydra.main(".", "config", None)
        def main(config):
            os.makedirs("out", exist_ok=True)
            print("loss:", config.x, flush=True)
            if not Path(f"out/early-{config.x}.pt").exists():
                Path(f"out/early-{config.x}.pt").write_text("weights")
                raise KeyError
            os.remove(f"out/early-{config.x}.pt")
            Path(f"out/late-{config.x}.pt").write_text("weights")

        main()
    """
    command = "python train.py ${args_no_hyphens}"
    study = hpd.submit(script, wait=True, status=1, command=command, **GRID)
    hpd.ctl("retry", study["id"])
    assert values(hpd, study) == [1, 2, 3]
    assert sorted(x.name for x in hpd.work.glob("out/*.pt")) == [f"late-{x}.pt" for x in (1, 2, 3)]
