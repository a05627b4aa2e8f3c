"""Scripts that were written for `backend="ray"`. Ray's packages are imported, but never started."""

import pytest

from tests.scripts.test_trainer import script, told

#: Should hpd let a start of Ray through, it fails here, before Ray can reach for any address.
NEVER_STARTS = """
import ray
from ray import tune

def started(*_, **__):
    raise SystemExit("Ray was started")

ray._private.node.Node.__init__ = ray._private.services.get_node_ip_address = started
tune.run = started
"""


@pytest.fixture
def ray_job(bench, job):
    bench.env |= {"HOME": str(bench.work), "RAY_USAGE_STATS_ENABLED": "0"}
    bench.start("--simulate-gpus=2x8GiB")
    return job


def test_its_space_and_resources_are_carried_over(bench, ray_job):
    ray_job.run(
        script(
            NEVER_STARTS,
            """
            ray.init(ignore_reinit_error=True)
            best = make().hyperparameter_search(
                lambda _: {
                    "learning_rate": tune.loguniform(1e-3, 0.3),
                    "per_device_train_batch_size": tune.grid_search([2, 4]),
                    "warmup_steps": tune.qrandint(0, 4, 2),
                    "weight_decay": 0.01,
                },
                n_trials=2,
                backend="ray",
                resources_per_trial={"cpu": 2, "gpu": 2},
                keep_checkpoints_num=1,
            )
            tell(best=best[:3])
            """,
        )
    )
    trials, best = ray_job.trials(), bench.json("best", "search")
    assert told(bench)["best"] == [str(best["number"]), best["value"], best["params"]]
    assert [t["params"]["per_device_train_batch_size"] for t in trials] == [2, 4, 2, 4]
    assert len({t["params"]["learning_rate"] for t in trials}) == 4
    assert {(x["cpus"], len(x["gpus"])) for t in trials for x in t["attempts"]} == {(2, 2)}
    assert "no effect: keep_checkpoints_num" in ray_job.notes


def test_what_cannot_be_carried_over_is_refused_by_name(bench, ray_job):
    printed = ray_job.run(
        script(
            NEVER_STARTS,
            """
            from ray.tune.search.optuna import OptunaSearch

            for options in [
                {"search_alg": OptunaSearch()},
                {"stop": {"training_iteration": 1}},
                {"hp_space": lambda _: {"seed": tune.sample_from(lambda _: 1)}},
                {"resources_per_trial": {"tpu": 1}},
                {"resources_per_trial": {"gpu": 3}},
                {},
            ]:
                try:
                    print(make().hyperparameter_search(n_trials=1, backend="ray", **options))
                except (ValueError, RuntimeError) as error:
                    print(error)
            """,
        )
    )
    for name in ("`search_alg` (OptunaSearch)", "`stop`", "tune.sample_from", "'tpu'", "3 GPUs"):
        assert name in printed
    assert "BestRun(run_id='0'" in printed
