"""Searches in libraries that are built on Trainer or used with Optuna. Models are made here."""

import textwrap

import pytest

pytestmark = pytest.mark.long

ENCODER = """
import os
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

words = "pad good great fine bad poor awful".split()
if not os.path.isdir("tiny"):
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "pad"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, pad_token="pad").save_pretrained("tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=7, num_attention_heads=1, **sizes)).save_pretrained("tiny")
"""
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def test_sentence_transformers_searches_on_two_ranks(bench, job):
    bench.start("--simulate-gpus=2x8GiB")
    bench.run("python", bench.write("make.py", ENCODER), env=OFFLINE)
    search = """
    from sentence_transformers import SentenceTransformerTrainer as Trainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers import losses

    pairs = Dataset.from_dict({"a": words[1:5], "b": words[2:6], "score": [1.0, 1.0, 0.0, 1.0]})
    settings = {"per_device_train_batch_size": 2, "ddp_find_unused_parameters": True}
    trainer = Trainer(
        model_init=lambda trial: SentenceTransformer("tiny"),
        args=Arguments("out", max_steps=2, per_device_eval_batch_size=2, report_to=[], **settings),
        train_dataset=pairs,
        eval_dataset=pairs,
        loss=lambda model: losses.CosineSimilarityLoss(model),
    )
    space = lambda trial: {"learning_rate": trial.suggest_float("lr", 1e-4, 1e-2)}
    best = trainer.hyperparameter_search(space, lambda found: found["eval_loss"], n_trials=2)
    open(f"best-{os.environ['RANK']}", "w").write(str(best.objective))
    """
    job.run(ENCODER + textwrap.dedent(search), "--gpus=2", env=OFFLINE)
    assert job.states() == ["completed"] * 2
    assert bench.read("best-0") == bench.read("best-1") == str(bench.json("best", "1")["value"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_setfit_searches_and_then_trains_with_the_best(bench, job, ranks):
    bench.start("--simulate-gpus=2x8GiB")
    if ranks > 1:  # or they would both make it
        bench.run("python", bench.write("make.py", ENCODER), env=OFFLINE)
    search = """
    from setfit import SetFitModel, Trainer, TrainingArguments

    data = Dataset.from_dict({"text": words[1:], "label": [1, 1, 1, 0, 0, 0]})
    trainer = Trainer(
        model_init=lambda params: SetFitModel.from_pretrained("tiny"),
        args=TrainingArguments(max_steps=1, report_to="none"),
        train_dataset=data,
        eval_dataset=data,
        metric=lambda found, truth: {"accuracy": float((found.numpy() == truth).mean())},
    )
    space = lambda trial: {"body_learning_rate": trial.suggest_float("body_learning_rate", 0, 0.1)}
    best = trainer.hyperparameter_search(hp_space=space, n_trials=2, direction="maximize")
    trainer.apply_hyperparameters(best.hyperparameters, final_model=True)
    trainer.train()
    print(best.objective, file=open("best", "a"), flush=True)
    """
    job.run(ENCODER + textwrap.dedent(search), f"--gpus={ranks}", env=OFFLINE)
    assert job.states() == ["completed"] * 2
    assert bench.read("best").split() == [str(bench.json("best", "1")["value"])] * ranks


def test_a_keras_script_that_leaks_has_its_memory_back_for_each_trial(bench, job, install_gpus):
    """In one process, the third trial would run out."""
    install_gpus(8)
    bench.start()
    printed = job.run(
        """
        import os
        os.environ["KERAS_BACKEND"] = "torch"
        import card, keras, numpy, optuna

        card.leaked = []  # as a library keeps what it has built

        def objective(trial):
            model = keras.Sequential([keras.layers.Dense(trial.suggest_int("units", 1, 4))])
            card.leaked.append(model)
            card.hold(3000 * len(card.leaked))
            model.compile("sgd", "mse")
            return model.fit(numpy.ones((4, 2)), numpy.ones((4, 1)), verbose=0).history["loss"][0]

        study = optuna.create_study()
        study.optimize(objective, n_trials=4)
        objective(optuna.trial.FixedTrial(study.best_params))
        study.optimize(lambda trial: len(card.leaked), n_trials=1)
        print(len(study.trials), study.trials[-1].value)
        """,
        "--gpu-memory=3200MiB",  # a trial is so short that its peak may fall between two readings
        env={"KERAS_HOME": str(bench.work)},
    )
    assert printed.endswith("5 1.0\n")
    assert [[x["outcome"] for x in t["attempts"]] for t in job.trials()] == [["completed"]] * 5
    assert "in place" not in job.notes
