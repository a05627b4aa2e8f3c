"""The number that ranks a trial is the one that was meant, however the script prints it."""

import pytest

from hpd.protocol.spec import EarlyTerminate
from tests.support.reading import result_of, run_study


def folds(heading, end="", epochs=(0.1, 0.05, 0)):
    """Three folds that end with 0.9, 0.8 and 0.4, whose mean is 0.7."""
    return (
        "".join(
            heading.format(fold)
            + "".join(f"epoch {n} acc={score - gap:.2f}\n" for n, gap in enumerate(epochs, 1))
            for fold, score in enumerate([0.9, 0.8, 0.4])
        )
        + end
    )


SPELLINGS = [
    ("val loss", "step 20: train loss 1.76, val loss 1.88\niter 20: loss 1.7, time 12ms", 1.88),
    ("val_loss", "val_loss 0.31", 0.31),
    ("reward", "reward 870\nreward: 1,204", 1204),
    ("reward", "reward: \N{MINUS SIGN}3.5", -3.5),
    ("reward", "reward: 900\nreward: 1.2k", 1200),
    ("MAE", "MAE: $27,431.50", 27431.5),
    ("PSNR", "PSNR: 31.20dB", 31.2),
    ("loss", "loss: tf.Tensor(0.31, shape=(), dtype=float32)", 0.31),
    ("Accuracy", "Test set: Average loss: 0.04, Accuracy: 9871/10000 (99%)", 0.9871),
    ("accuracy", "The accuracy is 0.93.", 0.93),
    ("accuracy", "│  accuracy  │  0.93  │", 0.93),
    ("accuracy", "accuracy: 0.910 (0.020)", 0.91),
    ("Acc@1", "Test: [ 48/48]  Time: 0.1 (0.2)  Acc@1:  84.375 ( 71.200)", 71.2),
    ("Acc@1", "Test: [ 10/48]  Acc@1  75.0 ( 71.1)\n * Acc@1 71.2\n[0][ 1/9] Acc@1 9 ( 8)", 71.2),
    ("val_loss", "val_loss: 0.50 -> 0.41, saving", 0.41),
    ("val_loss", "val_loss=0.3141\nSaved val_loss=0.31.ckpt", 0.3141),
    ("val_loss", "val_loss=0.3\nval_loss did not improve from 0.19\nval_loss 3 times worse", 0.3),
    ("val_loss", "50/50 ━━━━ 1s 4ms/step - loss: 0.31 - val_loss: 0.21", 0.21),
    ("Accuracy", "Accuracy of the network on the 10000 test images: 60 %", 60),
    ("accuracy", "accuracy (5-fold): 0.91", 0.91),
    ("Accuracy", "Accuracy mean: 0.91, std: 0.02", 0.91),
    ("loss", "Average loss at step 20: 0.5\nloss of 0.3 at step: 25", 0.3),
    ("loss [dB]", "loss [dB]: 3", 3),
]
LABELS = [
    ("loss", "val loss: 0.90 | train loss: 0.10", 0.9),
    ("loss", "train: loss=0.21 acc=0.95 | val: loss=0.31 acc=0.91", 0.31),
    ("val acc", "train: loss=0.21 acc=0.95 | val: loss=0.31 acc=0.91", 0.91),
    ("train loss", "val loss: 0.90 | train loss: 0.10", 0.1),
    ("loss [train]", "val loss: 0.90 | train loss: 0.10", 0.1),
    ("val Acc", "val Loss: 0.21 Acc: 0.93\ntrain Loss: 0.41 Acc: 0.82", 0.93),
    ("loss", "Train loss: 0.1\nTest loss: 0.5\nTrain loss: 0.05", 0.5),
    ("loss", "loss (val): 0.9, loss (train): 0.1", 0.9),
    ("loss", '{"split": "val", "loss": 0.9}\n{"split": "test", "loss": 0.1}', 0.9),
    ("accuracy", "Validation accuracy: 0.91\nTest accuracy: 0.87", 0.91),
    (
        "accuracy",
        "Validation:\naccuracy: 0.91\nEvaluating on the test set...\naccuracy: 0.87",
        0.91,
    ),
    ("accuracy", "val accuracy: 0.91\nTest evaluation: accuracy: 0.87", 0.91),
    ("accuracy", "accuracy: 0.91\nbalanced accuracy: 0.5\nTop-5 accuracy: 0.99", 0.91),
    ("accuracy", "[train.py:9] accuracy: 0.8\nFinal accuracy: 0.91", 0.91),
    ("val_acc", "Epoch 9 val_acc: 0.88 (best val_acc: 0.93)", 0.88),
    ("val_acc", "Epoch 9 val_acc: 0.88\nBest val_acc: 0.93", 0.88),
    ("val_acc", "Best val_acc: 0.93", 0.93),
    ("val_acc", "epoch 1 val_acc=0.5\nepoch 2 best val_acc=0.6", 0.6),
    ("val_acc", "epoch 2 val_acc=0.5\nLoaded the best model: val_acc=0.93", 0.93),
    ("val_acc", "epoch 2 val_acc=0.5\nTraining finished, val_acc=0.6", 0.6),
    ("acc", "epoch 2 acc=0.5\nTraining complete. acc=0.6", 0.6),
    ("acc", "epoch 1 val acc: 0.8\nepoch 2 val acc: 0.7\nFinal acc: 0.8", 0.8),
    ("acc", "epoch 1 val acc: 0.8\nepoch 2 val acc: 0.7\nFinal acc: 0.6", 0.7),
    ("acc", "epoch 1 test acc: 0.8\nepoch 2 test acc: 0.7\nacc=0.75", 0.75),
    ("loss", "val loss 0.9\nloss=0.5\nloss=0.4\nval loss 0.8\nloss=0.3", 0.8),
    ("acc", "acc=0.9 split=val\nacc=0.7 split=test", 0.9),
    ("acc", "acc: 0.9 (validation)\nacc: 0.7 on the test set", 0.9),
    ("loss", "loss: 0.3 (val loss: 0.9)", 0.9),
    ("acc", "Classifier acc: 0.9\nBaseline acc: 0.5", 0.9),
    ("loss", "train loss: 0.3, val: 0.7", 0.7),
    ("Loss", "Loss: 0.3 (train), 0.7 (val)", 0.7),
    ("f1", "f1: train=0.99 test=0.7", 0.7),
    ("LOSS", "LOSS train 0.3 valid 0.7", 0.7),
    ("loss", "val loss: 0.7 | train: 12.5s | val: 1.5 s | train=800 val=200", 0.7),
    ("accuracy", "accuracy: 0.9\nClass 0 accuracy: 0.5\nclass 1: accuracy=0.4", 0.9),
    ("val_acc", "epoch 1 val_acc=0.9\n  cat: val_acc=0.5\n  dog: val_acc=0.4", 0.9),
    ("val_acc", "epoch 1 val_acc=0.5\nSummary: val_acc=0.9", 0.9),
    ("val_acc", "resnet: val_acc=0.5\nresnet: val_acc=0.9", 0.9),
    ("Accuracy", "Accuracy on test images: 60 %\nAccuracy of plane : 71 %", 60),
    ("accuracy", "accuracy: 0.1\nRound 1 accuracy: 0.5\nRound 2 accuracy: 0.9", 0.9),
    ("accuracy", "CV accuracy: 0.91\nTest accuracy: 0.87", 0.91),
    ("accuracy", "Cross-validated accuracy: 0.91\nTest accuracy: 0.87", 0.91),
    (
        "accuracy",
        "Checking accuracy on validation set\nGot 9 with accuracy 90.0\n"
        "Checking accuracy on training data\nGot 8 with accuracy 80.0\n"
        "Checking accuracy on test set\nGot 7 with accuracy 70.0",
        90,
    ),
    ("loss", "loss: 0.9\nloss: 0.7\nAverage loss: 0.8\nval loss: 1.0", 1),
    (
        "acc",
        "epoch 1 acc=0.8\nepoch 2 acc=0.7\nTop 2:\n- epoch 2: acc=0.7\n- epoch 1: acc=0.8",
        0.7,
    ),
    ("acc", "epoch 1 acc=0.8\nepoch 2 acc=0.7\nLoaded epoch 1: acc=0.8", 0.8),
    ("eval_f1", "epoch 1 eval_f1=0.9\nTest set: eval_f1=0.7\nOn train: eval_f1=1.0", 0.9),
    ("val_acc", "val_acc=0.5\nAfter training: val_acc=0.9", 0.9),
    ("F1", "Cross-validation results\n---\nF1 : 0.7\n\nHeld-out test results\nF1 : 0.8", 0.7),
    (
        "acc",
        "".join(
            f"06:16:08,667 - INFO - run.py:19 - *** {x} results ***\nINFO -   acc = {y}\n"
            for x, y in [("train", 0.9), ("dev", 0.7), ("test", 0.6)]
        ),
        0.7,
    ),
    ("val_loss", "val_loss=0.5\nEvaluating on test set...\nval_loss=0.4", 0.5),
    ("loss", "Eval loss: 0.5\nTest set:\nEval loss: 0.4", 0.5),
    ("loss", "Training...\nloss: 0.5\nStarting training\nloss: 0.4", 0.4),
    ("AUC", "AUC score 0.75", 0.75),
    ("test_acc", "test_acc=0.5\nTest: test_acc=0.9", 0.9),
    ("best_acc", "best_acc 0.93\nNamespace(lr=0.1, best_acc=0)", 0.93),
]
FOLDS = [
    ("acc", folds("Fold {}/3\n", "acc=0.70"), 0.7),
    ("acc", folds("=== fold {} ===\n", "CV acc: 0.71\nTest acc: 0.2\nstd acc: 0.22"), 0.71),
    ("acc", folds("seed {}\n", "Over all three, acc=0.72"), 0.72),
    ("acc", folds("Fold {}\n", "mean acc=0.70\nepoch 1 acc=0.99\nepoch 2 acc=1.0"), 0.7),
    ("acc", "fold 0: acc=1.0\nfold 1: acc=1.0\nacc=1.0", 1),
    ("acc", folds("Fold {}\n", "Mean: 0.70 +/- 0.22"), 0.7),
    ("acc", folds("Experiment {}\n", "mean_acc=0.70\nmean_f1=0.71"), 0.7),
    ("acc", folds("Trial {}/3\n", "acc over 3 seeds: 0.70"), 0.7),
    ("acc", folds("Fold {}\n", "Avg acc over 3 folds: 0.70"), 0.7),
    ("acc", folds("[{}/3]\n", "Average: 0.70"), 0.7),
    ("acc", "acc=0.9\nacc=0.8\nacc=0.4\nmean_acc=0.7", 0.7),
    ("acc", "acc=0.9 mean_acc=0.9\nacc=0.5 mean_acc=0.7", 0.5),
    ("Accuracy", "Accuracy for fold 0: 90 %\nAccuracy for fold 1: 80 %\nAverage: 85.0 %", 85),
    ("acc [fold 1]", folds("Fold {}\n"), 0.8),
    ("acc", "Namespace(fold=2, seed=1)\nepoch 1 acc=0.5\nFold 2 finished\nacc=0.6", 0.6),
    ("acc", "epoch 1 acc=0.5\nSaving the model of fold 0\nacc=0.6", 0.6),
    ("acc", "epoch 1 seed=43 acc=0.5\nepoch 2 seed=44 acc=0.6\nepoch 3 seed=45 acc=0.7", 0.7),
    ("acc", "Stage 1\nepoch 1 acc=0.5\nepoch 2 acc=0.6\nStage 2\nepoch 1 acc=0.7", 0.7),
]
RECOVERED = [
    ("val_loss", "train_loss=nan\ntrain_loss=0.4\nval_loss=0.5", 0.5),
    ("val_acc", "loss=0.4 aux_loss=nan val_acc=0.9", 0.9),
    ("val_acc", "loss=0.5\naux_loss=nan\nloss=0.4\nval_acc=0.9\naux_loss=nan", 0.9),
    ("val_acc", "loss=0.4 val_acc=0.9\nloss=nan val_acc=0.1\nrestored: val_acc=0.9", 0.9),
    ("best_acc", "loss=0.4\nloss=nan\nbest_acc=0.9", 0.9),
    ("val_acc", "loss=0.4 val_acc=0.9\ntest_loss=nan", 0.9),
    ("val_acc", "val_acc=0.5\nNaN loss, skipping the batch\nval_acc=0.9", 0.9),
    ("val_acc", "Will stop if the loss is not finite\nval_acc=0.9\ndiverged: False", 0.9),
    ("val_acc", "val_acc=0.9\nFinished with no CUDA out of memory errors", 0.9),
    ("val_acc", "CUDA out of memory. Halving the batch\nval_acc=0.9", 0.9),
    ("val_acc", "best_loss=inf\nval_acc=0.9 grad_norm=nan", 0.9),
]


@pytest.mark.parametrize(("metric", "output", "value"), [*SPELLINGS, *LABELS, *FOLDS, *RECOVERED])
def test_the_value_is_the_one_that_was_meant(metric, output, value):
    assert result_of(output, metric) == pytest.approx(value)


@pytest.mark.parametrize(
    ("metric", "output", "words"),
    [
        ("acc", folds("Fold {}\n"), "acc came from 3 series"),
        ("acc", folds("Run {}/3\n", "Best acc: 0.9"), "`acc [run 0]`, `acc [run 1]`"),
        ("acc", folds("Trial {}/3\n", "mean_f1=0.70"), "acc came from 3 series"),
        ("loss", "G loss: 0.9 | D loss: 0.1", "`loss [g]`, `loss [d]`"),
        ("acc", folds("Fold {}\n", "The last model has acc=0.40"), "mean acc=VALUE"),
        ("acc", "fold 1\nacc=1.0\nacc=0.6\nfold 2\nacc=1.0\nacc=0.9\nacc=1.0", "2 series"),
        ("loss", "epoch 1 loss=0.1\nTest loss: 0.5", "`loss [printed]`, `loss [test]`"),
        ("auc", "[30] valid_0's auc: 0.98 valid_1's auc: 0.87", "2 series"),
        ("loss", "100%|██| 50/50 [00:01<00:00, 41.2it/s, loss=0.31]", "a progress bar"),
        ("loss", "Epoch 0/0 ━━━━ 2/2 0:00:00 • 0:00:00 726.15it/s loss: 0.000", "a progress bar"),
        ("time", "time: 980ms\ntime: 1.2s", "in ms and in s"),
    ],
)
def test_what_cannot_be_told_stops_the_study_at_its_first_trial(metric, output, words):
    study, trials = run_study([output] * 3, metric)
    assert (len(trials), study.record.end.state, study.record.front) == (1, "failed", [])
    assert words in study.record.end.reason


@pytest.mark.parametrize(
    ("metric", "output"),
    [
        ("val_loss", "train_loss=0.4\nval_loss=0.1\ntrain_loss=nan"),
        ("val_loss", "val_loss 0.1\nLoss is nan, stopping"),
        ("val_acc", "loss=0.4 val_acc=0.5\nloss=inf val_acc=0.9"),
        ("val_acc", "train loss nan\nval_acc=0.9\nbest loss: 0.4"),
        ("val_loss", "val_loss=-inf"),
        ("val_acc", "val_acc=0.9\nNaN loss at epoch 2, stopping"),
        ("val_acc", "val_acc=0.9\nDiverged (loss=1e9), aborting"),
        ("val_acc", "val_acc=0.9\nStopping early because the loss exploded"),
        ("test_acc", "test_acc=0.9\ntest_loss=nan test_acc=0.1"),
    ],
)
def test_a_broken_run_fails(metric, output):
    _, (trial,) = run_study([output], metric)
    assert (trial.state, trial.phase.cause) == ("failed", "diverged")


def test_a_metric_that_is_printed_under_another_name_is_pointed_out():
    assert "Did you mean Loss?" in result_of("Train Loss: 0.1 | Val Loss: 0.3", "val_loss")


def test_a_run_that_ends_with_a_caught_lack_of_memory_fails():
    output = "val_acc=0.9\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate"
    assert "ran out of GPU memory" in result_of(output, "val_acc")


def test_the_best_report_is_that_of_a_sound_model():
    output = "loss=0.4 acc=0.8\nloss=nan acc=0.9"
    assert result_of(output, "acc", goal="maximize", summary="best") == 0.8


def test_a_trial_is_never_ranked_by_a_lesser_series_than_the_others():
    whole, cut_short = "train loss 0.3\nval loss 0.5", "train loss 0.1"
    study, trials = run_study([whole, cut_short], "loss")
    assert trials[1].phase.reason == "never reported loss [val], only loss [train]"
    assert [leader.trial for leader in study.record.front] == [0]

    study, _ = run_study([cut_short, whole], "loss")
    assert (study.record.end.state, study.record.front) == ("failed", [])


def test_only_the_series_that_ranks_trials_prunes_them():
    rule = EarlyTerminate("asha", 1, (1,), 2)
    outputs = [f"train loss {train}\nval loss {val}" for train, val in [(1, 5), (9, 4), (0, 6)]]
    _, trials = run_study(outputs, "loss", early_terminate=rule)
    assert [trial.state for trial in trials] == ["completed", "completed", "pruned"]
