"""What users run, on a cluster: code that travels, things that a node lacks, and the commands."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.cluster import work
from tests.cluster.work import PRELUDE, finish, finish_steps, nodes_of, outcomes, seen, submit
from tests.support.bench import is_alive, until
from tests.support.gpus import GIB
from tests.top.terminal import Terminal


def test_frozen_code_runs_where_the_project_has_never_been(lab):
    bench, (head, far) = lab.bench, lab.machines
    bench.write("project/tools/__init__.py", "")
    bench.write("project/tools/late.py", "LOSS = 7")
    bench.write("project/helper.py", "def loss():\n from tools import late\n return late.LOSS")
    script = "import card, helper, os; card.hold(9); print(f'loss={helper.loss()}', os.getcwd())"
    bench.write("project/run.py", script)
    for warm in (True, False):
        study = {"command": "python run.py", "metric": "loss", "warm_start": warm}
        study |= {"parameters": {"x": [1, 2]}, "method": "grid"}
        bench.write("project/study.json", json.dumps(study))
        with head.taken():
            made = bench.json("submit", "study.json", cwd=bench.work / "project")
            trials = finish(lab, made, 2)
        assert [(nodes_of(x), x["value"]) for x in trials] == [([far.name], 7)] * 2
        assert not any(x["attempts"][0]["code_changed"] for x in trials)
        assert str(bench.work / "project") in bench.log(made, 0)
    assert not list(far.work.rglob("*.py"))


@pytest.mark.parametrize("lack", ["interpreter", "wrapped", "named data", "data", "library"])
def test_a_node_that_lacks_something_is_passed_over_until_it_has_it(lab, lack):
    bench, (head, far) = lab.bench, lab.machines
    folder, script, command = bench.work / lack.replace(" ", "-"), "", "python train.py"
    if lack in ("interpreter", "wrapped", "library"):
        venv.create(folder, symlinks=True)
        command = f"{folder}/bin/python train.py"
    if lack == "wrapped":
        bench.write("src/go.py", "print('loss=1')")
        command = ["sh", "-c", f"cd src && {folder}/bin/python go.py"]
    elif lack == "library":
        shutil.copytree(folder, far.work / folder.name, symlinks=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "rare.py").touch()
        script = "import rare\n"
    elif "data" in lack:
        bench.write(f"{folder.name}/rows.csv", "1,2")
        script = f"open('{folder.name}/rows.csv').read()\n"
        command += f" --rows {folder.name}/rows.csv" * (lack == "named data")
    with head.taken():
        study = submit(lab, script + "print('loss=1')", 3, command=command)
        until(lambda: "lacks" in bench.ctl("why", study["id"]).stdout)
        why = bench.ctl("why", study["id"]).stdout
        assert far.name in why
        assert str(folder) in why
        assert ("FileNotFoundError" in why) == (lack == "data")
        assert set(bench.status(study)["counts"]) == {"waiting"}
        subprocess.run(["cp", "-an", folder, far.work], check=False)
        trials = finish(lab, study, 3)
    assert [nodes_of(trial)[-1] for trial in trials] == [far.name] * 3
    assert sum(len(trial["attempts"]) for trial in trials) == 4


@pytest.mark.parametrize(
    "slip",
    [
        "from helper import nothing",
        "open('nowhere/rows.csv')",
        "import no_such_library",
        "{}['model']",
    ],
)
def test_a_scripts_own_slip_is_not_blamed_on_its_node(lab, slip):
    head, far = lab.machines
    lab.bench.write("helper.py", "")
    lab.bench.write("model/__init__.py", "")
    with head.taken():
        study = submit(lab, slip, 1)
        until(lambda: lab.bench.status(study)["ended"], 30)
    (trial,) = lab.bench.trials(study)
    assert (nodes_of(trial), outcomes(trial)) == ([far.name], ["failed"])


def test_top_shows_both_nodes_and_a_far_trial_pauses_moves_and_is_cancelled(lab):
    head, far = lab.machines
    study, number, pid = work.hold_one_on_each(lab)
    with Terminal(lab.bench) as terminal:
        terminal.shows("local", far.name, "running")
    lab.bench.ctl("cancel", study["id"], 1 - number)
    lab.bench.ctl("pause", study["id"])
    lab.open(f"go-{number}.0")
    until(lambda: lab.bench.status(study)["state"] == "paused")
    assert not is_alive(pid)
    with far.taken():
        lab.bench.ctl("resume", study["id"])
        lab.bench.ctl("wait", study["id"])
    trial = lab.bench.trials(study)[number]
    assert (nodes_of(trial), outcomes(trial)) == ([far.name, "local"], ["paused", "completed"])
    assert json.loads(Path(trial["checkpoint"], "done").read_text()) == [0, 0, 0, 1]

    with head.taken():
        lab.bench.ctl("retry", study["id"])
        until(lambda: len(seen(lab, "held")) == 3)
        assert seen(lab, "held")[2][3]  # it has resumed, on a node that had forgotten the study
        lab.bench.ctl("cancel", study["id"])
    assert not is_alive(seen(lab, "held")[2][2])
    assert nodes_of(lab.bench.trials(study)[1 - number]) == ["local", far.name]


def test_a_paused_trial_goes_back_to_the_node_that_has_its_checkpoint(lab):
    head, far = lab.machines
    with head.taken():
        study = submit(lab, work.STEPS, 1)
        until(lambda: seen(lab, "held"))
    lab.bench.ctl("pause", study["id"])
    lab.open("go-0.0")
    until(lambda: lab.bench.status(study)["state"] == "paused")
    until(lambda: not any(x["foreign"] or x["leased"] for x in lab.bench.json("gpus")))
    lab.bench.ctl("resume", study["id"])
    trials, _ = finish_steps(lab, study, 1)
    assert nodes_of(trials[0]) == [far.name] * 2


def test_far_trials_are_pruned_and_only_the_checkpoints_in_use_are_kept(lab):
    script = """
import hpd
card.hold(9)
for step in range(1, 9):
    with hpd.checkpoint(step) as folder:
        (folder / "weights").write_bytes(bytes(10**6))
    hpd.report(step=step, loss=hpd.params()["x"])
"""
    with lab.machines[0].taken():
        study = submit(lab, script, 6, early_terminate={"type": "asha", "min_iter": 2})
        lab.bench.ctl("wait", study["id"])
    trials = lab.bench.trials(study)
    assert (trials[0]["state"], trials[5]["state"], trials[5]["step"]) == ("completed", "pruned", 2)
    kept = sorted(Path(x["checkpoint"]) for x in trials if x["checkpoint"])
    assert Path(trials[0]["dir"], "checkpoints/step-8") in kept
    until(lambda: sorted(Path(study["dir"]).glob("trials/*/checkpoints/*")) == kept)


def test_a_flood_of_output_is_capped_in_the_daemons_home_too(lab):
    script = "for line in range(30_000): print(line, 'x' * 1000)\nprint('loss=1')"
    with lab.machines[0].taken():
        study = submit(lab, script, 1)
        finish(lab, study, 1)
    log = lab.bench.log(study, 0)
    assert (log[:3], log[-9:], "of output left out" in log) == ("0 x", "x\nloss=1\n", True)
    assert len(log) < 17 * 2**20


TRAINER = """
import hpd, torch
from transformers import Trainer, TrainerCallback, TrainingArguments

class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": ((super().forward(x) - labels) ** 2).mean()}

class Witness(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        tell("step", state.global_step)
        if state.global_step == 5:
            hpd.report(waiting=1)  # it is on record only after the checkpoints before it
            gate("go")

torch.manual_seed(0)
rows = [{"x": torch.tensor([x / 8]), "labels": torch.tensor([x / 4])} for x in range(8)]
arguments = TrainingArguments(
    "out", learning_rate=0.1, max_steps=8, save_steps=2, save_total_limit=1, report_to="none",
    per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True,
)
trainer = Trainer(Line(1, 1), arguments, None, rows, rows, callbacks=[Witness()])
trainer.train()
trainer.evaluate()
"""


def test_an_unchanged_trainer_resumes_on_another_node_unless_it_saves_outside_its_folder(lab):
    head, far = lab.machines
    lab.restart("--node-timeout=15s")

    def steps(*who):
        return [step for *by, step in seen(lab, "step") if tuple(by) == who]

    study = submit(lab, TRAINER, metric="eval_loss")
    until(lambda: 5 in steps(0, 0) and 5 in steps(1, 0), 240)
    until(lambda: all(str(x["checkpoint"]).endswith("-4") for x in lab.bench.trials(study)))
    far.power_off()
    trials = finish(lab, study, 2)
    (moved,) = [trial for trial in trials if nodes_of(trial) == [far.name, "local"]]
    assert trials[0]["value"] == trials[1]["value"]
    assert steps(moved["number"], 1) == [4, 5, 6, 7]

    for gate in lab.gates.iterdir():
        gate.unlink()
    far.start_ray()
    lab.wait_for_nodes(2)
    with head.taken():
        job = lab.bench.submit(PRELUDE + TRAINER, metric="eval_loss")  # it keeps its output_dir
        until(lambda: any("waiting" in x["metrics"] for x in lab.bench.trials(job)), 240)
    far.power_off()
    assert finish(lab, job, 1)[0]["value"] == moved["value"]
    assert steps(0, 1) == list(range(8))
    assert "started afresh" in " ".join(lab.bench.status(job)["notes"])
    lab.bench.run("hpd", "stop")


RAY_JOB = """
import os, ray, sys, time
ray.init(sys.argv[1])

@ray.remote(num_cpus=0, label_selector={"ray.io/node-id": sys.argv[2]})
def train():
    import card
    card.hold(20 * 1024, busy=90, card=0)
    while not os.path.exists(os.environ["GATES"] + "/leave"):
        time.sleep(0.05)
    card.hold(0, card=0)

ray.get(train.remote())
"""


def test_a_card_that_another_ray_job_uses_is_someone_elses(lab):
    far = lab.machines[1]
    ray_id = json.loads((lab.bench.home / "nodes.json").read_text())[far.name]["ray_id"]
    job = lab.bench.spawn(sys.executable, "-c", RAY_JOB, lab.address, ray_id)
    try:
        until(lambda: [x for x in lab.bench.json("gpus") if x["foreign"]] or job.poll())
        cards = {card["node"]: card["foreign"] for card in lab.bench.json("gpus")}
        assert cards == {"local": 0, far.name: 20 * GIB}
        study = submit(lab, work.STEPS)
        until(lambda: seen(lab, "held"))
        assert [node for x in lab.bench.trials(study) for node in nodes_of(x)] == ["local"]
        lab.open("leave")
        until(lambda: len(seen(lab, "held")) == 2)
        finish_steps(lab, study)
    finally:
        job.kill()
        print(job.communicate())


def test_with_a_shared_disk_clones_cross_and_ranks_stay_on_the_node_that_can_hold_them(build_lab):
    with build_lab() as lab:
        lab.add(24)
        far = lab.add(24, 8, shares=("home", "work"))
        lab.start()
        work.run_population(lab, resources={"gpu_memory": "20GiB"})
        script = """
import torch, torch.distributed as group
group.init_process_group("gloo")
total = torch.tensor(1.0 + card.hold(100))
group.all_reduce(total)
print(f"loss={total.item()}")
"""
        trials = finish(lab, submit(lab, script, resources={"gpus": 2, "gpu_memory": "2GiB"}), 2)
        assert [(nodes_of(x), x["value"]) for x in trials] == [([far.name], 3)] * 2
        assert "node" in lab.bench.refusal("submit", "--gpus=3", "--", "true")
        (lab.gates / "go").unlink()
        study = work.submit_search(lab)
        until(lambda: len(seen(lab, "held")) == 5)
        trials = work.finish_search(lab, study)
        assert {node for trial in trials for node in nodes_of(trial)} == {"local", far.name}
