"""The trials that every contender runs, and what the times that they write down mean."""

import itertools
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

SLOTS = 2

#: Those who start a process run it, and the others import it once and call `run`.
_SCRIPT = """\
import os, sys, time
{imports}


def run(arguments):
    began = time.monotonic()
    loss = 0.5
    {body}
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES") or "-"
    with open({stamps!r}, "a") as file:
        stamp = arguments[0], os.getpid(), gpu, loss, began, time.monotonic()
        file.write(" ".join(map(str, stamp)) + "\\n")
    return loss


if __name__ == "__main__":
    print(f"loss={{run(sys.argv[1:])}}")
"""
TORCH = "import torch\nfrom transformers import Trainer"


@dataclass(frozen=True)
class Work:
    """`count` trials of a random search over one number, or of a grid that counts from 0."""

    count: int
    imports: str = ""
    body: str = "pass"
    grid: bool = False
    beside: tuple[Path, ...] = ()  # modules that the trial imports
    study: dict[str, Any] = field(default_factory=dict)  # more keys for hpd

    def write(self, folder: Path) -> None:
        stamps = str(folder / "stamps")
        script = _SCRIPT.format(imports=self.imports, body=self.body, stamps=stamps)
        (folder / "trial.py").write_text(script)
        for path in self.beside:
            (folder / path.name).write_text(path.read_text())


class Stamp(NamedTuple):
    argument: str
    pid: int
    card: str
    loss: float
    began: float
    ended: float


@dataclass(frozen=True)
class Run:
    """Times are of the monotonic clock, which all processes share."""

    started: float
    finished: float
    stamps: list[Stamp]

    def cost(self) -> float:
        """Seconds of wall time for each trial, once every slot is past its start-up.

        It spans from one round of ends to another, so it doesn't matter how the slots are phased.
        """
        ends = sorted(stamp.ended for stamp in self.stamps)
        # A reused worker may have done many trials while the other was still importing.
        firsts = {stamp.pid: stamp.ended for stamp in reversed(self.stamps)}
        warm = max(ends.index(sorted(firsts.values())[:SLOTS][-1]) + 1, SLOTS, len(ends) // 10)
        if len(ends) - warm < SLOTS:
            raise SystemExit("The trials ran out before every slot was at work. Raise --scale.")
        span = statistics.mean(ends[-SLOTS:]) - statistics.mean(ends[warm - SLOTS : warm])
        return span / (len(ends) - warm)

    def to_first_line(self) -> float:
        return min(stamp.began for stamp in self.stamps) - self.started

    def gap(self) -> float:
        """The median time from a trial's last line to the first line of the next on its card."""
        order = sorted(self.stamps, key=lambda stamp: (stamp.card, stamp.began))
        gaps = [b.began - a.ended for a, b in itertools.pairwise(order) if a.card == b.card]
        if min(gaps) < 0 or len({stamp.card for stamp in order}) != SLOTS:
            raise SystemExit("The trials did not take turns on each card.")
        return statistics.median(gaps)


def read_stamps(folder: Path, count: int, isolated: bool) -> list[Stamp]:
    """In order of their ends. Refuses a run in which the work was not done as claimed."""
    path = folder / "stamps"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    stamps = [Stamp(x, int(pid), card, *map(float, rest)) for x, pid, card, *rest in lines]
    different = len({stamp.argument for stamp in stamps})
    if not len(stamps) == different == count:
        raise SystemExit(f"Of {count} trials, {different} ran, in {len(stamps)} runs.")
    if isolated and len({stamp.pid for stamp in stamps}) != count:
        raise SystemExit("Trials that should have had a process each shared one.")
    edges = sorted([(x.began, 1) for x in stamps] + [(x.ended, -1) for x in stamps])
    if max(itertools.accumulate(step for _, step in edges)) > SLOTS:
        raise SystemExit(f"More than {SLOTS} trials ran at once.")
    return sorted(stamps, key=lambda stamp: stamp.ended)
