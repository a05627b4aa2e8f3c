"""What a trial that imports torch and Trainer costs, warm and cold, in one run.

A trial's cost is the time from the end of the trial before it to its own end, with one running at a
time. That takes in sampling, the commits, the start, the exit and the clean-up.
"""

import itertools
import statistics
import time

from benchmarks.harness import Workspace, daemon

SCRIPT = """\
import torch
from transformers import Trainer

print("loss=0.5")
"""


def measure(workspace: Workspace, start: str, trials: int) -> float:
    began = time.time()
    done = workspace.study(
        SCRIPT,
        method="random",
        metric="loss",
        parameters={"x": {"min": 0.0, "max": 1.0}},
        run_cap=trials + 1,
        max_concurrent=1,
        warm_start=start == "warm",
    )
    attempts = [trial["attempts"][0] for trial in done]
    if {attempt["start"] for attempt in attempts} != {start}:
        raise SystemExit(f"not every trial started {start}: {attempts[0]['cold_reason']}")
    costs = [1000 * (b["ended"] - a["ended"]) for a, b in itertools.pairwise(attempts)]
    print(
        f"{start}: mean {statistics.mean(costs):.0f} ms ({min(costs):.0f} to {max(costs):.0f}) "
        f"over {trials} trials; the first ended {attempts[0]['ended'] - began:.1f} s after submit"
    )
    return statistics.mean(costs)


def main() -> None:
    # Cold starts get their bytecode cache, as they would for a user.
    with daemon("--gpus=none", env={"PYTHONDONTWRITEBYTECODE": ""}) as workspace:
        cold, warm = measure(workspace, "cold", 8), measure(workspace, "warm", 100)
    print(f"cold / warm: {cold / warm:.1f}")


if __name__ == "__main__":
    main()
