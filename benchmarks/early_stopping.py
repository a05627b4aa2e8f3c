"""The demo's search with and without ASHA, over several seeds.

Run it as `python -m benchmarks.early_stopping`.
"""

import json
import statistics
from pathlib import Path

import yaml

from benchmarks.harness import Workspace, daemon

DEMO = Path(__file__).parents[1] / "examples/digits"
SEEDS = range(6)


def search(workspace: Workspace, seed: int, **more: object) -> tuple[float, int]:
    """The best accuracy, and the training steps of all trials."""
    study = yaml.safe_load((DEMO / "study.yaml").read_text()) | {"seed": seed} | more
    (workspace.folder / "study.json").write_text(json.dumps(study))
    done = json.loads(workspace.run("hpctl", "submit", "study.json", "--wait", "--json"))
    trials = json.loads(workspace.run("hpctl", "trials", str(done["id"]), "--json"))
    return done["best"]["value"], sum(trial["step"] for trial in trials)


def main() -> None:
    rows = []
    with daemon("--gpus=none", "--cpus=2") as workspace:
        (workspace.folder / "train.py").write_text((DEMO / "train.py").read_text())
        print("seed  unpruned (steps)  ASHA (steps)")
        for seed in SEEDS:
            whole, pruned = search(workspace, seed), search(workspace, seed, early_terminate="asha")
            rows.append((*whole, *pruned))
            print("{:4}  {:.4f} ({:5})    {:.4f} ({:5})".format(seed, *rows[-1]), flush=True)
    best, steps, best_pruned, steps_pruned = zip(*rows, strict=True)
    for name, values in (("unpruned", best), ("ASHA", best_pruned)):
        print(f"{name}: {statistics.mean(values):.4f}, deviation {statistics.stdev(values):.4f}")
    print(f"ASHA trained {sum(steps_pruned) / sum(steps):.0%} of the steps")


if __name__ == "__main__":
    main()
