"""Reads `early_terminate`, and works out the rungs at which trials are compared."""

from collections.abc import Sequence
from itertools import accumulate, repeat
from operator import mul, truediv
from typing import cast, get_args

from hpctl.studyfile.keys import Keys, one_of
from hpctl.studyfile.node import Node
from hpd.protocol.spec import EarlyTerminate, Objective, StoppingRule

KEYS = Keys(
    "type min_iter max_iter s eta strict",
    synonyms={
        "type": "name method kind algorithm",
        "min_iter": "grace_period min_resource n_warmup_steps min_epochs min_steps",
        "max_iter": "max_t max_resource max_epochs max_steps",
        "s": "brackets rungs",
        "eta": "reduction_factor factor",
    },
    elsewhere={"at the top level": "run_cap metric parameters command program"},
)
ALIASES = {"successive_halving": "asha", "async_hyperband": "asha", "median_stopping": "median"}
_EXAMPLE = "{type: hyperband, min_iter: 3}"
_MOST_REPORTS = 10**9
_MOST_RUNGS = 100


def read_early_terminate(node: Node, objectives: Sequence[Objective]) -> EarlyTerminate | None:
    if node.value is False:
        return None
    if isinstance(node.value, str) and ":" not in node.value:
        keys = {"type": node}
    else:
        keys = KEYS.read(node, f"a rule, such as {_EXAMPLE}")
    if "type" not in keys:
        raise node.refusal(f"this has no `type`. Write one, as in {_EXAMPLE}.")
    rule = cast(StoppingRule, one_of(keys["type"], get_args(StoppingRule), ALIASES))
    if len(objectives) != 1:
        raise node.refusal(
            "trials are stopped by comparing them on one metric. Name exactly one, "
            "such as `metric: {name: loss, goal: minimize}`, or remove `early_terminate`."
        )
    counts: dict[str, int] = {
        key: keys[key].whole(1, _MOST_RUNGS if key == "s" else _MOST_REPORTS)
        for key in ("min_iter", "max_iter", "s")
        if key in keys
    }
    if rule == "median":
        if others := sorted(keys.keys() - {"type", "min_iter"}):
            raise keys[others[0]].refusal("this does not go with `type: median`. Remove it.")
        return EarlyTerminate(rule, counts.get("min_iter", 1))
    if rule == "hyperband" and "min_iter" not in keys and "s" not in keys:
        raise node.refusal(
            "hyperband needs `min_iter`, or `max_iter` and `s`. Add what is missing."
        )
    eta = keys["eta"].number() if "eta" in keys else 3
    if eta <= 1:
        raise keys["eta"].expected("a number above 1: at each rung, 1 in eta trials goes on")
    if rule == "hyperband" and counts.keys() == {"min_iter", "max_iter", "s"}:
        del counts["min_iter"]
        keys["min_iter"].note("ignored, as in W&B, since `max_iter` and `s` place the rungs.")
    rungs = _rungs(keys, counts, float(eta))
    strict = keys["strict"].switch() if "strict" in keys else rule == "hyperband"
    return EarlyTerminate(rule, rungs[0], rungs, float(eta), strict)


def _rungs(keys: dict[str, Node], counts: dict[str, int], eta: float) -> tuple[int, ...]:
    """Step by step and in floats, which rounds as W&B does."""
    first, last = counts.get("min_iter", 1), counts.get("max_iter", _MOST_REPORTS + 1)
    if "s" in keys:
        if "max_iter" not in keys:
            raise keys["s"].refusal(
                "this counts rungs down from `max_iter`. Add it, or remove `s`."
            )
        points = accumulate(repeat(eta, counts["s"]), truediv, initial=float(last))
    else:
        points = accumulate(repeat(eta, _MOST_RUNGS - 1), mul, initial=float(first))
    rungs = sorted({int(point) for point in points if first <= point < last})
    if not rungs:
        raise keys["max_iter"].refusal(
            f"this leaves no rung from report {first} on, so no trial could be stopped. "
            "Raise it to the number of times that a whole trial reports the metric."
        )
    return tuple(rungs)
