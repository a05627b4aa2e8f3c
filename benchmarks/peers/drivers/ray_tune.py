"""Ray Tune, with or without reusing actors. Run it only through tests/support/rays.py."""

import json
import os
import time

import ray
from ray import tune


def objective(config: dict[str, object]) -> dict[str, float]:
    import trial  # in the worker, so the driver never pays for the trial's imports

    return {"loss": trial.run([f"--x={config['x']}"])}


def main() -> None:
    plan = json.loads(os.environ["PLAN"])
    if "RAY_ADDRESS" in os.environ:
        ray.init(log_to_driver=False)
    else:
        ray.init(num_cpus=plan["slots"], num_gpus=0, include_dashboard=False, log_to_driver=False)
    grid = plan["grid"]
    # Two CPUs make two slots. Saying so again with max_concurrent_trials would only slow it.
    results = tune.Tuner(
        objective,
        param_space={"x": tune.grid_search(range(plan["count"])) if grid else tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(
            num_samples=1 if grid else plan["count"],
            reuse_actors=plan["how"] == "reuse",
        ),
        run_config=tune.RunConfig(storage_path=os.path.abspath("ray"), verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    print(f"finished={time.monotonic()}")


main()
