"""The rows of the table: the work, who does it, what is read from it, and the targets."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.harness import daemon
from benchmarks.peers import contenders, idle
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.table import Figure
from benchmarks.peers.work import SLOTS, TORCH, Run, Work

DEMO = Path(__file__).parents[2] / "examples/digits"

_TRAIN = """\
out = os.path.join(os.environ.get("HPD_TRIAL_DIR", "."), "out" + arguments[0][4:])
    sys.argv[1:] = ["--output_dir", out, *{points!r}[int(arguments[0][4:])]]
    train.main()
    with open(*glob.glob(out + "/checkpoint-*/trainer_state.json")) as file:
        loss = 1 - json.load(file)["log_history"][-1]["eval_accuracy"]"""


@dataclass
class Row:
    figures: list[Figure]
    contenders: list[str]
    #: Runs one contender once, and gives its samples for each figure.
    measure: Callable[[str], list[list[float]]]
    once: tuple[str, ...] = ()  # those that are too slow to repeat by default


def _run(who: str, count: float, *more: object, **work: object) -> Run:
    rounds = max(round(count / SLOTS), 2)
    return CONTENDERS[who][1](Work(rounds * SLOTS, **work), *more)


def torch(scale: float) -> Row:
    counts = {"hpd": 100, "ray": 6, "optuna-subprocess": 6, "fork": 100, "fork-only": 100}

    def measure(who: str) -> list[list[float]]:
        run = _run(who, counts[who] * scale, imports=TORCH)
        return [[1000 * run.cost()], [run.to_first_line()]]

    targets = {"ray": ("at most", 1 / 100), "fork": ("at most", 2)}
    figures = [
        Figure("a trial that imports torch and `Trainer`, steady state", "ms", targets),
        Figure("the one-off import: from nothing running until such a trial is past it", "s"),
    ]
    return Row(figures, list(counts), measure, once=("optuna-subprocess",))


def empty(scale: float) -> Row:
    counts = {"hpd": 400, "ray-reuse": 400, "ray-reuse-logs": 200, "ray": 6, "optuna": 100}
    counts |= {"optuna-subprocess": 60, "tsp": 200, "fork": 1000}
    targets = dict.fromkeys(["ray-reuse", "ray-reuse-logs"], ("at least", 5))
    return Row(
        [Figure("empty Python trials a second", "/s", targets)],
        list(counts),
        lambda who: [[1 / _run(who, counts[who] * scale).cost()]],
        once=("ray", "ray-reuse-logs"),
    )


def first(scale: float) -> Row:
    title = "from nothing running to the first trial's first line, no torch"
    return Row(
        [Figure(title, "s", {"ray": ("at most", 1 / 8)})],
        ["hpd", "ray", "optuna-subprocess"],
        lambda who: [[CONTENDERS[who][1](Work(SLOTS)).to_first_line()]],
    )


def gap(scale: float) -> Row:
    def measure(who: str) -> list[list[float]]:
        work = {
            "body": "card.hold(4000, busy=90); time.sleep(0.05)",
            "study": {"resources": {"gpu_memory": "exclusive"}},
        }
        with contenders.stand_in_cards() as cards:
            run = _run(who, 40 * scale, cards, imports=f"{TORCH}\nimport card", **work)
        return [[1000 * run.gap()]]

    title = "from a torch trial's last line to the next one's first on its card (simulated cards)"
    return Row([Figure(title, "ms")], ["hpd", "fork", "fork-only"], measure)


def idle_cost(scale: float) -> Row:
    figures = [
        Figure(f"idle {what}, {when} (simulated cards)", unit, {"hpd": ("under", bound)})
        for when in ("fresh", "after a torch study")
        for what, unit, bound in [("memory", "MB", 100), ("CPU", "% of a core", 1)]
    ]
    ways = {"hpd": idle.hpd, "ray": idle.ray}
    return Row(figures, list(ways), lambda who: ways[who](2 * scale), once=tuple(ways))


def ls(scale: float) -> Row:
    baseline = "importing click and msgspec"
    commands = {
        "hpd": ["hpctl", "ls", "--json"],
        baseline: ["python", "-c", "import click, msgspec"],
    }

    def measure(who: str) -> list[list[float]]:
        times = []
        with daemon(*contenders.HPD_OPTIONS) as workspace:
            contenders.submit(workspace, Work(SLOTS))
            for _ in range(1 + max(round(10 * scale), 1)):
                began = time.monotonic()
                workspace.run(*commands[who])
                times.append(1000 * (time.monotonic() - began))
        return [times[1:]]

    figure = Figure("`hpctl ls --json`", "ms", {baseline: ("at most", 1.5)})
    return Row([figure], list(commands), measure)


def demo(scale: float) -> Row:
    study = yaml.safe_load((DEMO / "study.yaml").read_text())
    rng = random.Random(study["seed"])
    points = [
        [f"--{name}={_draw(domain, rng)}" for name, domain in study["parameters"].items()]
        for _ in range(max(round(study["run_cap"] * scale), SLOTS))
    ]
    work = Work(
        len(points),
        imports="import glob, json\nimport train",
        body=_TRAIN.format(points=points),
        grid=True,
        beside=(DEMO / "train.py",),
        study={"metric": study["metric"]},
    )
    errors: dict[str, float] = {}

    def measure(who: str) -> list[list[float]]:
        run = CONTENDERS[who][1](work)
        for record in run.records if who != "optuna-threads" else []:  # threads may round otherwise
            if abs(errors.setdefault(record.argument, record.loss) - record.loss) > 1e-9:
                raise SystemExit(f"Trial {record.argument} came out differently under {who}.")
        return [[run.finished - run.started]]

    peers = ("ray", "ray-reuse", "optuna", "optuna-threads", "optuna-workers", "optuna-subprocess")
    targets = {who: ("under", 1) for who in peers if who != "optuna-workers"}
    title = f"the demo study, the same {len(points)} trials, start to finish"
    return Row([Figure(title, "s", targets)], ["hpd", *peers], measure, once=peers)


def quality(scale: float) -> Row:
    # If it were imported earlier, the idle processes would share library pages with this one.
    from benchmarks import search_quality

    seeds = max(round(40 * scale), 2)

    def measure(who: str) -> list[list[float]]:
        bests = [search_quality.on_a_virtual_clock(each, seeds) for each in (who, "optuna")]
        rate = search_quality.win_rate(*bests)
        return [[100 * rate.estimate], [100 * rate.low]]

    title = f"chance of beating Optuna's TPE, 8 in flight, {seeds} seeds a function (50% is equal)"
    target = {"hpd": ("at least", 100 * search_quality.MIN_WIN_RATE)}
    figures = [Figure(title, "%"), Figure("that chance's lower 95% bound", "%", target)]
    return Row(figures, ["hpd"], measure, once=("hpd",))


def _draw(domain: list[float] | dict[str, float], rng: random.Random) -> float:
    if isinstance(domain, list):
        return rng.choice(domain)
    low, high, share = domain["min"], domain["max"], rng.random()
    return low * (high / low) ** share if domain.get("log") else low + (high - low) * share


ROWS = {
    "torch": torch,
    "empty": empty,
    "first": first,
    "idle": idle_cost,
    "ls": ls,
    "demo": demo,
    "gap": gap,
    "quality": quality,
}
