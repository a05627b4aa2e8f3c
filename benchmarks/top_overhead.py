"""What `hpctl top` costs a study of empty trials that is already 10,000 trials long.

Each round counts the trials that end in three periods, in rotating order: with no `top`, with
`top` as it opens, and with `top` sorted by result, for which it holds every trial. `top` is the
real program, in a pseudo-terminal of 200 by 60, and a period begins once it has loaded.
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
from typing import NamedTuple

import psutil

from benchmarks.harness import daemon
from hpctl.terminal.phrases import ended
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetPool, GetStudy, Pool, Studies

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


class Sample(NamedTuple):
    rate: float  # trials a second
    daemon: float  # seconds of its processor time for each trial
    top: float  # the part of a core that it took


def sample(kind: str, seconds: float) -> Sample:
    processes = [psutil.Process(ask(GetPool(), Pool).pool.pid)]

    def counters() -> list[float]:
        return [time.monotonic(), trials_ended(), *(sum(x.cpu_times()[:2]) for x in processes)]

    with contextlib.ExitStack() as stack:
        wait: Callable[[float], object] = time.sleep
        if kind != "closed":
            process, wait = stack.enter_context(top(kind == "sorted"))
            processes.append(process)
        before = counters()
        wait(seconds)
        took, trials, daemons, *tops = (b - a for a, b in zip(before, counters(), strict=True))
    return Sample(trials / took, daemons / trials, sum(tops) / took)


def report(results: dict[str, list[Sample]]) -> None:
    def spread(values: list[float], digits: int) -> str:
        figures = statistics.median(values), min(values), max(values)
        return "{} ({} to {})".format(*(f"{x:.{digits}f}" for x in figures))

    print(f"closed: {spread([x.rate for x in results['closed']], 0)} trials a second")
    for kind in ("open", "sorted"):
        pairs = list(zip(results[kind], results["closed"], strict=True))
        print(
            f"{kind} / closed: trial rate {spread([a.rate / b.rate for a, b in pairs], 3)}, "
            f"daemon's time for each trial {spread([a.daemon / b.daemon for a, b in pairs], 3)}; "
            f"top took {statistics.mean(x.top for x in results[kind]):.1%} of a core",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000, help="before the first round")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=8, help="of each period")
    options = parser.parse_args()
    kinds = ["closed", "open", "sorted"]
    results: dict[str, list[Sample]] = {kind: [] for kind in kinds}
    with daemon("--gpus=none") as workspace:
        workspace.enter()
        (workspace.folder / "train.py").write_text(SCRIPT)
        (workspace.folder / "study.json").write_text(json.dumps(STUDY))
        workspace.run("hpctl", "submit", "study.json")
        while trials_ended() < options.trials:
            time.sleep(1)
        for round in range(options.rounds):
            for kind in kinds[round % 3 :] + kinds[: round % 3]:
                results[kind].append(sample(kind, options.seconds))
        print(
            f"{options.rounds} rounds, from {options.trials} to {trials_ended()} trials; medians:"
        )
        report(results)


if __name__ == "__main__":
    main()
