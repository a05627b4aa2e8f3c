"""The long form: `python -m tests.simulation`. Every figure that it prints is simulated."""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor

from tests.simulation import checks
from tests.simulation.efficiency import measure


def check(seed):
    try:
        return len(checks.simulate(seed).launched)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=3000, help="with faults, and checked")
    parser.add_argument("--seeds", type=int, default=20, help="for each number of cards, and timed")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        attempts = sum(pool.map(check, range(options.workloads), chunksize=20))
        print(f"{options.workloads} workloads and {attempts} attempts passed every check.\n")
        print("cards  hpd (worst)  OOM time  offline", *(f" {x} a card (lost)" for x in (1, 2, 4)))
        for cards in (1, 2, 4, 8) if options.seeds else ():
            runs = list(pool.map(measure, range(options.seeds), [cards] * options.seeds))

            def mean(name, runs=runs):
                return statistics.mean(run[name] for run in runs)

            worst = max(run["hpd"] for run in runs)
            rivals = "".join(f"  {mean(x):8.2f} ({mean(f'{x} lost'):4.0%})" for x in (1, 2, 4))
            print(f"{cards:5}  {mean('hpd'):.2f} ({worst:.2f})  {mean('oom'):8.1%}", end="")
            print(f"  {mean('offline'):7.2f}{rivals}")


if __name__ == "__main__":
    main()
