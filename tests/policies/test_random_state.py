"""Attempts of a trial draw alike until training resumes, and from there they replay nothing."""

import json
import venv

import pytest

from tests.script_searches.test_trainer import script

TELL = """
import json, os

def tell(**seen):
    who = {"trial": int(os.environ["HPD_TRIAL"]), "attempt": int(os.environ["HPD_ATTEMPT"])}
    with open("seen", "a") as file:
        file.write(json.dumps(who | seen) + "\\n")

def crash_once():
    if os.environ["HPD_ATTEMPT"] == "0":
        raise MemoryError
"""


@pytest.fixture
def lab(hpd):
    hpd.write("telling.py", TELL)
    return hpd


def seen(lab, name, **who):
    rows = map(json.loads, lab.read("seen").splitlines())
    return [row[name] for row in rows if name in row and who.items() <= row.items()]


def are_distinct(values):
    return len({json.dumps(x) for x in values}) == len(values) > 1


LOOP = """
import random, numpy as np, torch, hpd
from telling import tell, crash_once

def train(start, draw):
    for step in range(int((start / "step").read_text()) + 1 if start else 0, 4):
        tell(batch=draw())
        with hpd.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
        hpd.report(step=step, loss=1)
        if step == 1 and CRASHES:
            crash_once()

def main():
    start = hpd.last_checkpoint()  # ahead of the split
    SEED
    own, generator = random.Random(KEY), np.random.default_rng(KEY)

    def draw():
        shared = random.random(), np.random.rand(), torch.rand(1).item()
        return [*shared, own.random(), generator.random(), np.random.default_rng().random()]

    tell(split=draw(), order=list(set("abcdefghijkl")))
    train(start, draw)

main()
"""
UNSEEDED = LOOP.replace("SEED", "").replace("KEY", "")


@pytest.mark.parametrize("start", ["warm", pytest.param("cold", marks=pytest.mark.long)])
def test_a_resumed_loop_keeps_its_split_and_gets_new_batches(lab, start):
    text = UNSEEDED.replace("CRASHES", "True")
    trials = lab.study(text, metric="loss", run_cap=2, warm_start=start == "warm")
    assert [[x["start"] for x in trial["attempts"]] for trial in trials] == [[start] * 2] * 2
    for name in ("split", "order"):
        for trial in (0, 1):
            first, second = seen(lab, name, trial=trial)
            assert first == second
    draws = seen(lab, "split", attempt=0) + seen(lab, "batch")
    assert len(draws) == 10
    assert all(map(are_distinct, zip(*draws, strict=True)))


def test_a_seeded_loop_resumes_with_the_batches_of_an_unbroken_run(lab):
    text = LOOP.replace("SEED", "random.seed(1); np.random.seed(2); torch.manual_seed(3)")
    text = text.replace("KEY", "4").replace("CRASHES", "hpd.params()['crashes']")
    trials = lab.study(text, metric="loss", method="grid", parameters={"crashes": [False, True]})
    assert [len(trial["attempts"]) for trial in trials] == [1, 2]
    unbroken, resumed = ([x[:-1] for x in seen(lab, "batch", trial=trial)] for trial in (0, 1))
    assert resumed == unbroken


def test_a_clone_has_its_ancestors_split_and_no_round_repeats_a_batch(lab):
    text = """
    import random, hpd
    from telling import tell

    split, start = random.random(), hpd.last_checkpoint()
    past = eval((start / "past").read_text()) if start else [split]
    assert past[0] == split
    while len(past) <= 6:
        past.append(random.random())
        with hpd.checkpoint(len(past) - 1) as folder:
            (folder / "past").write_text(repr(past))
        hpd.report(step=len(past) - 1, loss=hpd.params()["x"])
    tell(past=past)
    """
    trials = lab.study(
        text,
        metric="loss",
        parameters={"x": {"min": 0.1, "max": 1.0}},
        pbt={"population": 4, "interval": 2},
    )
    assert len(trials) > 4
    assert {trial["state"] for trial in trials} == {"completed", "pruned"}
    assert list(map(are_distinct, seen(lab, "past"))) == [True] * 4


def test_each_process_draws_its_own_numbers_and_the_same_in_every_attempt(lab):
    text = """
    import os, random, subprocess, sys
    from telling import tell

    tell(number=random.random())
    if len(sys.argv) == 1:
        subprocess.run([sys.executable, "train.py", "child"])
        for _ in range(2):
            if not os.fork():
                tell(number=random.random())
                os._exit(0)
            os.wait()
    """
    lab.write("crash.py", "import telling; telling.crash_once()")
    lab.write("run.sh", "python train.py; python train.py; python crash.py")
    lab.study(text, command="sh run.sh")
    assert seen(lab, "number", attempt=0) == seen(lab, "number", attempt=1)
    assert len(set(seen(lab, "number"))) == 8


def test_the_folds_of_a_resumed_loop_are_the_same(lab):
    text = """
    import hpd, numpy as np
    from sklearn.model_selection import KFold
    from telling import tell, crash_once

    start = hpd.last_checkpoint()
    for _, rows in KFold(2, shuffle=True).split(range(40)):
        tell(rows=rows.tolist())
        for step in range(1):
            tell(batch=np.random.rand())
            with hpd.checkpoint(step):
                pass
            crash_once()
    hpd.report(loss=1)
    """
    lab.study(text, metric="loss")
    first, again, _ = seen(lab, "rows")
    assert first == again
    assert are_distinct(seen(lab, "batch"))


def test_a_script_that_resumes_from_its_own_file_keeps_its_split_and_gets_a_new_order(lab):
    text = """
    import os, torch
    from torch.utils.data import DataLoader
    from telling import tell, crash_once

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    if os.path.exists(path := os.environ["HPD_TRIAL_DIR"] + "/last.pt"):
        optimizer.load_state_dict(torch.load(path))
    tell(split=torch.randperm(30).tolist())
    tell(order=next(iter(DataLoader(range(30), 30, shuffle=True))).tolist())
    torch.save(optimizer.state_dict(), path)
    crash_once()
    """
    lab.study(text)
    first, second = seen(lab, "split")
    assert first == second
    assert are_distinct(seen(lab, "order"))


OWN_FILE = """
import json, os, random, numpy as np
from telling import tell, crash_once

folder = FOLDER
os.makedirs(folder, exist_ok=True)
assert not [name for name in os.listdir(folder) if "random" in name]
if os.path.exists(f"{folder}/shards"):
    open(f"{folder}/shards").close()
for shard in range(2):
    random.random()
    open(f"{folder}/shards", "w").close()
first = json.load(open(f"{folder}/epoch")) + 1 if os.path.exists(f"{folder}/epoch") else 0

def draw():
    return [random.random(), np.random.rand(), np.random.default_rng().random()]

tell(split=draw())
for epoch in range(first, 4):
    tell(batch=draw())
    with open(f"{folder}/new", "w") as file:
        json.dump(epoch, file)
    os.replace(file.name, f"{folder}/epoch")
    if epoch == 1:
        crash_once()
"""


@pytest.mark.parametrize("folder", ["os.environ['HPD_TRIAL_DIR']", "'out'"])
def test_reading_back_its_own_file_keeps_the_split_and_replays_no_batch(lab, folder):
    lab.study(OWN_FILE.replace("FOLDER", folder))
    first, second = seen(lab, "split")
    assert first == second
    assert len(seen(lab, "batch")) == 4
    assert all(map(are_distinct, zip(first, *seen(lab, "batch"), strict=True)))


def test_a_generator_that_is_first_loaded_inside_the_loop_replays_no_batch(lab):
    text = """
    import os, numpy as np
    from telling import tell, crash_once

    for epoch in range(int(open("done").read()) if os.path.exists("done") else 0, 2):
        tell(batch=np.random.rand())
        with open("done", "w") as file:
            print(epoch + 1, file=file)
        crash_once()
    """
    lab.study(text)
    assert are_distinct(seen(lab, "batch"))


def test_asking_for_a_fresh_seed_gives_each_trial_one_split(lab):
    text = """
    import random, numpy as np, torch
    from telling import tell, crash_once

    for _ in range(2):
        random.seed(None), np.random.seed(None), torch.seed()
        tell(split=[random.random(), np.random.rand(), torch.rand(1).item()])
    crash_once()
    print("loss: 1")
    """
    lab.study(text, metric="loss", run_cap=2)
    for trial in (0, 1):
        first, second = (seen(lab, "split", trial=trial, attempt=x) for x in (0, 1))
        assert first == second
    assert all(map(are_distinct, zip(*seen(lab, "split", attempt=0), strict=True)))


@pytest.mark.long
def test_a_loader_whose_workers_start_ahead_of_the_loop_gets_a_new_order(lab):
    text = """
    import hpd, torch
    from torch.utils.data import DataLoader
    from telling import tell, crash_once

    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    if start := hpd.last_checkpoint():
        optimizer.load_state_dict(torch.load(start / "optimizer"))
    batches = iter(DataLoader(range(1000), 8, shuffle=True, num_workers=1))
    for step in range(bool(start), 2):
        tell(batch=next(batches).tolist())
        with hpd.checkpoint(step) as folder:
            torch.save(optimizer.state_dict(), folder / "optimizer")
        crash_once()
    """
    lab.study(text)
    assert are_distinct(seen(lab, "batch"))


@pytest.mark.long
def test_ranks_that_drew_alike_go_on_alike_with_new_batches(lab):
    text = """
    import os, random, time, hpd
    from telling import tell, crash_once

    random.seed(0)
    start, rank = hpd.last_checkpoint(), os.environ["RANK"]
    for step in range(bool(start), bool(start) + 1):
        tell(batch=random.random(), rank=rank)
        open(f"drawn-{step}-{rank}", "w").close()
        wait_for(f"drawn-{step}-1")
        with hpd.checkpoint(step):
            pass
        if rank == "0":
            crash_once()
    """
    lab.study(text.replace("\n    ", "\n"), resources={"ranks": 2})
    assert seen(lab, "batch", rank="0") == seen(lab, "batch", rank="1")
    assert are_distinct(seen(lab, "batch", rank="0"))


def test_a_resumed_trainer_keeps_its_split_and_its_collators_generator_goes_on(lab):
    text = """
    import numpy as np
    from telling import tell, crash_once
    from transformers import TrainerCallback, default_data_collator

    class Crash(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                crash_once()

    noise = np.random.default_rng()
    tell(split=[np.random.rand(), torch.rand(1).item(), noise.random()])

    def collate(rows):
        tell(noise=noise.random())
        return default_data_collator(rows)

    trainer = make()
    trainer.data_collator = collate
    trainer.add_callback(Crash())
    trainer.train()
    """
    lab.study(script(text))
    first, second = seen(lab, "split")
    assert first == second
    assert are_distinct(seen(lab, "noise")[:2] + seen(lab, "noise", attempt=1))


@pytest.mark.long
def test_a_resumed_lightning_fit_keeps_its_split_and_gets_a_new_order(lab):
    text = """
    import os, lightning as L, torch
    from telling import tell, crash_once

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def train_dataloader(self):
            rows = torch.randperm(60)[:30]
            tell(split=rows.tolist())
            return torch.utils.data.DataLoader(rows, 30, shuffle=True)

        def training_step(self, batch, _):
            if self.current_epoch == 2:
                crash_once()
            tell(order=batch.tolist())
            return self.w * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    folder = os.environ["HPD_TRIAL_DIR"]
    saver = L.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
    last = f"{folder}/last.ckpt"
    trainer = L.Trainer(max_epochs=4, logger=False, callbacks=saver, accelerator="cpu")
    trainer.fit(Model(), ckpt_path=last if os.path.exists(last) else None)
    """
    lab.study(text)
    first, second = seen(lab, "split")
    assert first == second
    assert len(seen(lab, "order")) == 4
    assert are_distinct(seen(lab, "order"))


def test_a_stored_search_that_runs_in_place_asks_new_points_after_a_restart(lab):
    lab.write(
        "search.py",
        """
        import optuna
        from telling import *

        study = optuna.create_study(storage="sqlite:///s.db", study_name="s", load_if_exists=True)
        study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=3)
        crash_once()
        tell(points=[trial.value for trial in study.trials])
        """,
    )
    lab.ctl("submit", "--wait", "--no-intercept", "--", "python", "search.py")
    assert len(set(json.loads(lab.read("seen"))["points"])) == 6


OWN_GENERATOR = """
import random
from telling import tell, crash_once

tell(split=random.Random().random())
crash_once()
"""


def test_a_folder_whose_name_ends_in_packages_holds_the_users_code(lab):
    lab.write("my-packages/train.py", OWN_GENERATOR)
    lab.write("my-packages/telling.py", TELL)
    lab.submit(command="python my-packages/train.py", wait=True)
    first, second = seen(lab, "split")
    assert first == second


def test_a_module_that_a_pth_file_has_imported_is_seeded_too(lab):
    venv.create(lab.work / "env", symlinks=True)
    (site,) = lab.work.glob("env/lib/python*/site-packages")
    (site / "early.pth").write_text("import random")
    lab.write("train.py", OWN_GENERATOR)
    lab.submit(command="env/bin/python train.py", wait=True)
    first, second = seen(lab, "split")
    assert first == second
