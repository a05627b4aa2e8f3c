"""Trials of several ranks, on gloo."""

import json
from pathlib import Path

import pytest

from tests.support.bench import is_alive, until
from tests.support.reports import stored

TRAINER = """
    import json, os, sys, threading
    import torch
    from transformers import Trainer, TrainingArguments

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": ((super().forward(x) - labels) ** 2).mean()}

    class Subclass(Trainer):
        lock = threading.Lock()

    data = [{"x": torch.tensor([x / 8]), "labels": torch.tensor([x / 4])} for x in range(8)]
    arguments = TrainingArguments(
        learning_rate=float(sys.argv[1][5:]), max_steps=4, eval_strategy="steps", eval_steps=2,
        per_device_train_batch_size=2, report_to="none", use_cpu=True, disable_tqdm=True,
    )
    trainer = Subclass(Line(1, 1), arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    print("printed=1")
    with open(f"{os.environ['HPD_TRIAL_DIR']}/rank{arguments.process_index}", "w") as file:
        seen = arguments.world_size, arguments.learning_rate, os.environ["MASTER_PORT"]
        json.dump([*seen, trainer.model.weight.item()], file)
    # Both trials hold their ports until each has got this far.
    open("arrived" + os.environ["HPD_TRIAL"], "w").close()
    wait_for("arrived0"); wait_for("arrived1")
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def cards(bench):
    bench.start("--simulate-gpus=4x8GiB")
    return bench


@pytest.mark.parametrize(
    "command",
    [
        "python train.py",
        pytest.param("torchrun --nproc-per-node=2 train.py", marks=pytest.mark.long),
    ],
)
def test_two_trainer_groups_run_together_and_each_reports_once(cards, command):
    study = cards.submit(
        TRAINER,
        wait=True,
        command=command,
        method="grid",
        metric="eval_loss",
        parameters={"lr": [0.01, 0.1]},
        resources={"gpus": 2},
    )
    ports = set()
    for trial in cards.trials(study):
        first, second = (json.loads(Path(trial["dir"], f"rank{x}").read_text()) for x in (0, 1))
        assert first == second
        assert first[:2] == [2, trial["params"]["lr"]]
        assert [step for step, _ in stored(cards, "eval_loss", trial["number"])] == [2, 4]
        assert len(stored(cards, "printed", trial["number"])) == 1
        assert cards.log(study, trial["number"]).count("printed=1") == 2
        assert trial["attempts"][0]["start"] == ("warm" if "python" in command else "cold")
        ports.add(first[2])
    assert len(ports) == 2
    assert not any("process group" in note for note in study["notes"])


def test_a_wrapper_script_is_given_a_port_for_its_launcher(cards):
    assert (
        cards.ctl("submit", "--wait", "--", "sh", "-c", "echo $PET_MASTER_PORT")
        .stdout[:-1]
        .isdigit()
    )


@pytest.mark.long
def test_accelerate_launch_runs_once_with_a_port_of_its_own(cards):
    study = cards.submit(
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        print(f"ranks={dist.get_world_size()} port={os.environ['MASTER_PORT']}")
        """,
        wait=True,
        command="accelerate launch --multi_gpu --num_processes 2 train.py",
        metric={"name": "ranks", "goal": "minimize"},
        resources={"gpus": 2},
    )
    assert stored(cards, "ranks") == [[None, 2]]
    assert study["best"]["metrics"]["port"] != 29500


@pytest.mark.parametrize(
    "command",
    [
        "python train.py",
        pytest.param("torchrun --nproc-per-node=2 train.py", marks=pytest.mark.long),
    ],
)
def test_when_one_rank_fails_all_end_and_its_error_is_the_reason(cards, command):
    (trial,) = cards.study(
        """
        import os, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            raise KeyError("the real cause")
        dist.barrier()
        """,
        status=1,
        command=command,
        resources={"gpus": 2},
    )
    assert trial["reason"].endswith("KeyError: 'the real cause'")


def test_cancelled_ranks_and_workers_that_ignore_sigterm_do_not_survive(cards):
    study = cards.submit(
        """
        import os, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.fork() or os.setsid()
        os.write(os.open("pids", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"%d " % os.getpid())
        wait_for("never")
        """,
        resources={"gpus": 2},
    )
    until(lambda: len(cards.read("pids").split()) == 4)
    cards.ctl("cancel", study["id"])
    assert not any(map(is_alive, cards.read("pids").split()))
    assert list((cards.home / "running").iterdir()) == []


def test_an_oom_on_any_rank_reruns_the_group(cards):
    (trial,) = cards.study(
        """
        import os
        if os.environ["HPD_ATTEMPT"] == "0":
            assert os.environ["RANK"] == "0", "CUDA out of memory"
            wait_for("never")
        """,
        resources={"gpus": 2, "ranks": 2, "gpu_memory": "2GiB"},
    )
    assert [attempt["outcome"] for attempt in trial["attempts"]] == ["oom", "completed"]


def test_ranks_that_were_asked_for_but_form_no_group_are_noted_and_ranks_1_runs_once(cards):
    script = """
        import os, hpd
        hpd.report(x=len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
        print("ran")
    """
    study = cards.submit(script, wait=True, resources={"gpus": 2, "ranks": 2})
    assert (stored(cards, "x"), cards.log(study).count("ran")) == ([[None, 2]], 2)
    assert "each copy did the whole job" in study["notes"][0]
    study = cards.submit(wait=True, resources={"gpus": 2, "ranks": 1})
    assert (study["notes"], cards.log(study)) == ([], "ran\n")


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("--gpus=2 --ranks=3 -- true", "1 or equal `gpus`"),
        ("--gpus=2 --ranks=2 -- torchrun t.py", "Leave `ranks` out"),
        ("--gpus=2 -- accelerate launch --gpu_ids=0,1 t.py", "set `gpus` instead"),
        ("--gpus=2 -- python -m deepspeed.launcher.runner --num_gpus 2 t.py", "set `gpus` instead"),
    ],
)
def test_ranks_that_cannot_work_are_refused(cards, arguments, remedy):
    cards.write("t.py", "")
    assert remedy in cards.refusal("submit", *arguments.split())
