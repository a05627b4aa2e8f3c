"""The demo's search with and without ASHA, over several seeds.

Run it as `python -m benchmarks.early_stopping`.
"""

import itertools
import json
import statistics
from pathlib import Path

import yaml

from benchmarks.harness import Workspace, daemon

DEMO = Path(__file__).parents[1] / "examples/digits"
SEEDS = range(6)
RULES = {"unpruned": None, **{f"eta {x}": {"type": "asha", "eta": x} for x in (3, 4)}}


def search(workspace: Workspace, seed: int, **more: object) -> tuple[float, int]:
    """The best accuracy, and the training steps of all trials."""
    study = yaml.safe_load((DEMO / "study.yaml").read_text()) | {"seed": seed} | more
    (workspace.folder / "study.json").write_text(json.dumps(study))
    done = json.loads(workspace.run("hpctl", "submit", "study.json", "--wait", "--json"))
    trials = json.loads(workspace.run("hpctl", "trials", str(done["id"]), "--json"))
    return done["best"]["value"], sum(trial["step"] for trial in trials)


def main() -> None:
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in RULES}
    with daemon("--gpus=none", "--cpus=2") as workspace:
        (workspace.folder / "train.py").write_text((DEMO / "train.py").read_text())
        for seed, (name, rule) in itertools.product(SEEDS, RULES.items()):
            results[name].append(search(workspace, seed, early_terminate=rule))
            print(
                "seed {}, {}: {:.4f} in {} steps".format(seed, name, *results[name][-1]), flush=True
            )
    whole = sum(steps for _, steps in results["unpruned"])
    for name, runs in results.items():
        best, steps = zip(*runs, strict=True)
        spread = f"{statistics.mean(best):.4f}, deviation {statistics.stdev(best):.4f}"
        print(f"{name}: {spread}, on {sum(steps) / whole:.0%} of the steps")


if __name__ == "__main__":
    main()
