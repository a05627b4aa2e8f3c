"""Scripts that were written for `backend="ray"`. Ray's packages are imported, but never started."""

import pytest

from tests.script_searches.test_trainer import script, told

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


@pytest.mark.long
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


@pytest.mark.long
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


def test_its_stopping_rules_run_on_hpds_own(bench, ray_job):
    ray_job.run(
        script(
            NEVER_STARTS,
            """
            from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

            by_count = {"time_attr": "training_iteration", "grace_period": 2}
            by_count["min_samples_required"] = 1
            for rule in [
                ASHAScheduler(metric="objective", mode="min", max_t=2, reduction_factor=2),
                MedianStoppingRule(metric="eval_loss", mode="min", **by_count),
            ]:
                rates = lambda _: {"learning_rate": tune.grid_search([0.3, 1e-6])}
                best = make().hyperparameter_search(rates, None, 1, backend="ray", scheduler=rule)
                assert best.hyperparameters == {"learning_rate": 0.3}
            """,
        ),
        "--max-concurrent=1",
    )
    assert [(t["state"], t["step"]) for t in ray_job.trials()] == [
        *[("completed", 4), ("pruned", 2)],
        *[("completed", 6), ("pruned", 4)],
    ]


@pytest.mark.long
def test_its_population_is_trained_with_its_mutations(bench, ray_job):
    ray_job.run(
        script(
            NEVER_STARTS,
            """
            import random
            from ray.tune.schedulers import PopulationBasedTraining
            from transformers import TrainerCallback

            class Witness(TrainerCallback):
                def on_step_begin(self, args, state, control, optimizer, **_):
                    group = optimizer.param_groups[0]
                    assert group["lr"] == args.learning_rate
                    assert group["weight_decay"] == args.weight_decay
                    print("step", file=open("steps", "a"))

            scheduler = PopulationBasedTraining(
                time_attr="training_iteration",
                metric="eval_loss",
                mode="min",
                perturbation_interval=1,
                hyperparam_mutations={
                    "learning_rate": tune.loguniform(1e-3, 0.3),
                    "weight_decay": lambda: random.uniform(0.1, 0.3),
                    "per_device_train_batch_size": [2, 4],
                },
            )
            trainer = make(save_total_limit=1, lr_scheduler_type="constant")
            trainer.add_callback(Witness())
            best = trainer.hyperparameter_search(
                lambda _: {"learning_rate": tune.loguniform(1e-3, 0.3)},
                n_trials=3,
                backend="ray",
                scheduler=scheduler,
            )
            tell(best=best[:3])
            """,
        )
    )
    trials, best = ray_job.trials(), bench.json("best", "search")
    assert sorted(ray_job.states()) == ["completed"] * 3 + ["pruned"] * 2
    assert len(bench.read("steps").split()) == 3 * 6
    assert told(bench)["best"] == [str(best["number"]), best["value"], best["params"]]
    for clone in trials[3:]:
        own, donors = clone["params"], trials[clone["parent"]["trial"]]["params"]
        decay = own["weight_decay"]
        # An earlier clone may sit on a bound, where a push outwards leaves the value as it is.
        is_on_bound = clone["parent"]["trial"] >= 3 and not 0.105 < decay < 0.295
        assert decay != donors["weight_decay"] or is_on_bound
        assert 0.1 <= decay <= 0.3
        assert own["per_device_train_batch_size"] == donors["per_device_train_batch_size"]
    assert "Held fixed" in ray_job.notes
