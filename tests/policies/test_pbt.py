"""Population-based training."""

import json
import random
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpd.protocol import space
from hpd.protocol.spec import Beta, Choice, FloatRange, IntRange
from hpd.samplers.perturbation import perturb
from tests.support.bench import until

TOY = """
import hpd, json, os
h = hpd.params()["h0"], hpd.params()["h1"]
start = hpd.last_checkpoint()
first, theta = json.loads((start / "state").read_text()) if start else (0, [0.9, 0.9])
for step in range(first + 1, 101):
    TROUBLE
    theta = [x - 0.1 * 2 * rate * x for x, rate in zip(theta, h)]
    if step % 5 == 0:
        with hpd.checkpoint(step) as folder:
            (folder / "state").write_text(json.dumps([step, theta]))
        hpd.report(step=step, score=1.2 - theta[0] ** 2 - theta[1] ** 2)
"""
UNIT = {"min": 0.0, "max": 1.0}
QUADRATIC = {
    "metric": {"name": "score", "goal": "maximize"},
    "parameters": {"h0": UNIT, "h1": UNIT},
}
WORKERS = [{"h0": 1.0, "h1": 0.0}, {"h0": 0.0, "h1": 1.0}]


def toy(trouble="pass"):
    return TOY.replace("TROUBLE", trouble)


@pytest.mark.long
def test_on_the_papers_quadratic_it_nears_the_optimum_where_fixed_workers_stall(hpd):
    pbt = {"population": 2, "interval": 5, "initial": WORKERS}
    for seed in range(3):
        best = hpd.submit(toy(), wait=True, **QUADRATIC, pbt=pbt, seed=seed)["best"]
        assert best["value"] > 1.15
    fixed = hpd.study(toy(), **QUADRATIC, pbt=pbt | {"interval": 1000})
    assert [trial["value"] for trial in fixed] == pytest.approx([0.39, 0.39], abs=0.001)
    assert "before its first round" in hpd.json("status", "4")["notes"][-1]


def test_a_failed_member_is_replaced_and_nobody_is_perturbed_without_training(hpd):
    trouble = "assert step != 13 or os.environ['HPD_TRIAL'] != '1'; open('steps', 'a').write('x')"
    pbt = {"population": 4, "interval": 25}
    trials = hpd.study(toy(trouble), **QUADRATIC, pbt=pbt, max_concurrent=2, seed=0)
    assert trials[1]["state"] == "failed"
    assert sorted(t["member"] for t in trials if t["state"] == "completed") == [0, 1, 2, 3]
    assert len(hpd.read("steps")) == 4 * 100 - 13
    cloned = Counter((t["member"], t["parent"]["step"]) for t in trials if t["parent"])
    assert set(cloned.values()) == {1}
    assert {step for _, step in cloned} == {25, 50, 75, 100}
    last = trials[-1]  # it had nothing left to do
    donor = trials[last["parent"]["trial"]]
    assert (last["value"], last["params"]) == (donor["value"], donor["params"])


def test_members_that_never_report_the_metric_fail_at_the_first_round(hpd):
    script = """
    import hpd
    hpd.last_checkpoint()
    for step in range(1, 99):
        with hpd.checkpoint(step): pass
        hpd.report(step=step, accuracy=1)
    """
    study = hpd.submit(
        script, wait=True, status=1, **QUADRATIC, pbt={"population": 2, "interval": 5}
    )
    assert "never reported score, only accuracy" in study["reason"]


def test_a_budget_too_small_for_the_population_is_told_at_the_first_checkpoint(hpd):
    pbt, budget = {"population": 8, "interval": 5}, {"max_size": "200B"}
    study = hpd.submit(toy(), **QUADRATIC, pbt=pbt, checkpoints=budget, max_concurrent=1)
    until(lambda: hpd.status(study)["state"] == "paused")
    assert "a population of 8 needs" in hpd.status(study)["notes"][-1]


ORDERS = """
import hpd, json, os
start, rate = hpd.last_checkpoint(), hpd.params()["h0"]
first, score = json.loads((start / "state").read_text()) if start else (0, 0)

def save(every=1):
    if step % every == 0:
        with hpd.checkpoint(step) as folder:
            (folder / "state").write_text(json.dumps([step, score]))

for step in range(first + 1, 21):
    score = step + rate / 10
    BODY
"""


@pytest.mark.parametrize(
    "body",
    [
        "save(); step % 5 or hpd.report(step=step, score=score)",
        "save(); step % 2 or hpd.report(step=step, score=score)",
        "save(5); hpd.report(score=score)",
        "hpd.report(score=score); save()",
        "save(); print(f'score={score}')",
        "print(f'step={step} score={score}'); save(5)",
    ],
)
def test_saving_and_reporting_may_come_in_any_order_and_rhythm(hpd, body):
    pbt = {"population": 2, "interval": 5}
    trials = hpd.study(ORDERS.replace("BODY", body), **QUADRATIC, pbt=pbt, seed=0)
    completed = [trial for trial in trials if trial["state"] == "completed"]
    assert (len(completed), len(trials) >= 4) == (2, True)
    for trial in completed:
        assert trial["value"] == pytest.approx(20 + trial["params"]["h0"] / 10)


def test_a_member_that_misses_a_round_waits_for_the_rest_and_rounds_have_an_end(hpd):
    miss = "os.environ['HPD_TRIAL'] + os.environ['HPD_ATTEMPT'] == '00' and step == 5"
    body = f"save(5); {miss} and exit('MemoryError'); hpd.report(step=step, score=score)"
    pbt = {"population": 2, "interval": 5, "rounds": 3}
    trials = hpd.study(ORDERS.replace("BODY", body), **QUADRATIC, pbt=pbt)
    assert [trial["parent"]["step"] for trial in trials[2:]] == [10]
    assert [trial["step"] for trial in trials if trial["state"] == "completed"] == [15, 15]


BART = """
import json, os, torch
from transformers import BartConfig, BartForConditionalGeneration, HfArgumentParser
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback

class Witness(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        if state.is_world_process_zero:
            group = optimizer.param_groups[0]
            trial = int(os.environ["HPD_TRIAL"])
            seen = [trial, state.global_step, group["lr"], group["weight_decay"]]
            print(json.dumps(seen), file=open("seen", "a"), flush=True)

sizes = {f"{side}_{what}": size for side in ("encoder", "decoder")
         for what, size in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 32))}
model = BartForConditionalGeneration(BartConfig(vocab_size=200, d_model=64, **sizes))
rows = [{"input_ids": [i, i + 1, 2], "labels": [i, i + 1, 2]} for i in range(3, 19)]
(args,) = HfArgumentParser(Seq2SeqTrainingArguments).parse_args_into_dataclasses()
trainer = Seq2SeqTrainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[Witness()])
trainer.train()
trainer.evaluate()
"""


def on_disk(folder):
    """Files that are linked count once."""
    sizes = {}
    for path in folder.rglob("*"):
        try:
            status = path.stat()
        except FileNotFoundError:
            continue
        sizes[status.st_ino] = status.st_size * path.is_file()
    return sum(sizes.values())


@pytest.mark.long
def test_an_unchanged_seq2seq_script_on_two_ranks_outlasts_a_kill_inside_its_budget(bench):
    """Four members on a pool that holds one. A checkpoint takes 2.5 MB."""
    bench.start("--simulate-gpus=2x8GiB")
    options = "--output_dir out --max_steps 9 --save_steps 2 --save_total_limit 1 --report_to none"
    study = bench.submit(
        BART,
        command=f"python train.py {options} --per_device_train_batch_size 4 --disable_tqdm true",
        metric="eval_loss",
        parameters={
            "learning_rate": {"min": 1e-5, "max": 1e-2, "log": True},
            "weight_decay": {"min": 0.01, "max": 0.2},
        },
        pbt={"population": 4, "interval": 3},
        checkpoints={"max_size": "18MB"},
        resources={"gpus": 2, "gpu_memory": "exclusive"},
        seed=0,
    )
    peaks, is_over = [], threading.Event()

    def watch():
        while not is_over.wait(0.02):
            try:
                peaks.append(on_disk(bench.home / "studies/1/trials"))
            except FileNotFoundError:
                continue

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        until(lambda: len(bench.read("seen").splitlines()) > 16, 200)
        bench.kill_daemon()
        bench.start("--simulate-gpus=2x8GiB")
        assert bench.json("wait", study["id"])["counts"] == {"completed": 4, "pruned": 2}
    finally:
        is_over.set()
        watcher.join()
    assert 8e6 < max(peaks) <= 18e6
    left = on_disk(bench.home / "studies/1/trials")
    assert left == bench.status(study)["checkpoints_size"] < 3 * 2.6e6
    trials, seen = bench.trials(study), list(map(json.loads, bench.read("seen").splitlines()))
    assert len(seen) == 4 * 9
    for number, step, rate, decay in seen:
        params = trials[number]["params"]
        assert rate == pytest.approx(params["learning_rate"] * (9 - step) / 9)
        assert decay == params["weight_decay"]
    for clone in trials[4:]:
        assert clone["params"] != trials[clone["parent"]["trial"]]["params"]
        first = min(step for number, step, *_ in seen if number == clone["number"])
        assert first == clone["parent"]["step"]


domains = st.sampled_from(
    [
        *(FloatRange(0, 1), FloatRange(-2, 1e-3), FloatRange(1e-6, 1, log=True), Beta(2, 3)),
        *(FloatRange(16, 256, q=16), IntRange(1, 3), IntRange(-5, 900), Choice([8, 2, 4])),
        Choice(["a", None, True]),
    ]
)


@given(domains, st.floats(0, 1), st.lists(st.sampled_from([0.8, 1.2]), max_size=30))
def test_a_perturbed_value_keeps_its_bounds_and_type(domain, position, factors):
    value = first = space.value_at(domain, position)
    for factor in factors:
        value = perturb(domain, value, factor, random.Random(0))
        if isinstance(domain, Choice):
            assert value in domain.values
        else:
            assert getattr(domain, "low", 0) <= value <= getattr(domain, "high", 1)
            assert value % (getattr(domain, "q", None) or value or 1) == 0
            assert isinstance(value, int) == isinstance(first, int) or isinstance(
                domain, FloatRange
            )
