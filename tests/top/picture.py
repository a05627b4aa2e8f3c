"""Makes docs/top.svg: the real daemon and the real `hpctl top`, on stand-in cards, with trials that
hold made-up memory and report made-up curves."""

import sys
import tempfile
import time
from pathlib import Path

from tests.support.bench import ROOT, Bench, until
from tests.support.gpus import GIB, StandInGpus, compile_libraries
from tests.top import svg
from tests.top.terminal import Terminal

TRAINING = """
import math, os, random, sys, time
import card, hpd

params, seconds = hpd.params(), float(sys.argv[1])
chance = random.Random(os.environ["HPD_TRIAL"])
fit = math.exp(-((math.log10(params["lr"]) + 3.8) ** 2)) + chance.gauss(0, 0.05)
steps, pace = 20 * params.get("epochs", 2), chance.uniform(0.6, 1.4)
for step in range(1, steps + 1):
    card.hold(float(sys.argv[2]) + 70 * params["batch"], busy=chance.randint(12, 27))
    if step == 9 and params["lr"] > 1.5e-3:
        sys.exit("RuntimeError: the loss has diverged")
    learnt = (0.7 + 0.25 * fit) * (1 - math.exp(-step / 9)) + chance.gauss(0, 0.008)
    hpd.report(step=50 * step, accuracy=round(learnt, 4), eval_loss=round(2.4 - 2.2 * learnt, 4))
    print(f"step {50 * step}: accuracy is {learnt:.3f}", flush=True)
    if step % 20 == 0:
        with hpd.checkpoint(50 * step) as folder:
            open(f"{folder}/weights", "wb").write(bytes(6 * 2**20))
    time.sleep(seconds * pace)
"""
RATE = {"min": 1e-5, "max": 3e-3, "log": True}


def stage(bench, gpus, cards, pace=1.0):
    """Starts the daemon and the studies."""
    for index in range(cards):
        gpus.set(index, temperature=(71, 76, 64, 82)[index % 4])
    gpus.occupy(0, int(2.2 * GIB), graphics=True)
    bench.start("--cpus=48")
    bench.write("train.py", TRAINING)

    def submit(name, arguments, metric, memory, trials, **more):
        goal = "maximize" if metric == "accuracy" else "minimize"
        return bench.submit(
            name=name,
            command=f"python train.py {arguments}",
            metric={"name": metric, "goal": goal},
            resources={"gpu_memory": memory, "memory": "64MiB", "gpus": more.pop("gpus", 1)},
            run_cap=trials,
            seed=3,
            **{"method": "random", "parameters": {"lr": RATE, "batch": [16, 32]}, **more},
        )

    submit("spam-baseline", "0 1000", "accuracy", "4GiB", 8, wait=True)
    space = {"lr": RATE, "batch": [16, 32, 48], "epochs": [1, 2, 3], "optim": ["adamw", "lion"]}
    first = submit(
        "vit-flowers",
        f"{0.6 * pace} 2600",
        "accuracy",
        "7GiB",
        60,
        parameters=space,
        method="bayes",
        max_concurrent=2 * cards - 1,
        early_terminate={"type": "median", "min_iter": 14},
    )
    until(lambda: bench.status(first)["counts"].get("running") == 2 * cards - 1)
    submit("lora-rank", f"{3 * pace} 6200", "eval_loss", "10GiB", 12)


def main():
    with tempfile.TemporaryDirectory(prefix="hpd-picture-") as name:
        folder = Path(name)
        bench = Bench(folder)
        gpus = StandInGpus(folder / "gpus", compile_libraries(folder), [24] * 4)
        bench.env |= gpus.env
        try:
            stage(bench, gpus, 4)
            with Terminal(bench, size=(150, 40)) as terminal:
                until(lambda: bench.json("status", 2)["counts"].get("completed", 0) >= 7, 180)
                terminal.press("down", "down", "down", "down")
                time.sleep(5)  # so that the newest trials have curves
                path = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/top.svg"
                path.write_text(terminal.picture(svg.render))
        finally:
            bench.close()
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
