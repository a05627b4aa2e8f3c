"""Which way a metric is better, and files whose search would not be the one that was meant."""

import pytest

from hpctl.studyfile import load, load_mapping
from hpd.protocol.errors import Refusal
from hpd.protocol.metric_name_heuristics import goal_of, is_timed
from hpd.protocol.spec import FloatRange, IntRange

HIGHER = """eval_f1_macro val/acc mAP50 metrics/mAP50-95(B) rougeL eval_rougeLsum neg_log_loss
    neg_root_mean_squared_error test_neg_mean_absolute_error valAcc F1Score mIoU val_mean_IoU top1
    nDCG@10 recall_at_5 pass@1 pass_at_10 BLEU4 r2 roc_auc_score eval_matthews_correlation ms_ssim
    eval_rewards/accuracies episode_return log_likelihood gloss_accuracy accuracy_at_best_loss
    test_time_accuracy eval_exact_match best_validation_accuracy valacc"""
LOWER = """eval_loss ppl top1_error word_error_rate val/dice_loss RMSELoss mlogloss val_rmse wer
    brier_score neg_log_likelihood time_series_loss train_time_mae fpr_at_95_tpr bits_per_byte
    cross_entropy latency_prediction_error loss_per_token FID"""
FASTER = """samples_per_second eval_steps_per_second tokens/s it/s throughput fps images_per_sec
    inference_speed"""
SHORTER = """latency p99_latency_ms forward_ms eval_runtime seconds step_time seconds_per_epoch
    time_to_first_token wall_time inferenceTime ms_per_step"""
UNCLEAR = """score x objective final value accuracy_drop loss_reduction f1_std one_minus_auc 1-auc
    neg_loss error_detection_f1 loss_dice elbo survival_time time_series_score wind_speed entropy
    steps_to_accuracy loss_scale 損失"""


def study(**keys):
    return load_mapping({"command": "x", "run_cap": 1, **keys})


@pytest.mark.parametrize(
    ("names", "goal", "timed"),
    [
        (HIGHER, "maximize", False),
        (LOWER, "minimize", False),
        (FASTER, "maximize", True),
        (SHORTER, "minimize", True),
        (UNCLEAR, None, False),
        ("matmul_time neg_latency", None, True),
    ],
    ids=["higher", "lower", "speeds", "times", "unclear", "unclear times"],
)
def test_a_name_says_only_what_is_plain(names, goal, timed):
    names = [name + label for name in names.split() for label in ("", " [error time 2]")]
    assert [x for x in names if (goal_of(x), is_timed(x)) != (goal, timed)] == []


def test_a_goal_that_is_taken_from_the_name_is_told_unless_it_is_a_loss():
    loaded = study(metric=["eval_f1_macro", "eval_loss", {"name": "acc", "goal": "minimize"}])
    assert [x.goal for x in loaded.spec.objectives] == ["maximize", "minimize", "minimize"]
    (note,) = loaded.notes
    assert "eval_f1_macro is maximized, going by its name" in note


@pytest.mark.parametrize("name", ["score", "score [fold 2]"])
def test_an_unclear_name_is_refused_with_a_line_that_works(tmp_path, name):
    with pytest.raises(Refusal) as refusal:
        study(metric=name)
    line = str(refusal.value).split("`")[1]
    (tmp_path / "s.yaml").write_text(f"command: x\nmetric: {line}")
    (objective,) = load(tmp_path / "s.yaml").spec.objectives
    assert (objective.name, objective.goal) == (name, "maximize")


def test_bounds_of_0_and_1_must_say_whether_they_are_whole():
    def domain(**keys):
        return study(parameters={"p": keys}).spec.parameters[0].domain

    with pytest.raises(Refusal, match=r"`\{min: 0.0, max: 1.0\}`.*`\{values: \[0, 1\]\}`"):
        domain(min=0, max=1)
    assert domain(min=0, max=1, distribution="int_uniform") == IntRange(0, 1)
    assert domain(min=0, max=1.0) == FloatRange(0.0, 1.0)
    assert domain(min=1, max=2) == IntRange(1, 2)


@pytest.mark.parametrize(
    "keys",
    [
        {"searchSpaceFile": "space.json", "trialConcurrency": 2},
        {"kind": "Experiment", "spec": {"parameters": [{"feasibleSpace": {"list": ["a"]}}]}},
        {"hydra": {"sweeper": {"params": {"lr": "interval(0.1, 1)"}}}},
        {"config": {"lr": "tune.loguniform(1e-4, 1e-1)"}},
        {"tuning": {"lr": {"type": "double", "minval": 0.1, "maxval": 1}}},
        {"flags": {"lr": "0.1,0.01"}},
        {"lr": [0.1, 0.01], "parameters": {"epochs": 3}},
    ],
)
def test_a_search_under_ignored_keys_is_refused(keys):
    with pytest.raises(Refusal, match=r"(looks like a search|to be searched).*under `parameters`"):
        study(**keys)


def test_other_ignored_keys_are_only_noted():
    assert len(study(owner="me", tags=["a", "b"], wandb={"group": "x"}).notes) == 3
    assert len(study(grid={"a": [1, 2]}, parameters={"a": [1, 2]}).notes) == 1
