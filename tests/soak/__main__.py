"""The long form: `python -m tests.soak`. The cards are stand-ins."""

import argparse
import tempfile
import time
from pathlib import Path

from tests.soak.run import CARDS, soak
from tests.support.bench import Bench
from tests.support.gpus import StandInGpus, compile_libraries


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        bench = Bench(folder)
        bench.env |= StandInGpus(folder / "gpus", compile_libraries(folder), [8] * CARDS).env
        try:
            outcomes, busy = soak(bench, options.trials, options.kills, options.seed)
        finally:
            bench.close()
    print(f"Every check passed, in {time.monotonic() - began:.0f} s. Attempts: {dict(outcomes)}")
    print(f"Trials were running at {busy} of the {options.kills} kills.")


if __name__ == "__main__":
    main()
