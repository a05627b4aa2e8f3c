"""Times every `hpctl` command and every call of the Python client, on a small and a large home.

Each home holds finished jobs, a search of many short trials, and a study whose few trials have
long curves. The two homes take turns, and each figure is the median of its repeats.
"""

import argparse
import contextlib
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import hpctl
from benchmarks.harness import Workspace, compile_packages, cpu_seconds, daemon, markdown_table
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetPool, Pool

BASELINE = "python -c 'import click, msgspec'"
#: They run in this order, in which each finds its study in a state that it can act on.
COMMANDS = [
    BASELINE,
    "hpctl --help",
    "hpctl schema",
    "hpctl completion bash",
    "hpctl __complete bash 'hpctl status '",
    "hpctl __complete bash 'hpctl logs search '",
    "hpctl init train.py -o -",
    "hpctl submit study.yaml --dry-run",
    "hpctl submit study.yaml",
    "hpctl cancel train",
    "hpctl rm train",
    "hpctl gpus",
    "hpctl ls",
    "hpctl ls --json",
    "hpctl top search --once",
    "hpctl status search",
    "hpctl trials search",
    "hpctl trials search --json",
    "hpctl best search",
    "hpctl ancestry search",
    "hpctl logs search 0",
    "hpctl why search",
    "hpctl wait curves",
    "hpctl report search -fo out.html",
    "hpctl report curves -fo out.html",
    "hpctl export search -fo out.csv",
    "hpctl export search -fo out.db",
    "hpctl export curves -fo out.db",
    "hpctl extend search --trials 1",
    "hpctl priority search 0",
    "hpctl pause search",
    "hpctl resume search",
    "hpctl cancel search",
    "hpctl retry search",
    "python -c 'import hpctl; hpctl.gpus()'",
]
#: Likewise. They run in this process, after a round that has paid for their imports.
CALLS = [
    "hpctl.dry_run('study.yaml')",
    "job = hpctl.submit('study.yaml')",
    "job.cancel()",
    "job.remove()",
    "hpctl.gpus()",
    "hpctl.studies()",
    "search = hpctl.study('search')",
    "curves = hpctl.study('curves')",
    "search.status()",
    "search.trials()",
    "search.dataframe()",
    "search.best()",
    "search.ancestry()",
    "search.logs(0)",
    "list(search.follow_logs(0))",
    "search.why()",
    "curves.wait()",
    "list(curves.updates())",
    "search.report('out.html', force=True)",
    "search.export('out.csv', force=True)",
    "search.extend(1)",
    "search.pause()",
    "search.resume()",
    "search.cancel()",
    "search.retry()",
]
#: These can run only once.
LAST_CALLS = ["curves.remove()", "search.cancel(); search.remove()"]

_CURVES, _METRICS = 10, 10
_TRAIN = f"""\
import argparse, hpd

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--steps", type=int, default=1)
args = parser.parse_args()
for step in range(1, args.steps + 1):
    loss = args.lr + 1 / step
    hpd.report(step=step, loss=loss, **{{f"m{{i}}": i * loss for i in range(1, {_METRICS})}})
"""
_STUDY_FILE = """\
name: train
command: python train.py
metric: loss
parameters:
  lr: {min: 0.0, max: 1.0}
"""


class Size(NamedTuple):
    jobs: int
    trials: int
    steps: int

    def __str__(self) -> str:
        reports = _CURVES * _METRICS * self.steps
        return f"{self.jobs:,} jobs, a search of {self.trials:,} trials, {reports:,} reports"


class Cost(NamedTuple):
    seconds: float
    daemon_cpu: float
    peak_memory: int | None  # of a command, in bytes


class Home:
    """A daemon with its studies, and what each command and call has cost there."""

    def __init__(self, workspace: Workspace, by_cpu: bool) -> None:
        self._workspace, self._by_cpu = workspace, by_cpu
        self._variables: dict[str, object] = {"hpctl": hpctl}
        self.costs: dict[str, list[Cost]] = defaultdict(list)
        workspace.enter()
        self._pid = ask(GetPool(), Pool).pool.pid

    def fill(self, size: Size) -> None:
        (self._workspace.folder / "train.py").write_text(_TRAIN)
        (self._workspace.folder / "study.yaml").write_text(_STUDY_FILE)
        for number in range(size.jobs):
            hpctl.submit(["true"], name=f"job-{number}").wait(progress=False)
        unit = {"min": 0.0, "max": 1.0}
        space = {"lr": unit, "dropout": unit, "batch": [8, 16, 32], "layers": {"min": 2, "max": 6}}
        echo = ["echo", "loss=${lr}", "${args_no_hyphens}"]
        search = {"command": echo, "parameters": space, "run_cap": size.trials}
        curves = {"command": f"python train.py --steps {size.steps}", "run_cap": _CURVES}
        for name, keys in [("search", search), ("curves", curves)]:
            common = {"method": "random", "metric": "loss", "parameters": {"lr": unit}}
            hpctl.submit(common | keys, name=name).wait(progress=False)
        # This job takes every core, so that what the timed commands queue never starts.
        hpctl.submit(["sleep", "1d"], cpus=2, stall_timeout="off")

    def measure(self, text: str, run: Callable[["Home", str], tuple[float, int | None]]) -> None:
        self._workspace.enter()
        began, daemon_before = time.perf_counter(), cpu_seconds(self._pid)
        client_cpu, memory = run(self, text)
        seconds, daemon_cpu = time.perf_counter() - began, cpu_seconds(self._pid) - daemon_before
        cost = Cost(client_cpu + daemon_cpu if self._by_cpu else seconds, daemon_cpu, memory)
        self.costs[text].append(cost)

    def run_command(self, text: str) -> tuple[float, int]:
        """Returns the CPU time and the peak memory of its process."""
        with open("output", "w+") as output:
            process = subprocess.Popen(shlex.split(text), stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                output.seek(0)
                sys.exit(f"{text} failed:\n{output.read()}")
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024

    def run_call(self, text: str) -> tuple[float, None]:
        began = time.process_time()
        with open("output", "w") as output, contextlib.redirect_stderr(output):
            exec(text, self._variables)
        return time.process_time() - began, None

    def median(self, text: str, field: str = "seconds") -> float:
        """The first round warms the caches, so it counts only if it is the only one."""
        costs = self.costs[text]
        return statistics.median(getattr(cost, field) or 0 for cost in costs[1:] or costs)


def rows(small: Home, large: Home) -> Iterator[list[str]]:
    for text in large.costs:
        seconds, memory = large.median(text), large.median(text, "peak_memory")
        yield [
            f"`{text}`",
            f"{1000 * small.median(text):,.1f} ms",
            f"{1000 * seconds:,.1f} ms",
            f"{seconds / small.median(text):.2f}x",
            f"{seconds / large.median(BASELINE):.2f}x",
            f"{1000 * large.median(text, 'daemon_cpu'):,.1f} ms",
            f"{memory / 2**20:.0f} MiB" if memory else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark commands", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="default 5")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the large home's size")
    parser.add_argument(
        "--cpu", action="store_true", help="count the CPU time of client and daemon, not wall time"
    )
    options = parser.parse_args()
    if options.repeats < 1 or not options.scale > 0:
        parser.error("--repeats and --scale must be above 0.")
    compile_packages()
    large = Size(*(max(round(options.scale * count), 10) for count in (500, 5000, 5000)))
    sizes = [Size(2, 10, 10), large]
    with contextlib.ExitStack() as stack:
        homes = []
        for size in sizes:
            homes.append(Home(stack.enter_context(daemon("--gpus=none", "--cpus=2")), options.cpu))
            homes[-1].fill(size)
        # A child's peak memory starts at its parent's, so the calls, which import much, come last.
        rounds = 1 + options.repeats
        for texts, run in [
            (COMMANDS * rounds, Home.run_command),
            (CALLS * rounds + LAST_CALLS, Home.run_call),
        ]:
            for text in texts:
                for home in homes:
                    home.measure(text, run)
    header = ["what", "small", "large", "large / small", "large / first row"]
    print(markdown_table([*header, "daemon's CPU, large", "peak memory, large"], rows(*homes)))
    print(f"\nSmall: {sizes[0]}. Large: {sizes[1]}.")
    print("No command's peak memory reads lower than the first row's, which is this process's own.")


if __name__ == "__main__":
    main()
