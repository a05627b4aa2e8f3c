"""Reads `early_terminate`, and works out the rungs at which trials are compared."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, repeat
from operator import mul, truediv

from msgspec.structs import replace

from hpctl.studyfile.keys import build, fields_of, read_keys, read_value
from hpctl.studyfile.node import Node
from hpctl.studyfile.spelling import one_of
from hpd.policies.pruners import PRUNERS
from hpd.protocol.spec import EarlyTerminate, Objective

_RUNG_KEYS = {"max_iter", "s", "eta", "strict"}
_EXAMPLE = "{type: hyperband, min_iter: 3}"
_MAX_REPORTS = 10**9
_MAX_RUNGS = 100


def read_early_terminate(node: Node, objectives: Sequence[Objective]) -> EarlyTerminate | None:
    if node.value is False:
        return None
    is_bare_name = isinstance(node.value, str) and ":" not in node.value
    what = f"a rule, such as {_EXAMPLE}"
    keys = {"type": node} if is_bare_name else read_keys(EarlyTerminate, node, what)
    if "type" not in keys:
        raise node.refusal(f"this has no `type`. Write one, as in {_EXAMPLE}.")
    name = one_of(keys["type"], PRUNERS, fields_of(EarlyTerminate)["type"].key.words)
    if len(objectives) != 1:
        raise node.refusal(
            "trials are stopped by comparing them on one metric. Name exactly one, "
            "such as `metric: {name: loss, goal: minimize}`, or remove `early_terminate`."
        )
    rule = build(EarlyTerminate, keys, type=name, min_iter=_count(keys, "min_iter") or 1)
    if not PRUNERS[name].uses_rungs:
        if unsuited := sorted(keys.keys() & _RUNG_KEYS):
            raise keys[unsuited[0]].refusal(f"this does not go with `type: {name}`. Remove it.")
        return rule
    if name == "hyperband":
        rule = _as_in_wandb(rule, node, keys)
    rungs = _rungs(rule, keys)
    return replace(rule, min_iter=rungs[0], rungs=rungs)


def _count(keys: Mapping[str, Node], name: str) -> int | None:
    return read_value(fields_of(EarlyTerminate)[name], keys[name]) if name in keys else None


def _as_in_wandb(rule: EarlyTerminate, node: Node, keys: Mapping[str, Node]) -> EarlyTerminate:
    if "min_iter" not in keys and "s" not in keys:
        raise node.refusal(
            "hyperband needs `min_iter`, or `max_iter` and `s`. Add what is missing."
        )
    if keys.keys() >= {"min_iter", "max_iter", "s"}:
        keys["min_iter"].note("ignored, as in W&B, since `max_iter` and `s` place the rungs.")
        rule = replace(rule, min_iter=1)
    return rule if "strict" in keys else replace(rule, strict=True)


def _rungs(rule: EarlyTerminate, keys: Mapping[str, Node]) -> tuple[int, ...]:
    """Rungs are computed step by step and in floats, so that they round as W&B's do."""
    first, last = rule.min_iter, _count(keys, "max_iter") or _MAX_REPORTS + 1
    if count := _count(keys, "s"):
        if "max_iter" not in keys:
            raise keys["s"].refusal(
                "this counts rungs down from `max_iter`. Add it, or remove `s`."
            )
        points = accumulate(repeat(rule.eta, count), truediv, initial=float(last))
    else:
        points = accumulate(repeat(rule.eta, _MAX_RUNGS - 1), mul, initial=float(first))
    rungs = sorted({int(point) for point in points if first <= point < last})
    if not rungs:
        raise keys["max_iter"].refusal(
            f"this leaves no rung from report {first} on, so no trial could be stopped. "
            "Raise it to the number of times that a whole trial reports the metric."
        )
    return tuple(rungs)
