"""Runs hpd and its peers on the same work, on two cores, and prints a Markdown table."""

import argparse
import os
import sys
import time

from benchmarks.harness import compile_packages
from benchmarks.peers import table
from benchmarks.peers.contenders import CONTENDERS, Unavailable
from benchmarks.peers.rows import ROWS, Row
from benchmarks.peers.work import SLOTS

_REPEATS = 3
_NAMES = {who: name for who, (name, _) in CONTENDERS.items()}
#: Settings of the caller's that would favour one contender, or lead it to a real cluster or queue.
_UNWANTED = ("HPD_", "RAY_", "TUNE_", "TS_", "OMP_", "CUDA_", "PYTHONDONTWRITE", "PYTHONUNBUFFERED")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; default all")
    parser.add_argument(
        "--repeats",
        type=int,
        default=_REPEATS,
        metavar="N",
        help="contenders take turns; default 3",
    )
    parser.add_argument(
        "--repeat-all", action="store_true", help="also the slow measurements that are made once"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of trials")
    parser.add_argument("--only", metavar="A,B", help=f"of {', '.join(CONTENDERS)}")
    options = parser.parse_args()
    options.only = options.only.split(",") if options.only else list(CONTENDERS)
    for given, known in [(options.rows, ROWS), (options.only, CONTENDERS)]:
        if unknown := [name for name in given if name not in known]:
            parser.error(f"there is no {unknown[0]!r}. Choose from {', '.join(known)}.")
    if options.repeats < 1 or not options.scale > 0:
        parser.error("--repeats and --scale must be above 0.")
    return options


def make_conditions_equal() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:SLOTS])
    for name in [name for name in os.environ if name.startswith(_UNWANTED)]:
        del os.environ[name]
    compile_packages()


def run_row(name: str, row: Row, options: argparse.Namespace) -> None:
    contenders = [who for who in row.contenders if who in options.only or who not in CONTENDERS]
    for repeat in range(options.repeats):
        for who in contenders[
            :: -1 if repeat % 2 else 1
        ]:  # so that none always follows the same one
            if repeat and who in row.once and not options.repeat_all:
                continue
            began = time.monotonic()
            try:
                measured = row.measure(who)
            except Unavailable as reason:
                for figure in row.figures:
                    figure.skipped[who] = str(reason)
                continue
            for figure, values in zip(row.figures, measured, strict=True):
                figure.add(who, *values)
            last = f"{table.number(measured[0][-1])} {row.figures[0].unit}"
            print(f"{name}, {who}: {last}, in {time.monotonic() - began:.0f} s", file=sys.stderr)


def main() -> None:
    options = parse()
    make_conditions_equal()
    began, load = time.monotonic(), os.getloadavg()[0]
    figures = []
    try:
        for name in options.rows or ROWS:
            row = ROWS[name](options.scale)
            figures += row.figures
            run_row(name, row, options)
    finally:  # a failure in one row doesn't lose the others
        print(table.markdown(figures, _NAMES))
        print("\n† Trials share a process, so they are not isolated.\n")
        print(f"Machine: {table.machine()}.")
        print(
            f"{SLOTS} slots, scale {options.scale:g}, {(time.monotonic() - began) / 60:.1f} "
            f"minutes; the load average was {load:.1f} at the start."
        )
        if load > 0.5:
            print("Other work flatters hpd, as Ray's workers lower their own priority.")


if __name__ == "__main__":
    main()
