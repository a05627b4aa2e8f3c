"""`Trainer.hyperparameter_search`, in scripts that have never heard of hpd."""

import filecmp
import json
import os
import textwrap

import pytest

HEAD = """
import json, os, threading
import optuna, torch
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, x, labels):
        guess = self.layer(x)[:, 0]
        return {"loss": ((guess - labels) ** 2).mean(), "logits": guess}

rows = [{"x": torch.tensor([i / 16, 1.0]), "labels": i / 8} for i in range(16)]

def make(kind=Trainer, model_init=lambda: Model(), metrics=None, out="out", **settings):
    steps = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    quiet = {"disable_tqdm": True, "report_to": [], "per_device_train_batch_size": 4}
    args = TrainingArguments(out, **{**steps, **quiet, **settings})
    data = {"train_dataset": rows, "eval_dataset": rows}
    return kind(model_init=model_init, args=args, compute_metrics=metrics, **data)

def space(trial):
    return {"learning_rate": trial.suggest_float("learning_rate", 1e-3, 0.3, log=True)}

def tell(**facts):
    with open(f"told-{os.environ.get('RANK', 0)}", "w") as file:
        json.dump(facts, file)
"""


def script(*parts):
    return HEAD + "".join(map(textwrap.dedent, parts))


def told(bench, rank=0):
    return json.loads(bench.read(f"told-{rank}"))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_subclass_that_cannot_be_pickled_searches_prunes_and_then_trains(bench, job, ranks):
    bench.start("--simulate-gpus=2x8GiB")
    for number in (0, 2):
        bench.write(f"out/run-{number}/stale", "of an earlier search")
    job.run(
        script("""
        class Own(Trainer):
            def compute_loss(self, *arguments, **options):
                return super().compute_loss(*arguments, **options)

        def closing_over(lock):
            def metrics(found):
                with lock:
                    return {"error": float(abs(found.predictions - found.label_ids).mean())}
            return metrics

        def model_init(trial):
            if trial is not None:
                trial.suggest_int("width", 1, 9)
            return Model()

        class Odd(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return trial.number % 2 == 1

        trainer = make(Own, model_init, closing_over(threading.Lock()))
        best = trainer.hyperparameter_search(space, n_trials=4, pruner=Odd(), backend="optuna")
        assert sorted(os.listdir(f"out/run-{best.run_id}")) == [f"checkpoint-{n}" for n in "246"]
        assert trainer.model is None
        trainer.args.learning_rate = best.hyperparameters["learning_rate"]
        trainer.train()
        again = trainer.evaluate()["eval_error"]
        tell(best=best[:3], again=again, world=trainer.args.world_size)
        """),
        f"--gpus={ranks}",
    )
    trials = job.trials()
    assert [(t["state"], t["step"]) for t in trials] == [("completed", 6), ("pruned", 2)] * 2
    assert {len(t["attempts"][0]["gpus"]) for t in trials} == {ranks}
    best = bench.json("best", "search")
    for rank in range(ranks):
        assert told(bench, rank) == {
            "best": [str(best["number"]), best["value"], best["params"]],
            "again": pytest.approx(best["value"]),
            "world": ranks,
        }
    assert best["checkpoint"].startswith(best["dir"])
    runs = sorted(bench.work.glob("out/run-*"))
    assert [(x.name, x.is_symlink()) for x in runs] == [("run-0", False), ("run-2", False)]
    # A later run without hpd can't write over hpd's copy of the best.
    copy = bench.work / f"out/run-{best['number']}"
    ours, theirs = (f"{x}/model.safetensors" for x in (best["checkpoint"], copy / "checkpoint-6"))
    assert filecmp.cmp(ours, theirs, shallow=False)
    assert not os.path.samefile(ours, theirs)
    assert "Traceback" not in bench.log({"id": 1}, 1)
    assert len(list(bench.work.glob("out/earlier-*/run-*/stale"))) == 2
    assert job.notes.count("note") == 1


@pytest.mark.parametrize("early", ["", "os.environ['HPD_TRIAL']"], ids=["at the call", "earlier"])
def test_the_script_finds_real_folders_and_what_callbacks_wrote_beside_them(hpd, job, early):
    text = f"""
    import shutil, time
    from transformers import TrainerCallback

    class Saver(TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            torch.save(model.state_dict(), f"{{args.output_dir}}/{{args.learning_rate}}.pt")
            print(args.learning_rate, file=open(f"{{args.output_dir}}/rates", "a"))

    out = f"out/{{time.time_ns()}}"
    os.makedirs(out)
    {early}
    trainer = make(out=out)
    trainer.add_callback(Saver())
    best = trainer.hyperparameter_search(space, n_trials=2, backend="optuna")
    shutil.move(f"{{out}}/run-{{best.run_id}}", kept := f"{{out}}-best")
    shutil.rmtree(f"{{out}}/run-{{1 - int(best.run_id)}}")
    models = [f"{{rate}}.pt" for rate in open(f"{{out}}/rates").read().split()]
    assert len(models) == 2 and sorted(os.listdir(out)) == sorted([*models, "rates"])
    tell(kept=kept)
    assert os.environ["HPD_ATTEMPT"] == "1", "a slip after the search"
    """
    job.run(script(text), status=1)
    assert "a slip" in job.notes
    hpd.ctl("retry", 1)
    assert hpd.json("wait", 1)["counts"] == {"completed": 2}
    assert [trial["attempts"][0]["cpus"] > 0 for trial in job.trials()] == [True] * 2
    hpd.ctl("rm", 1)
    assert (hpd.work / told(hpd)["kept"] / "checkpoint-6/model.safetensors").exists()


def test_suggested_values_are_in_force_for_their_own_trial(hpd, job):
    job.run(
        script("""
        from transformers import TrainerCallback

        class Witness(TrainerCallback):
            def on_train_begin(self, args, state, control, model, **_):
                torch.manual_seed(args.seed)
                assert torch.equal(model.layer.weight, Model().layer.weight)
                assert args.weight_decay == state.trial_params["weight_decay"] > 0

        def wide(trial):
            decay = trial.suggest_float("weight_decay", 0.1, 0.4)
            return {"seed": trial.suggest_int("seed", 100, 999), "weight_decay": decay}

        trainer = make(weight_decay=0)
        trainer.add_callback(Witness())
        first = trainer.hyperparameter_search(wide, n_trials=2)
        trainer.remove_callback(Witness)
        front = trainer.hyperparameter_search(
            space, lambda x: [x["eval_loss"], first.objective], 2, ["minimize", "maximize"]
        )
        tell(first=first.objective, second=[run.objective[1] for run in front])
        """)
    )
    assert job.states() == ["completed"] * 4
    assert told(hpd)["second"] == [told(hpd)["first"]]
    assert len({trial["checkpoint"] for trial in job.trials()}) == 4
    assert all(os.path.isdir(trial["checkpoint"]) for trial in job.trials())


@pytest.mark.long
def test_slips_in_the_space_are_named_with_their_remedy(hpd, job):
    job.run(
        script("""
        def slips(trial):
            return [
                {"seed": trial.suggest_float("seed", 1, 40)},
                {"fp16": trial.suggest_categorical("fp16", ["False"])},
                None,
                {},
            ][trial.number]

        make().hyperparameter_search(slips, n_trials=4)
        """)
    )
    reasons = [trial["reason"] for trial in job.trials()]
    assert "seed must be a whole number" in reasons[0]
    assert "Suggest True or False" in reasons[1]
    assert "must return a dict" in reasons[2]


@pytest.mark.long
def test_a_baseline_above_the_call_is_trained_once(hpd, job):
    printed = job.run(
        script("""
        make().train()
        print("baseline")
        tell(best=make().hyperparameter_search(space, n_trials=2)[1])
        """)
    )
    assert told(hpd)["best"] == hpd.json("best", "search")["value"]
    assert [list(t["metrics"]).count("eval_loss") for t in job.trials()] == [1, 1]
    assert (printed.count("baseline"), job.notes.count("in place")) == (1, 0)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_callback_that_keeps_what_it_sees_has_it_after_the_search(bench, job, ranks):
    bench.start("--simulate-gpus=2x8GiB")
    job.run(
        script("""
        from transformers import TrainerCallback

        class Keeper(TrainerCallback):
            def __init__(self):
                self.rates = []

            def on_train_end(self, args, *_, **__):
                self.rates.append(args.learning_rate)

        trainer, keeper = make(), Keeper()
        trainer.add_callback(keeper)
        trainer.hyperparameter_search(space, n_trials=3)
        tell(rates=keeper.rates, runs=sorted(os.listdir("out")))
        """),
        f"--gpus={ranks}",
    )
    rates = [trial["params"]["learning_rate"] for trial in job.trials()]
    assert told(bench) == {"rates": rates, "runs": ["run-0", "run-1", "run-2"]}
    assert "changes `callbacks.rates`" in job.notes


def test_a_trainer_inside_an_objective_leaves_its_output_where_the_script_looks(hpd, job):
    job.run(
        script("""
        def objective(trial):
            trainer = make(**space(trial), save_strategy="no")
            trainer.args.output_dir = f"out/run-{trial.number}"
            trainer = Trainer(Model(), trainer.args, train_dataset=rows, eval_dataset=rows)
            trainer.train()
            trainer.save_model()
            open(f"out/run-{trial.number}/scores.csv", "w").write("1")
            return trainer.evaluate()["eval_loss"]

        optuna.create_study().optimize(objective, n_trials=2)
        wanted = {"model.safetensors", "scores.csv"}
        tell(saved=[wanted <= set(os.listdir(f"out/run-{n}")) for n in range(2)])
        """)
    )
    assert (told(hpd), job.notes.count("in place")) == ({"saved": [True, True]}, 0)


@pytest.mark.long
def test_rows_that_an_objective_adds_in_its_trainers_folder_are_all_kept(hpd, job):
    text = """
    def objective(trial):
        trainer = make(save_strategy="no")
        trainer.train()
        print(trial.number, file=open(f"{trainer.args.output_dir}/rows", "a"))
        return 1

    optuna.create_study().optimize(objective, n_trials=3)
    """
    job.run(script(text), "--max-concurrent=1")
    assert hpd.read("out/rows").split() == ["0", "1", "2"]


def test_a_trainer_that_does_not_fit_says_so(hpd, job):
    hpd.write("site-packages/transformers/__init__.py", "")
    hpd.write("site-packages/transformers/hyperparameter_search.py", "")
    env = {"PYTHONPATH": str(hpd.work / "site-packages")}
    job.run("import transformers.hyperparameter_search", env=env)
    assert "cannot attach to this version of transformers.hyperparameter_search" in job.notes


@pytest.mark.long
def test_a_seq2seq_trainer_searches_by_what_it_generates(hpd, job):
    job.run(
        """
        from transformers import BartConfig, BartForConditionalGeneration
        from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

        sizes = {f"{side}_{what}": size for side in ("encoder", "decoder")
                 for what, size in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 8))}
        config = BartConfig(vocab_size=12, d_model=8, max_position_embeddings=32, **sizes)
        rows = [{"input_ids": [i, i + 1, 2], "labels": [i, i + 1, 2]} for i in range(3, 11)]
        trainer = Seq2SeqTrainer(
            model_init=lambda: BartForConditionalGeneration(config),
            args=Seq2SeqTrainingArguments(
                "out", max_steps=2, predict_with_generate=True, report_to=[]
            ),
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=lambda found: {"axes": found.predictions.ndim},
        )
        space = lambda trial: {"learning_rate": trial.suggest_float("lr", 1e-4, 1e-2)}
        assert trainer.hyperparameter_search(space, n_trials=2).objective == 2  # logits have 3
        """
    )
    assert job.states() == ["completed"] * 2
