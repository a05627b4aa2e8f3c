"""How each contender is given a piece of work, from nothing running."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Workspace, daemon
from benchmarks.peers.work import SLOTS, Run, Work, read_records
from tests.support.gpus import StandInGpus, compile_libraries
from tests.support.rays import Island, NoNamespace

DRIVERS = Path(__file__).parent / "drivers"
#: What hpd and Ray give a trial that has one core and no card.
ONE_SLOT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
#: Ray Tune is faster without its CSV, JSON and TensorBoard files.
NO_LOG_FILES = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1"}
HPD_OPTIONS = (f"--cpus={SLOTS}", "--gpus=none")

Env = dict[str, str]


class Unavailable(Exception):
    """The contender can't run on this machine. The message says why."""


@contextlib.contextmanager
def scratch(work: Work, env: Env | None = None) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="hpd-benchmark-") as folder:
        work.write(Path(folder))
        yield Workspace(Path(folder), env or {})


@contextlib.contextmanager
def island() -> Iterator[Island]:
    if not importlib.util.find_spec("ray"):
        raise Unavailable("Ray is not installed")
    try:
        with Island() as made:
            yield made
    except NoNamespace as error:
        raise Unavailable(str(error)) from None


@contextlib.contextmanager
def stand_in_cards() -> Iterator[Env]:
    """One for each slot."""
    if not shutil.which("cc"):
        raise Unavailable("the stand-in cards need cc")
    with tempfile.TemporaryDirectory() as folder:
        libraries = compile_libraries(Path(folder))
        yield StandInGpus(Path(folder, "gpus"), libraries, [24] * SLOTS).env


def submit(workspace: Workspace, work: Work) -> None:
    """To a running daemon, and waits for the end."""
    work.write(workspace.folder)
    study = {
        "command": "python trial.py",
        "method": "grid" if work.grid else "random",
        "metric": "loss",
        "parameters": {"x": list(range(work.count)) if work.grid else {"min": 0.0, "max": 1.0}},
        "run_cap": work.count,
    }
    (workspace.folder / "study.json").write_text(json.dumps(study | work.study))
    done = json.loads(workspace.run("hpctl", "submit", "study.json", "--wait", "--json"))
    if done["counts"] != {"completed": work.count}:
        raise SystemExit(f"Not every trial of hpd's completed: {done['counts']}")


def drive(workspace: Workspace, work: Work, driver: str, how: str, *prefix: str) -> Run:
    """A peer is finished once it has its results. Its shutting down is not counted."""
    shutil.copy(DRIVERS / driver, workspace.folder)
    plan = json.dumps({"count": work.count, "grid": work.grid, "slots": SLOTS, "how": how})
    started = time.monotonic()
    output = workspace.run(*prefix, "env", f"PLAN={plan}", "python", driver)
    finished = float(output.rpartition("finished=")[2].split()[0])
    isolated = how in ("isolated", "subprocesses")
    return Run(started, finished, read_records(workspace.folder, work.count, isolated))


def hpd(work: Work, cards: Env | None = None) -> Run:
    started = time.monotonic()
    with daemon(*(HPD_OPTIONS[:1] if cards else HPD_OPTIONS), env=cards) as workspace:
        submit(workspace, work)
        finished = time.monotonic()
        return Run(started, finished, read_records(workspace.folder, work.count, isolated=True))


def fork(work: Work, cards: Env | None = None, hooks: bool = True) -> Run:
    with scratch(
        work, ONE_SLOT | (cards or {}) | ({} if hooks else {"NO_EXIT_HOOKS": "1"})
    ) as workspace:
        return drive(workspace, work, "fork.py", "isolated")


def ray_tune(work: Work, how: str, env: Env = NO_LOG_FILES) -> Run:
    with island() as inside, scratch(work, env | inside.env | ONE_SLOT) as workspace:
        return drive(workspace, work, "ray_tune.py", how, *inside.prefix)


def optuna(work: Work, how: str, threads: int = 1) -> Run:
    with scratch(work, ONE_SLOT | {"OMP_NUM_THREADS": str(threads)}) as workspace:
        return drive(workspace, work, "optuna_study.py", how)


def task_spooler(work: Work) -> Run:
    if not shutil.which("tsp"):
        raise Unavailable("tsp is not on PATH")
    with scratch(work) as workspace:
        own = {"TS_SOCKET": f"{workspace.folder}/tsp", "TMPDIR": str(workspace.folder)}
        spool = Workspace(workspace.folder, ONE_SLOT | own | {"TS_SLOTS": str(SLOTS)})
        queue = f"for x in $(seq {work.count}); do tsp python trial.py --x=$x; done"
        started = time.monotonic()
        try:
            spool.run("sh", "-ec", f"{{ {queue}; tsp -w; }} >{os.devnull} 2>&1")
            while " running " in spool.run("tsp"):  # the last to be queued may not end last
                time.sleep(0.01)
        finally:
            spool.run("tsp", "-K")
        return Run(started, time.monotonic(), read_records(spool.folder, work.count, isolated=True))


#: By the name that `--only` takes: what the table calls it, and how to run it. † is not isolated.
CONTENDERS: dict[str, tuple[str, Callable[..., Run]]] = {
    "hpd": ("hpd", hpd),
    "ray": ("Ray Tune", functools.partial(ray_tune, how="isolated")),
    "ray-reuse": ("Ray Tune reusing actors†", functools.partial(ray_tune, how="reuse")),
    "ray-reuse-logs": (
        "Ray Tune reusing actors, with its default log files†",
        functools.partial(ray_tune, how="reuse", env={}),
    ),
    "optuna": ("Optuna in one process†", functools.partial(optuna, how="one")),
    "optuna-threads": (
        "Optuna in one process, with torch on both cores†",
        functools.partial(optuna, how="one", threads=SLOTS),
    ),
    "optuna-workers": ("Optuna in two workers†", functools.partial(optuna, how="workers")),
    "optuna-subprocess": (
        "Optuna with subprocesses",
        functools.partial(optuna, how="subprocesses"),
    ),
    "tsp": ("task-spooler", task_spooler),
    "fork": ("a bare fork with exit hooks", fork),
    "fork-only": ("a bare fork without them", functools.partial(fork, hooks=False)),
}
