"""Neither the budget nor `rm` deletes what someone still wants."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.bench import until

GRID = {"method": "grid", "metric": "loss", "max_concurrent": 1}
SAVER = """
import hpd
x = hpd.params()["x"]
if x < 3:
    wait_for("go")
with hpd.checkpoint(1) as folder:
    (folder / "weights").write_text(str(x))
hpd.report(step=1, loss=x)
"""
FILES = """
import hpd, os, pathlib
x = hpd.params()["x"]
path = pathlib.Path(os.environ["HPD_TRIAL_DIR"], "files/out/best.pt")
path.parent.mkdir(parents=True)
path.write_bytes(bytes(100_000))
hpd.report(loss=x, cost=int(x != 5))
assert x < 9
"""


def found(bench, pattern, study=1):
    trials = bench.home / f"studies/{study}/trials"
    return sorted(str(path.relative_to(trials)) for path in trials.glob(pattern))


def test_each_fold_of_a_trainer_keeps_its_model(hpd):
    script = """
    import glob, hpd, os, torch
    from transformers import Trainer, TrainingArguments

    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).pow(2).mean()}

    out = os.environ["HPD_TRIAL_DIR"]
    for fold in range(3):
        rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(4)]
        args = TrainingArguments(
            f"{out}/fold{fold}", num_train_epochs=2, save_strategy="epoch", report_to="none"
        )
        Trainer(Net(2, 1), args, train_dataset=rows).train()
    assert len(glob.glob(f"{out}/fold*/checkpoint-2")) == 3
    hpd.report(error=hpd.params()["x"])
    """
    study = GRID | {"metric": "error", "checkpoints": {"keep_best": 1}}
    hpd.study(script, **study, parameters={"x": [1, 2]})
    assert found(hpd, "*/*/checkpoint-*") == [f"0/fold{n}/checkpoint-2" for n in range(3)]


def test_each_fold_of_a_loop_keeps_its_model_even_over_the_budget(hpd):
    script = """
    import hpd
    for fold in range(3):
        for step in range(2):
            with hpd.checkpoint(step) as folder:
                (folder / "weights").write_text(f"{fold} {step}")
    hpd.report(loss=1)
    """
    study = hpd.submit(script, metric="loss", checkpoints={"max_size": "1B"})
    hpd.ctl("wait", study["id"])
    saved = sorted(x.read_text() for x in hpd.home.glob("studies/1/**/weights"))
    assert saved == ["0 1", "1 1", "2 1"]


@pytest.mark.parametrize(
    ("study", "left"),
    [
        ({"checkpoints": {"keep_best": 1}}, [0, 1, 2, 3, 4]),
        ({"checkpoints": {"max_size": "350kB"}}, [1, 3, 4]),
        ({"checkpoints": {"max_size": "150kB"}}, [1]),
        ({"checkpoints": {"max_size": "350kB"}, "metric": ["loss", "cost"]}, [0, 1, 4]),
    ],
)
def test_over_the_budget_the_worst_trials_files_go_first(hpd, study, left):
    done = hpd.submit(FILES, wait=True, **GRID | study, parameters={"x": [5, 1, 9, 3, 2]})
    assert found(hpd, "*/files") == [f"{number}/files" for number in left]
    assert done["checkpoints_size"] == 100_000 * len(left)


def test_with_no_metric_no_files_go_and_the_study_pauses(hpd):
    study = {"method": "grid", "max_concurrent": 1, "checkpoints": {"max_size": "150kB"}}
    study = hpd.submit(FILES, **study, parameters={"x": [9, 1, 2]})
    until(lambda: hpd.status(study)["state"] == "paused")
    assert found(hpd, "*/files") == ["0/files", "1/files"]


@pytest.mark.parametrize("way", ["command", "parameter", "link", "variable", "code"])
def test_a_checkpoint_that_an_unfinished_study_names_stays(hpd, way):
    first = hpd.submit(SAVER, **GRID, parameters={"x": [3, 2, 1]}, checkpoints={"keep_best": 1})
    path = until(lambda: (hpd.status(first)["best"] or {}).get("checkpoint"))
    (hpd.work / "link").symlink_to(path)
    hpd.write("tune.py", f"wait_for('end')  # {path if way == 'code' else ''}")
    words = {"command": f"--init={path}/weights", "link": "--init link"}.get(way, "")
    second = hpd.submit(
        command=f"python tune.py {words}",
        env={"INIT": path} if way == "variable" else {},
        **({"parameters": {"init": {"value": path}}} if way == "parameter" else {}),
    )
    if way == "command":
        hpd.run("hpd", "stop")
        hpd.start()
    hpd.touch("go")
    hpd.ctl("wait", first["id"])
    assert found(hpd, "*/checkpoints/*") == ["0/checkpoints/step-1", "2/checkpoints/step-1"]
    assert "Study 2 (study) is not over" in hpd.refusal("rm", first["id"])
    hpd.ctl("cancel", second["id"])
    hpd.ctl("rm", first["id"])
    if way == "command":
        assert "study 1 was removed" in hpd.refusal("retry", second["id"])


def test_a_retry_that_starts_afresh_spares_a_checkpoint_that_another_study_names(hpd):
    first = hpd.submit(SAVER + "1 / 0", **GRID, parameters={"x": [3, 4]}, wait=True, status=None)
    path = hpd.home / "studies/1/trials/0/checkpoints/step-1/weights"
    hpd.write("tune.py", "wait_for('end')")
    second = hpd.submit(command=f"python tune.py --init={path}")
    hpd.write("train.py", "print('loss: 1')")
    assert "which an unfinished study names" in hpd.refusal("retry", first["id"])
    assert path.read_text() == "3"
    hpd.ctl("cancel", second["id"])
    hpd.ctl("retry", first["id"])
    hpd.ctl("wait", first["id"])


def test_a_checkpoint_that_has_gone_cannot_be_named(hpd):
    hpd.study(SAVER, **GRID, parameters={"x": [4, 3]}, checkpoints={"keep_best": 1})
    trial = hpd.home / "studies/1/trials/0"
    assert "does not exist" in hpd.refusal("submit", "--", "echo", trial / "checkpoints/step-1")
    hpd.ctl("submit", "--wait", "--", "touch", trial / "evaluation.json")


def test_rm_waits_for_on_end_also_after_a_restart(hpd):
    copy = (
        "import os, shutil; wait_for('copy'); shutil.copytree(os.environ['HPD_STUDY_DIR'], 'kept')"
    )
    hpd.write("copy_it.py", copy)
    on_end = "sh -c 'python copy_it.py > /dev/null 2>&1 &'"
    hpd.study(SAVER, **GRID, parameters={"x": [3]}, on_end=on_end)
    hpd.run("hpd", "stop")
    hpd.start()
    removing = hpd.spawn("hpctl", "rm", 1)
    assert "Waiting for the on_end" in removing.stderr.readline()
    assert hpd.json("status", 1)["on_end_running"]
    hpd.touch("copy")
    assert removing.wait() == 0
    assert (hpd.work / "kept/trials/0/checkpoints/step-1/weights").read_text() == "3"


def test_on_end_can_remove_its_own_study(hpd):
    hpd.ctl("submit", "--on-end=sh -c 'hpctl rm $HPD_STUDY'", "--", "true")
    until(lambda: hpd.json("ls") == [])


def test_a_name_means_this_projects_study_and_rm_never_guesses(hpd):
    ours, theirs = hpd.work / "ours", hpd.work / "theirs"
    for folder in (ours / "src", theirs):
        folder.mkdir(parents=True)
    for folder in (ours, theirs, theirs):
        hpd.ctl("submit", "--wait", "--name=train", "--", "pwd", cwd=folder)
    assert hpd.ctl("logs", "train", cwd=ours / "src").stdout == f"{ours}\n"
    assert [hpd.json("status", "train", cwd=x)["id"] for x in (ours, theirs, "/usr")] == [1, 3, 3]
    said = hpd.refusal("rm", "train", cwd=theirs)
    assert f"3, submitted from {theirs}" in said
    assert f"2, submitted from {theirs}" in said
    remove = sys.executable, "-c", "import hpctl; hpctl.study('train').remove()"
    assert "more than one study" in hpd.run(*remove, cwd=theirs, status=1).stderr
    hpd.run(*remove, cwd=ours)
    assert hpd.json("rm", 2, cwd=ours)["id"] == 2
    assert "no study of this folder's project" in hpd.refusal("rm", "train", cwd=ours)
    assert hpd.json("rm", "train", cwd=theirs)["id"] == 3


def test_unfinished_studies_share_the_default_budget(hpd):
    disk = os.statvfs(hpd.home)
    for _ in range(3):
        hpd.ctl("submit", "--", "sleep", "600")
    promised = [study["checkpoints_budget"] for study in hpd.json("ls")]
    assert promised == [pytest.approx(disk.f_bavail * disk.f_frsize / 6, rel=0.2)] * 3


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_rerun_line_as_printed_gives_the_same_values(hpd, shell):
    text = "a\tb\n\n c\u00a0'%s\\n\x1b\n"
    script = "import json, sys; print('loss=1'); print(json.dumps(sys.argv[1:]))"
    hpd.study(script, metric="loss", parameters={"text": {"value": text}})
    (line,) = [x for x in hpd.ctl("best", 1).stdout.splitlines() if x.startswith("rerun")]
    again = hpd.run(shell, "-c", line.removeprefix("rerun")).stdout.splitlines()[1]
    assert json.loads(again) == [f"--text={text}"]


def test_the_rerun_line_leaves_the_scripts_output_folder_alone(hpd):
    script = """
    import pathlib
    from transformers import TrainingArguments
    pathlib.Path(TrainingArguments("out").output_dir, "model").write_text("new")
    print("loss=1")
    """
    mine = hpd.write("out/model", "mine")
    hpd.study(script, metric="loss", run_cap=2)
    hpd.run("sh", "-c", hpd.json("best", 1)["rerun"], cwd="/")
    assert mine.read_text() == "mine"
    assert [x.read_text() for x in Path(hpd.work, "rerun-1-0").rglob("model")] == ["new"]
