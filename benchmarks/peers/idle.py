"""The memory and CPU time that a scheduler uses with nothing to do, fresh and after a study."""

import contextlib
import time
from collections.abc import Callable

import psutil

from benchmarks.harness import cpu_seconds, daemon
from benchmarks.peers import contenders
from benchmarks.peers.work import SLOTS, TORCH, Work, read_records

_STUDY = Work(SLOTS, imports=TORCH)
_WINDOWS = 3
_TEMPLATE_TIMEOUT = 90  # seconds for templates to exit, after which they are counted

Processes = Callable[[], list[psutil.Process]]


def hpd(window: float) -> list[list[float]]:
    """With cards, since watching them is most of what an idle daemon does."""
    with (
        contenders.stand_in_cards() as cards,
        daemon(f"--cpus={SLOTS}", env=cards) as workspace,
    ):
        fresh = _watch(workspace.processes, window)
        contenders.submit(workspace, _STUDY)
        read_records(workspace.folder, _STUDY.count, isolated=True)
        deadline = time.monotonic() + _TEMPLATE_TIMEOUT
        while any(map(_is_template, workspace.processes())) and time.monotonic() < deadline:
            time.sleep(0.5)
        return fresh + _watch(workspace.processes, window)


def ray(window: float) -> list[list[float]]:
    """A head node without the dashboard, and with no driver attached."""
    with contenders.island() as inside:
        env = contenders.NO_LOG_FILES | inside.env | {"RAY_ADDRESS": inside.address}
        inside.start_head(f"--num-cpus={SLOTS}", "--num-gpus=0", env=contenders.ONE_SLOT)
        fresh = _watch(inside.processes, window)
        with contenders.scratch(_STUDY, env) as workspace:
            contenders.drive(workspace, _STUDY, "ray_tune.py", "isolated", *inside.prefix)
        return fresh + _watch(inside.processes, window)


def _watch(processes: Processes, window: float) -> list[list[float]]:
    """Megabytes of PSS, which counts a shared page once, and percentages of a core."""
    time.sleep(2 * window)  # for what has just started or ended to settle
    memory, load = [], []
    for _ in range(_WINDOWS):
        before, began = _usage(processes()), time.monotonic()
        time.sleep(window)
        after = _usage(processes())
        if not after:
            raise SystemExit("There was no process to measure.")
        used = sum(seconds - before.get(pid, (0, 0))[1] for pid, (_, seconds) in after.items())
        load.append(100 * used / (time.monotonic() - began))
        memory.append(sum(size for size, _ in after.values()) / 1e6)
    return [memory, load]


def _usage(processes: list[psutil.Process]) -> dict[int, tuple[int, float]]:
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            found[process.pid] = process.memory_full_info().pss, cpu_seconds(process.pid)
    return found


def _is_template(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return "hpd template" in " ".join(process.cmdline())
    return False
