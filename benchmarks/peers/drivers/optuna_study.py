"""Optuna on SQLite: in one process, in long-lived workers, or with a subprocess for each trial."""

import json
import multiprocessing
import os
import subprocess
import sys
import time

import optuna

PLAN = json.loads(os.environ["PLAN"])


def objective(asked: optuna.Trial) -> float:
    arguments = [f"--x={asked.number if PLAN['grid'] else asked.suggest_float('x', 0, 1)}"]
    if PLAN["how"] == "subprocesses":
        output = subprocess.check_output([sys.executable, "trial.py", *arguments], text=True)
        return float(output.rpartition("loss=")[2])
    import trial

    return trial.run(arguments)


def study() -> optuna.Study:
    return optuna.create_study(
        study_name="peer",
        storage="sqlite:///optuna.db",
        sampler=optuna.samplers.RandomSampler(),
        load_if_exists=True,
    )


def work(unclaimed: "multiprocessing.synchronize.Semaphore") -> None:
    shared = study()
    while unclaimed.acquire(block=False):
        shared.optimize(objective, n_trials=1)


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    made = study()
    if PLAN["how"] == "workers":
        context = multiprocessing.get_context("fork")
        unclaimed = context.Semaphore(PLAN["count"])
        workers = [context.Process(target=work, args=[unclaimed]) for _ in range(PLAN["slots"])]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    else:
        # In one process, threads would only contend for the GIL, and Trainer's state is global.
        threads = PLAN["slots"] if PLAN["how"] == "subprocesses" else 1
        made.optimize(objective, n_trials=PLAN["count"], n_jobs=threads)
    print(f"finished={time.monotonic()}")


main()
