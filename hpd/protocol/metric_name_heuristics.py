"""Reads from a metric's name whether lower or higher is better, and whether it measures time.

A wrong guess would name the worst trial as the best, so an ambiguous name gives no goal.
"""

import re
from functools import lru_cache

from hpd.protocol.spec import Goal


def _any_of(words: str) -> re.Pattern[str]:
    """Matches any of the patterns, in which `_` is a space, even after a prefix: `valloss`."""
    choices = "|".join(words.split()).replace("_", " ")
    return re.compile(rf"\b(?:val|eval|dev|test|train|best|mean|avg)?(?:{choices})\b")


_LOSS = _any_of(r"(?!gloss)[a-z]*loss(?:es)?")
_LOWER = _any_of(
    f"{_LOSS.pattern} m?errors? err n?r?msl?e mae s?mape mase nll n?ppl perplexity wer cer ter eer "
    "cost b?ce xent cross_?entropy bpc bpb bits_per brier ece fid lpips fpr fnr regret deviance"
)
_HIGHER = _any_of(
    "accs? accuracy accuracies f_1 f_?(?:beta|score|measure) auc(?:pr)? au_?roc au_?prc? roc_?auc "
    "precision recall sensitivity specificity tpr m?ap m?iou jaccard dice n?dcg mrr hits hit_rate "
    "(?:sacre)?bleu rouge[a-z]* meteor chrf cider bert_?score exact_match em pass_(?:at|\\d+) "
    "r_2 r_squared pearsonr? spearmanr? matthews mcc kappa silhouette psnr ssim rewards? returns? "
    "win_rate success_rate (?:log_?)?likelihood"
)
#: These words may reverse the goal, as in `accuracy_drop`.
_REVERSING = _any_of(
    "neg negative negated minus inv inverse ^1 drop gap diff difference delta change decrease "
    "reduction improvement increase gain degradation saved savings? ratio std stdev stddev stderr "
    "var variance scale threshold penalty kl attack code"
)
#: The prefix of scikit-learn's scorers. In `neg_loss` or `neg_acc` it may mean negative examples.
_NEGATED = re.compile(
    r"\bneg(?:ative)? (?=log ?(?:loss|likelihood)|brier|(?:root|mean|median|max) .*(?:error|devia)"
    r"|r?mse|mae)"
)
_RATE = (
    r"per_(?:s|secs?|seconds?|ms|minute|hour) (?:it|img|tok|(?:token|sample|image|step)s)_(?:s|sec)"
)
_SPEED = _any_of(f"{_RATE} throughput fps qps rps tps sps speedup tflops mfu")
_TIME = _any_of(
    "latency latencies runtime wall_?(?:time|clock) elapsed ttft ms msecs? millis[a-z]*"
)
#: These may be of something other than the program, as `survival_time` and `wind_speed` are.
_ANY_TIME = _any_of("time duration seconds? secs? minutes hours")
_ANY_SPEED = _any_of("speed")
_ABOUT_THE_PROGRAM = _any_of(
    r"\d+ p s us in per val valid validation eval dev test train training best mean avg average "
    "median total min max fit infer inference predict prediction forward backward step iter "
    "iteration epoch batch sample token wall clock run exec execution compute cpu gpu kernel "
    "compile load query response decode decoding generation"
)
_NOT_WALL_TIME = _any_of("score time_(?:series|steps?) survival alive episode wind")
#: What follows gives the conditions, as in `accuracy_at_best_loss` and `time_to_accuracy`.
_CONDITIONS = re.compile(r"(?<!pass) (?:at|to|vs|until) .*")


def bare(name: str) -> str:
    """Drops the label of a series: `eval_loss [test set]` gives `eval_loss`."""
    return name.partition(" [")[0] if name.endswith("]") else name


def goal_of(name: str) -> Goal | None:
    """None unless the name leaves no doubt."""
    words, negations = _NEGATED.subn("", _words(name))
    goal = None if _REVERSING.search(words) else _goal(words)
    if goal and negations:
        return "maximize" if goal == "minimize" else "minimize"
    return goal


def metrics_in(name: str) -> list[str]:
    """The metrics that a name mentions: `best_val_acc.pt` gives `acc`."""
    return [found[0] for kind in (_LOWER, _HIGHER) for found in kind.finditer(_words(name))]


def is_loss(name: str) -> bool:
    return bool(_LOSS.search(_words(name))) and goal_of(name) == "minimize"


@lru_cache(maxsize=1024)  # the scheduler asks at every step
def is_timed(name: str) -> bool:
    """Whether other work on the machine would change it."""
    words = _words(name)
    if any(kind.search(words) for kind in (_LOWER, _HIGHER, _NOT_WALL_TIME)):
        return False
    return any(kind.search(words) for kind in (_SPEED, _TIME, _ANY_TIME, _ANY_SPEED))


def _words(name: str) -> str:
    """Splits a name into lower-case words: `val/mAP50` gives `val map 50`."""
    name = re.sub(r"(?i)\b(?:m?iou|nDCG)\b", lambda x: x[0].lower(), bare(name).replace("_", " "))
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return _CONDITIONS.sub("", " ".join(words).lower())


def _goal(words: str) -> Goal | None:
    lower, higher = _LOWER.search(words), _HIGHER.search(words)
    if lower and higher:  # `dice_loss` is a loss, but `error_detection_f1` is no error
        return "minimize" if _LOSS.fullmatch(words.rpartition(" ")[2]) else None
    if lower or higher:
        return "minimize" if lower else "maximize"
    if _NOT_WALL_TIME.search(words):
        return None
    if _SPEED.search(words):
        return None if _TIME.search(re.sub(r"per ms\b", "", words)) else "maximize"
    if _TIME.search(words):
        return "minimize"
    rest = _ABOUT_THE_PROGRAM.sub("", words).split()
    if rest and all(map(_ANY_TIME.fullmatch, rest)):
        return "minimize"
    return "maximize" if rest in (["speed"], ["top"]) else None  # `top1` alone is an accuracy
