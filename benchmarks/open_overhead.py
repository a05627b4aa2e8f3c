"""What hpd adds to each `open` of a trial that reads a data set of 100,000 small files.

The trial reads the files in chunks, each chunk once through `open` and once through the built-in
function behind it, in alternating order. So both see the same machine, and every `open` is the
trial's first of that file. The first trial also records the files, and the later ones check them.
"""

import statistics

from benchmarks.harness import daemon

FILES = 100_000
SCRIPT = """
import _io, os, time

paths = [f"{at}/{name}" for at, _, names in os.walk("data") for name in names]
spent = {open: 0.0, _io.open: 0.0}
for start in range(0, len(paths), 500):
    for opener in list(spent)[:: 1 if start % 1000 else -1]:
        began = time.process_time()
        for path in paths[start : start + 500]:
            with opener(path, "rb") as file:
                file.read()
        spent[opener] += time.process_time() - began
ours, plain = (x / len(paths) * 1e6 for x in spent.values())
print(f"added={ours - plain} plain={plain}")
"""
LAYOUTS = {
    "one folder": lambda number: f"{number}.jpg",
    "1,000 folders": lambda number: f"{number % 1000}/{number}.json",
    "20,000 folders": lambda number: f"{number % 20_000}/{number}.png",
}


def main() -> None:
    for layout, name in LAYOUTS.items():
        with daemon("--gpus=none") as workspace:
            for number in range(FILES):
                path = workspace.folder / "data" / name(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"x" * 100)
            search = {"method": "grid", "parameters": {"x": [*range(5)]}, "max_concurrent": 1}
            script = f"import hpd\nhpd.params()\n{SCRIPT}"
            trials = workspace.study(script, metric={"name": "added", "goal": "minimize"}, **search)
        first, *later = (x["metrics"]["added"] for x in trials)
        plain = statistics.median(x["metrics"]["plain"] for x in trials)
        print(
            f"{layout}: {first:.1f} µs added in the first trial, {statistics.median(later):.1f} "
            f"({min(later):.1f} to {max(later):.1f}) in later ones, to {plain:.1f} µs"
        )


if __name__ == "__main__":
    main()
