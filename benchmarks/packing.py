"""Packed against one trial to a card, with real processes on stand-in cards.

Run it as `python -m benchmarks.packing`. hpd is told nothing about the trials' memory.
"""

import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.harness import daemon
from tests.support.gpus import StandInGpus, compile_libraries

SCRIPT = """\
import time
import card, hpd

card.hold(hpd.params()["need"], busy=20)
time.sleep(2)
print("loss=1")
"""


def measure(sizes: list[int], **study: Any) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        gpus = StandInGpus(Path(scratch, "gpus"), compile_libraries(Path(scratch)), sizes)
        with daemon("--cpus=16", env=gpus.env) as workspace:
            began = time.monotonic()
            trials = workspace.study(SCRIPT, method="random", metric="loss", run_cap=48, **study)
            seconds = time.monotonic() - began
    outcomes = Counter(attempt["outcome"] for trial in trials for attempt in trial["attempts"])
    print(f"{seconds:5.1f} s, attempts: {dict(outcomes)}")
    return seconds


def main() -> None:
    print("48 trials of 5,000 MiB and 2 s on two 24 GiB stand-in cards, one to a card, then packed")
    even = {"need": 5000}
    alone = measure([24, 24], parameters=even, resources={"gpu_memory": "exclusive"})
    print(f"ratio: {alone / measure([24, 24], parameters=even):.2f}\n")

    print("48 trials of 2 to 21 GiB on a 24 and a 12 GiB stand-in card, likewise")
    mixed = {"need": {"min": 2048, "max": 21504}}
    alone = measure([24, 12], parameters=mixed, seed=0, resources={"gpu_memory": "exclusive"})
    print(f"ratio: {alone / measure([24, 12], parameters=mixed, seed=0):.2f}")


if __name__ == "__main__":
    main()
