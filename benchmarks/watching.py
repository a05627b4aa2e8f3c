"""What `hpctl top` costs a study of empty trials that is already 10,000 trials long.

Each round counts the trials that end in three stretches, in rotating order: with no `top`, with
`top` as it opens, and with `top` sorted by result, for which it holds every trial. `top` is the
real program, in a pseudo-terminal of 200 by 60, and a stretch begins once it has loaded.
"""

import argparse
import contextlib
import fcntl
import json
import os
import select
import statistics
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks.harness import daemon
from hpctl.phrases import ended
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetStudy, Studies

STUDY = {
    "command": "python train.py",
    "method": "random",
    "metric": "loss",
    "parameters": {"x": {"min": 0.0, "max": 1.0}},
    "run_cap": 10**7,
}
SCRIPT = "import random\nprint(f'loss={random.random()}')\n"


def trials_ended() -> int:
    return ended(ask(GetStudy("1"), Studies).studies[0])


@contextlib.contextmanager
def top(is_sorted: bool) -> Iterator[tuple[psutil.Process, Callable[[float], bytes]]]:
    """With a function that reads the terminal for so many seconds."""
    ours, theirs = os.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 60, 200, 0, 0))
    command = [os.path.join(os.path.dirname(sys.executable), "hpctl"), "top"]
    env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "60"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)

    def read(seconds: float) -> bytes:
        data, deadline = b"", time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([ours], [], [], left)[0]:
                data += os.read(ours, 2**20)
        return data

    try:
        while b"completed" not in read(1):
            pass
        if is_sorted:
            os.write(ours, b"s")
            while b"by best" not in (drawn := read(2)) or b"loading" in drawn:
                pass
        yield psutil.Process(process.pid), read
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def rate(wait: Callable[[float], object], seconds: float) -> float:
    before, began = trials_ended(), time.monotonic()
    wait(seconds)
    return (trials_ended() - before) / (time.monotonic() - began)


def stretch(kind: str, seconds: float) -> tuple[float, float]:
    """Trials a second, and the part of a core that `top` took."""
    if kind == "closed":
        return rate(time.sleep, seconds), 0
    with top(kind == "sorted") as (process, read):
        process.cpu_percent()
        return rate(read, seconds), process.cpu_percent() / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000, help="before the first round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=8, help="of each stretch")
    options = parser.parse_args()
    kinds = ["closed", "open", "sorted"]
    results: dict[str, list[tuple[float, float]]] = {kind: [] for kind in kinds}
    with daemon("--gpus=none") as workspace:
        os.environ["HPD_HOME"] = str(workspace.folder / "home")
        (workspace.folder / "train.py").write_text(SCRIPT)
        (workspace.folder / "study.json").write_text(json.dumps(STUDY))
        workspace.run("hpctl", "submit", "study.json")
        while trials_ended() < options.trials:
            time.sleep(1)
        for round in range(options.rounds):
            for kind in kinds[round % 3 :] + kinds[: round % 3]:
                results[kind].append(stretch(kind, options.seconds))
        print(f"{options.rounds} rounds, from {options.trials} to {trials_ended()} trials")
    rates = [rate for rate, _ in results["closed"]]
    print(f"closed: {statistics.median(rates):.0f} trials/s ({min(rates):.0f} to {max(rates):.0f})")
    for kind in kinds[1:]:
        ratios = [mine / base for (mine, _), base in zip(results[kind], rates, strict=True)]
        print(
            f"{kind} / closed: median {statistics.median(ratios):.3f} "
            f"({min(ratios):.3f} to {max(ratios):.3f}); "
            f"top took {statistics.mean(cpu for _, cpu in results[kind]):.1%} of a core"
        )


if __name__ == "__main__":
    main()
