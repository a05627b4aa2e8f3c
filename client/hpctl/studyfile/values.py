"""Reads the values that trials are given, which must survive msgpack, JSON and a command line."""

import json
import math
from typing import Any

from hpctl.studyfile.node import SWITCH_WORDS, Node
from hpd.protocol.spec import Choice, Constant


def read_constant(node: Node) -> Constant:
    if _is_switch_word(node):
        node.note(
            f"`{node.spelling}` is read as the boolean {node.value}. "
            f'Write "{node.spelling}" in quotes for the word.'
        )
    return Constant(_value(node))


def read_choice(node: Node, probabilities: Node | None = None) -> Choice | Constant:
    items = node.items("a list of at least one value, such as [16, 32]")
    weights = _weights(probabilities, len(items)) if probabilities else [1.0] * len(items)
    # Compared as JSON, because Python holds True, 1 and 1.0 equal and programs do not.
    values: dict[str, Any] = {}
    totals: dict[str, float] = {}
    for item, value, weight in zip(items, _values(items), weights, strict=True):
        key = json.dumps(value, sort_keys=True)
        if key in values:
            node.note(f"{item.shown()} is listed more than once, and is kept once.")
        if weight:
            values.setdefault(key, value)
            totals[key] = totals.get(key, 0.0) + weight
    if len(values) == 1:
        return Constant(*values.values())
    return Choice(list(values.values()), list(totals.values()) if probabilities else None)


def _weights(node: Node, count: int) -> list[float]:
    items = node.items("a list with one probability for each value")
    if len(items) != count:
        raise node.refusal(f"there are {len(items)} for {count} values. Give one for each value.")
    weights = [float(item.number()) for item in items]
    if min(weights) < 0 or max(weights) == 0:
        raise node.refusal("none may be negative, and one must be above 0. Make them add up to 1.")
    total = sum(weights)
    if math.isclose(total, 1):
        return weights
    if abs(total - 1) > 0.02:
        node.note(f"these add up to {total:g}, and are scaled to add up to 1.")
    return [weight / total for weight in weights]


def _values(items: list[Node]) -> list[Any]:
    """In `[no, epoch]` the first is a word, and in `[yes, no]` both are booleans."""
    among_words = any(isinstance(item.value, str) for item in items)
    return [
        item.spelling if among_words and _is_switch_word(item) else _value(item) for item in items
    ]


def _value(node: Node) -> Any:
    match node.value:
        case list():
            return _values(node.value)
        case dict():
            return {key: _value(child) for key, child in node.value.items()}
        case int() if not -(2**63) <= node.value < 2**63:
            raise node.refusal(
                f"{node.shown()} does not fit in 64 bits. Put it in quotes to pass it as text."
            )
        case float() if not math.isfinite(node.value):
            raise node.refusal(
                f"{node.shown()} is not a finite number. Put it in quotes to pass it as text."
            )
        case str() if node.value.lower() in ("true", "false"):
            node.note(
                f"{node.shown()} is text, and Python takes any such text for true, even 'False'. "
                f"For a boolean, write {node.value.lower()} without quotes."
            )
        case "None" if node.spelling:
            node.note("None is read as text. For Python's None, write null.")
    return node.value


def _is_switch_word(node: Node) -> bool:
    return node.spelling is not None and node.spelling.lower() in SWITCH_WORDS
