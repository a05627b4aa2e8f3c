"""Packed against one trial to a card, with real processes on stand-in cards.

Run it as `python -m benchmarks.packing`. hpd is told nothing about the trials' memory.
"""

import contextlib
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Workspace, daemon
from tests.support.gpus import GIB, StandInGpus, compile_libraries

SCRIPT = """\
import time
import card, hpd

card.hold(hpd.params()["need"], busy=20)
time.sleep(2)
print("loss=1")
"""


@contextlib.contextmanager
def stand_in_cards(sizes: list[int]) -> Iterator[tuple[StandInGpus, Workspace]]:
    with tempfile.TemporaryDirectory() as scratch:
        gpus = StandInGpus(Path(scratch, "gpus"), compile_libraries(Path(scratch)), sizes)
        with daemon("--cpus=16", env=gpus.env) as workspace:
            yield gpus, workspace


def measure(sizes: list[int], **study: Any) -> float:
    with stand_in_cards(sizes) as (_, workspace):
        began = time.monotonic()
        trials = workspace.study(SCRIPT, method="random", metric="loss", run_cap=48, **study)
        seconds = time.monotonic() - began
    outcomes = Counter(attempt["outcome"] for trial in trials for attempt in trial["attempts"])
    print(f"{seconds:5.1f} s, attempts: {dict(outcomes)}")
    return seconds


def delay_after_a_neighbour(goes_quiet: bool) -> float:
    """Seconds from someone else's leaving a card to our trial's start on it."""
    with stand_in_cards([24]) as (gpus, workspace):
        gpus.occupy(0, 2 * GIB, busy=90)
        while not json.loads(workspace.run("hpctl", "gpus", "--json"))[0]["foreign"]:
            pass
        workspace.run("hpctl", "submit", "--", "true")
        time.sleep(1 + random.random())  # so that it falls anywhere between two readings
        freed = time.time()
        gpus.occupy(0, 2 * GIB) if goes_quiet else gpus.vacate(0)
        workspace.run("hpctl", "wait", "1")
        (trial,) = json.loads(workspace.run("hpctl", "trials", "1", "--json"))
    return trial["attempts"][0]["started"] - freed


def main() -> None:
    print("48 trials of 5,000 MiB and 2 s on two 24 GiB stand-in cards, one to a card, then packed")
    even = {"need": 5000}
    alone = measure([24, 24], parameters=even, resources={"gpu_memory": "exclusive"})
    print(f"ratio: {alone / measure([24, 24], parameters=even):.2f}\n")

    print("48 trials of 2 to 21 GiB on a 24 and a 12 GiB stand-in card, likewise")
    mixed = {"need": {"min": 2048, "max": 21504}}
    alone = measure([24, 12], parameters=mixed, seed=0, resources={"gpu_memory": "exclusive"})
    print(f"ratio: {alone / measure([24, 12], parameters=mixed, seed=0):.2f}\n")

    for what, goes_quiet in (("ends", False), ("goes quiet", True)):
        delays = [delay_after_a_neighbour(goes_quiet) for _ in range(5)]
        print(f"start after a neighbour {what}: {min(delays):.2f} to {max(delays):.2f} s")


if __name__ == "__main__":
    main()
