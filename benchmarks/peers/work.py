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
    with open({records!r}, "a") as file:
        record = arguments[0], os.getpid(), gpu, loss, began, time.monotonic()
        file.write(" ".join(map(str, record)) + "\\n")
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
        records = str(folder / "records")
        script = _SCRIPT.format(imports=self.imports, body=self.body, records=records)
        (folder / "trial.py").write_text(script)
        for path in self.beside:
            (folder / path.name).write_text(path.read_text())


class TrialRecord(NamedTuple):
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
    records: list[TrialRecord]

    def cost(self) -> float:
        """Seconds of wall time for each trial, once every slot is past its start-up.

        It spans from one round of ends to another, so it doesn't matter how the slots are phased.
        """
        ends = sorted(record.ended for record in self.records)
        # A reused worker may have done many trials while the other was still importing.
        firsts = {record.pid: record.ended for record in reversed(self.records)}
        warm = max(ends.index(sorted(firsts.values())[:SLOTS][-1]) + 1, SLOTS, len(ends) // 10)
        if len(ends) - warm < SLOTS:
            raise SystemExit("The trials ran out before every slot was at work. Raise --scale.")
        span = statistics.mean(ends[-SLOTS:]) - statistics.mean(ends[warm - SLOTS : warm])
        return span / (len(ends) - warm)

    def to_first_line(self) -> float:
        return min(record.began for record in self.records) - self.started

    def gap(self) -> float:
        """The median time from a trial's last line to the first line of the next on its card."""
        order = sorted(self.records, key=lambda record: (record.card, record.began))
        gaps = [b.began - a.ended for a, b in itertools.pairwise(order) if a.card == b.card]
        if min(gaps) < 0 or len({record.card for record in order}) != SLOTS:
            raise SystemExit("The trials did not take turns on each card.")
        return statistics.median(gaps)


def read_records(folder: Path, count: int, isolated: bool) -> list[TrialRecord]:
    """In order of their ends. Refuses a run in which the work was not done as claimed."""
    path = folder / "records"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    records = [TrialRecord(x, int(pid), card, *map(float, rest)) for x, pid, card, *rest in lines]
    different = len({record.argument for record in records})
    if not len(records) == different == count:
        raise SystemExit(f"Of {count} trials, {different} ran, in {len(records)} runs.")
    if isolated and len({record.pid for record in records}) != count:
        raise SystemExit("Trials that should have had a process each shared one.")
    edges = sorted([(x.began, 1) for x in records] + [(x.ended, -1) for x in records])
    if max(itertools.accumulate(step for _, step in edges)) > SLOTS:
        raise SystemExit(f"More than {SLOTS} trials ran at once.")
    return sorted(records, key=lambda record: record.ended)
