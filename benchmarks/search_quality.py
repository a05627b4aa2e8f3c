"""Whether hpd finds values as good as Optuna's own TPE does, both with 8 trials in flight.

Run it as `python -m benchmarks.search_quality`. The measure is the chance that a search ends on a
better value than one of Optuna's, which is 50% between equals. Random search shows a worse one.
"""

import argparse
import heapq
import itertools
import random
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import optuna

from benchmarks import objective_functions
from benchmarks.harness import daemon, markdown_table
from benchmarks.objective_functions import FUNCTIONS, Point
from hpctl.studyfile import load_mapping
from hpd.samplers.messages import Past
from hpd.samplers.optuna_sampler import Search

IN_FLIGHT = 8
TRIALS = 64
#: "As good" means that the chance is above this with 95% confidence.
MIN_WIN_RATE = 0.40

_SCRIPT = """\
import random, sys, time
import hpd
from objective_functions import FUNCTIONS

time.sleep(0.3 * random.uniform(0.5, 1.5))
print(f"loss={FUNCTIONS[sys.argv[1]][0](hpd.params())!r}")
"""

#: For each function, the best value of each seed's search.
Bests = dict[str, list[float]]
Sampler = tuple[Callable[[], Point], Callable[[int, float], object]]


class WinRate(NamedTuple):
    """With the 5th and 95th percentiles of a bootstrap over seeds."""

    estimate: float
    low: float
    high: float


def _study(name: str, seed: int, trials: int) -> dict[str, Any]:
    command = ["python", "train.py", name]
    keys = {"command": command, "metric": "loss", "parameters": FUNCTIONS[name][1]}
    return keys | {"seed": seed, "run_cap": trials, "max_concurrent": IN_FLIGHT}


def _hpd(name: str, seed: int, trials: int) -> Sampler:
    """The sampler's own class, told what the daemon would tell it."""
    search, memos = Search(load_mapping(_study(name, seed, trials)).spec, b""), []

    def ask() -> Point:
        suggestion = search.suggest()
        memos.append(suggestion.trial_memo)
        return suggestion.params

    return ask, lambda number, value: search.learn(Past(number, memos[number], True, [value]))


def _optuna(name: str, sampler: optuna.samplers.BaseSampler) -> Sampler:
    study = optuna.create_study(sampler=sampler)

    def draw(trial: optuna.Trial, key: str, domain: Any) -> Any:
        if isinstance(domain, list):
            return trial.suggest_categorical(key, domain)
        suggest = trial.suggest_int if isinstance(domain["min"], int) else trial.suggest_float
        return suggest(key, domain["min"], domain["max"], log=domain.get("log", False))

    def ask() -> Point:
        trial = study.ask()
        return {key: draw(trial, key, domain) for key, domain in FUNCTIONS[name][1].items()}

    return ask, study.tell


def _search(who: str, name: str, seed: int, trials: int) -> float:
    """On a virtual clock. A seed gives every sampler the same lengths of trial."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    theirs = {"optuna": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
    ask, tell = _hpd(name, seed, trials) if who == "hpd" else _optuna(name, theirs[who](seed=seed))
    lengths, now, values = random.Random(seed), 0.0, []
    running: list[tuple[float, int]] = []
    for number in range(trials):
        if len(running) == IN_FLIGHT:
            now, ended = heapq.heappop(running)
            tell(ended, values[ended])
        values.append(FUNCTIONS[name][0](ask()))
        heapq.heappush(running, (now + lengths.uniform(0.5, 1.5), number))
    return min(values)


def on_a_virtual_clock(who: str, seeds: int, trials: int = TRIALS) -> Bests:
    with ProcessPoolExecutor(2) as pool:
        searches = {
            name: [pool.submit(_search, who, name, seed, trials) for seed in range(seeds)]
            for name in FUNCTIONS
        }
        return {name: [x.result() for x in futures] for name, futures in searches.items()}


def end_to_end(seeds: int, trials: int) -> Bests:
    """The real daemon and real processes, which sleep so that 8 are in flight."""
    bests: Bests = {name: [] for name in FUNCTIONS}
    with daemon("--gpus=none", f"--cpus={IN_FLIGHT}") as workspace:
        shutil.copy(objective_functions.__file__, workspace.folder)
        for name, seed in itertools.product(FUNCTIONS, range(seeds)):
            done = workspace.study(_SCRIPT, **_study(name, seed, trials))
            attempts = [trial["attempts"][0] for trial in done]
            edges = [(x["started"], 1) for x in attempts] + [(x["ended"], -1) for x in attempts]
            if (most := max(itertools.accumulate(step for _, step in sorted(edges)))) != IN_FLIGHT:
                sys.exit(f"{most} trials were in flight, not {IN_FLIGHT}.")
            bests[name].append(min(trial["value"] for trial in done))
    return bests


def win_rate(ours: Bests, theirs: Bests) -> WinRate:
    """Mann and Whitney's U as a share of all pairs of seeds, averaged over the functions."""
    rng = np.random.default_rng(0)
    estimates, resamples = [], []
    for name in ours:
        wins = (1 + np.sign(np.subtract.outer(theirs[name], ours[name]))) / 2
        rows, columns = (rng.multinomial(n, [1 / n] * n, 4000) / n for n in wins.shape)
        estimates.append(wins.mean())
        resamples.append(((rows @ wins) * columns).sum(axis=1))
    return WinRate(np.mean(estimates), *np.percentile(np.mean(resamples, axis=0), [5, 95]))


def _rows(results: dict[str, Bests], optunas: Bests) -> Iterator[list[str]]:
    medians = [f"{np.median(values):.3g}" for values in optunas.values()]
    yield ["Optuna's TPE", str(len(optunas["mixed"])), *medians, "", ""]
    for who, bests in results.items():
        cells = [
            f"{np.median(values):.3g}, {win_rate({name: values}, optunas).estimate:.0%}"
            for name, values in bests.items()
        ]
        pooled = win_rate(bests, optunas)
        verdict = "met" if pooled.low >= MIN_WIN_RATE else "MISSED"
        overall = "{:.1%} ({:.1%} to {:.1%})".format(*pooled)
        yield [who, str(len(bests["mixed"])), *cells, overall, verdict]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.search_quality", description=__doc__
    )
    parser.add_argument("--seeds", type=int, default=100, help="for each function")
    parser.add_argument("--real-seeds", type=int, default=25, help="through the daemon; 0 for none")
    parser.add_argument("--trials", type=int, default=TRIALS, help="in each search")
    options = parser.parse_args()
    if options.seeds < 2 or options.real_seeds < 0 or options.trials < IN_FLIGHT:
        parser.error(f"give at least 2 seeds, 0 real seeds and {IN_FLIGHT} trials.")
    sizes = options.seeds, options.trials
    results = {"hpd's sampler": on_a_virtual_clock("hpd", *sizes)}
    if options.real_seeds:
        results["hpd, end to end"] = end_to_end(options.real_seeds, options.trials)
    results["random search"] = on_a_virtual_clock("random", *sizes)
    header = ["search", "seeds", *FUNCTIONS, "all (90% interval)", f"above {MIN_WIN_RATE:.0%}"]
    print(markdown_table(header, _rows(results, on_a_virtual_clock("optuna", *sizes))))
    print(f"\nThe median best of {options.trials} trials, and the chance of beating Optuna's TPE.")


if __name__ == "__main__":
    main()
