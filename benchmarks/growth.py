"""How costs grow with trials, reports and waiting studies: `python -m benchmarks.growth [PART...]`.

Each figure is the median of its runs, with the least and the most. The small and the large case of
a ratio take turns. Steps of the scheduler and of TPE are timed in CPU time, all else by the clock.
"""

import contextlib
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil
from msgspec.structs import replace

from benchmarks.growth_pool import MIB, Pool, spec_of
from benchmarks.harness import Workspace, daemon
from benchmarks.long_studies import KINDS, LongStudy
from hpd.model.actions import SaveReport, SaveStudy, SaveTrial
from hpd.model.trial import Trial
from hpd.protocol import connection, messages
from hpd.protocol.home import Home
from hpd.protocol.spec import Resources, StudySpec, Submitter
from hpd.protocol.wire_structs import Report
from hpd.samplers import draws
from hpd.samplers.messages import Past
from hpd.store.database import Database
from hpd.store.writes import NewStudy, Record

RUNS = 7
_DECISIONS = ("Exit", "Seen", "Suggested")


def row(what: str, runs: Sequence[float], unit: str, most: float | None = None) -> None:
    middle = statistics.median(runs)
    figure = f"{middle:.3g}{unit} ({min(runs):.3g} to {max(runs):.3g})"
    verdict = "" if most is None else f"{most:g}{unit}: {'met' if middle <= most else 'MISSED'}"
    print(f"| {what} | {figure} | {verdict} |", flush=True)


def tenfold(what: str, small: int, seconds: Callable[[int], float]) -> None:
    pairs = [(seconds(small), seconds(10 * small)) for _ in range(RUNS)]
    took = statistics.median(large for _, large in pairs)
    name = f"{10 * small:,} {what} ({took:.2g} s) against {small:,}"
    row(name, [large / little for little, large in pairs], "x", 11)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@contextlib.contextmanager
def served() -> Iterator[Workspace]:
    """This process is its client, since starting `hpctl` would hide what the daemon takes."""
    with daemon("--gpus=none", "--cpus=2") as workspace:
        os.environ["HPD_HOME"] = str(workspace.folder / "home")
        yield workspace


def submit(workspace: Workspace, spec: StudySpec) -> str:
    submitter = Submitter(str(workspace.folder), dict(os.environb), 0o22)
    request = messages.Submit(spec=spec, submitter=submitter)
    return str(connection.ask(request, messages.Studies).studies[0].id)


def finish(study: str) -> None:
    last = connection.collect(messages.GetStudy(study, follow=True), messages.Studies, 600)[-1]
    if list(last.studies[0].counts) != ["completed"]:
        sys.exit(f"not every trial completed: {last.studies[0].reason}")


def empty_trials(count: int, **options: Any) -> StudySpec:
    return replace(spec_of(run_cap=count, **options), command=["echo", "loss=1"])


def trials() -> None:
    with served() as workspace:
        process = psutil.Process(connection.ask(messages.GetPool(), messages.Pool).pool.pid)
        sizes = []

        def seconds(count: int) -> float:
            took = timed(lambda: finish(submit(workspace, empty_trials(count))))
            sizes.append(process.memory_info().rss)
            return took

        tenfold("trials", 200, seconds)
    # By then SQLite's page cache, of 2 MB, is full.
    name = f"the daemon's memory ({sizes[-1] / MIB:.0f} MiB) after 4,400 and 6,600 trials"
    row(f"{name} against 2,200", [sizes[3] / sizes[1], sizes[5] / sizes[1]], "x", 1.05)


def reports() -> None:
    with served() as workspace:

        def seconds(count: int) -> float:
            loop = f"for step in range({count}): hpd.report(step=step, loss=1 / 3)"
            script = f"import hpd\nhpd.params()\n{loop}"
            (workspace.folder / "report.py").write_text(script)
            spec = replace(spec_of(run_cap=1), command=[sys.executable, "report.py"])
            return timed(lambda: finish(submit(workspace, spec)))

        tenfold("reports", 5000, seconds)


def waiting_studies() -> None:
    with served() as workspace:

        def seconds(count: int) -> float:
            """They are submitted while the machine is taken, and then run."""
            taker = StudySpec("taker", ["sleep", "600"], resources=Resources(cpus=2))
            taken, began = submit(workspace, taker), time.perf_counter()
            studies = [submit(workspace, empty_trials(1)) for _ in range(count)]
            connection.ask(messages.Cancel(taken), messages.Studies)
            finish(studies[-1])
            return time.perf_counter() - began

        tenfold("waiting studies", 50, seconds)


def store_trials(home: Home, studies: int, each: int) -> None:
    """One study goes through the scheduler, and the rest are copies. A trial has ten reports."""
    with contextlib.closing(Database(home)) as db:
        pool = Pool(1, 0, 2)
        model = pool.submit(spec_of(run_cap=each))
        made: dict[int, Trial] = {}
        while pool.running:
            made |= model.running
            pool.end_one()
        for id in range(1, studies + 1):
            records: list[Record] = [NewStudy(id, model.spec, Submitter("/", {}, 0o22))]
            records.append(SaveStudy(id, model.record, model.source, model.policy))
            for trial in (replace(trial, study=id) for trial in made.values()):
                records.append(SaveTrial(trial))
                at = trial.attempt_id
                records += [SaveReport(at, x, Report(x, {"loss": 1 / 3})) for x in range(10)]
            db.commit(records)


def stored() -> None:
    def times(workspace: Workspace) -> tuple[float, float]:
        workspace.run("hpd", "stop")
        start = timed(lambda: workspace.run("hpd", "start", "--gpus=none"))
        return start, timed(lambda: workspace.run("hpctl", "ls", "--json"))

    with served() as empty, served() as full:
        full.run("hpd", "stop")
        home = Home(str(full.folder / "home"))
        store_trials(home, 100, 1000)
        full.run("hpd", "start", "--gpus=none")
        listed = json.loads(full.run("hpctl", "ls", "--json"))
        count = sum(study["counts"]["completed"] for study in listed)
        pairs = [(times(empty), times(full)) for _ in range(7)]
        what = f"{count:,} trials in {len(listed)} studies"
        what += f" ({os.path.getsize(home.database) / MIB:.0f} MiB) against none"
        for at, command in enumerate(["hpd start", "hpctl ls --json"]):
            name = f"`{command}`, {what} ({statistics.median(a[at] for a, _ in pairs):.2f} s)"
            row(name, [b[at] / a[at] for a, b in pairs], "x", 2)


def decisions() -> None:
    for nodes, cards in (1, 64), (8, 8), (64, 8):
        for kind in "retried trials of 4 studies", "one-trial studies of 10 sizes":
            pool = Pool(nodes, cards)
            if kind.startswith("retried"):
                for _ in range(4):
                    pool.retry(2800)
            else:
                pool.queue_jobs(10_300 + 2 * nodes * cards, 10)
            for _ in range(160):  # until each study's prediction rests on all that it can
                pool.end_one()
            pool.costs.clear()
            for _ in range(100):
                pool.end_one()
            event = max(_DECISIONS, key=lambda name: statistics.median(pool.costs[name] or [0]))
            where = f"{nodes} simulated node{'s' * (nodes > 1)} of {cards} cards"
            what = f"a decision at its dearest event (`{event}`), {where}, 10,000 {kind}"
            row(what, [1000 * x for x in pool.costs[event]], " ms", 10)
            if nodes == 64 and event != "Seen":
                row("the same, at a `Seen`", [1000 * x for x in pool.costs["Seen"]], " ms")


def constant() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Database(Home(folder))) as db:
        pool = Pool(1, 0, 2, db)
        pool.submit(spec_of())
        core, whole = [], []
        for _ in range(5):
            pool.costs.clear()
            began = os.times().user
            for _ in range(500):
                pool.end_one()
            whole.append((os.times().user - began) * 2)
            core.append(sum(map(sum, pool.costs.values())) * 2)
    row("the scheduler's time for an empty trial", core, " ms")
    row("with SQLite's, outside the kernel", whole, " ms", 1)


def long_studies() -> None:
    for kind in KINDS:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Database(Home(folder))) as db,
        ):
            study, costs = LongStudy(kind, db), []
            for _ in range(21):
                began = time.process_time()
                study.run_attempts(100)
                costs.append(time.process_time() - began)
        ratios = [late / early for early, late in zip(costs[:3], costs[-3:], strict=True)]
        row(
            f"an attempt after 1,800 others, against one of the first, with {kind}",
            ratios,
            "x",
            1.2,
        )


def tpe() -> None:
    import optuna

    from hpd.samplers.optuna_sampler import Search

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spec, chance = replace(spec_of(seed=0), method="bayes"), random.Random(0)
    search, known, sizes = Search(spec, b""), 0, []
    for count in 100, 1000, 5990, 99_990:
        for number in range(known, count - 30):
            search.learn(Past(number, draws.for_startup(spec, number).trial_memo, True, [1.0]))
        search.prepare()
        costs = []
        for number in range(count - 30, known := count):
            began = time.thread_time()
            search.suggest()
            costs.append(1000 * (time.thread_time() - began))
            search.learn(Past(number, b"", True, [chance.random()]))
        sizes.append(psutil.Process().memory_info().rss)
        row(f"a suggestion of TPE after {count:,} trials", costs, " ms")
    more = (sizes[-1] - sizes[-2]) / MIB
    row("what the sampler holds after 99,990 trials beyond that after 5,990", [more], " MiB")


PARTS = [tpe, trials, reports, waiting_studies, stored, long_studies, decisions, constant]


def main() -> None:
    parts = {part.__name__: part for part in PARTS}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from: {', '.join(parts)}")
    print("| what | figure | at most |\n| --- | --- | --- |")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
