"""Reads the values that trials are given, which must survive msgpack, JSON and a command line."""

import json
import math
import re
from typing import Any

from hpctl.studyfile.node import BOOLEAN_WORDS, Node, parse_number, shorten
from hpd.protocol.spec import Choice, Constant

# How a search space is written for Optuna, Ray Tune, Hyperopt, Hydra, SciPy or NumPy.
_CODE = re.compile(
    r"lambda\b.*:|[\w.]*\b(?:suggest_\w+|q?(?:log_?)?(?:uniform|randint|normal)|randn|choice"
    r"|grid_search|sample_from|a?range|interval|(?:lin|log)space)\(.*\)$"
)
_SEPARATOR = re.compile(r"\s*(?:[,;]|\.\.+|\bto\b)\s*|\s+(?:-\s+)?")
_AS_TEXT = "To keep the text, write `!!str` before it in a YAML file."
_SEED = re.compile(r"(^|[._-])(seed|random_state)$", re.IGNORECASE)
#: A mapping with the keys of one of these is a search, unless it has keys of another kind.
_SEARCHES = ("min max", "low high", "distribution", "values", "formula", "when")
_BESIDES = ("log", "q", "step", "mu", "sigma", "probabilities", "value")
_SEARCH_KEYS = {*" ".join(_SEARCHES).split(), *_BESIDES}


def as_yaml(value: Any) -> str:
    """For a message."""
    return shorten(json.dumps(value, ensure_ascii=False))


def check_seed(node: Node, name: str, values: list[Any]) -> None:
    if _SEED.search(name) and any(isinstance(each, float) for each in values):
        raise node.refusal(
            "a seed must be a whole number, and this gives floats. "
            "List whole `values`, or write `distribution: int_uniform`, or int() in a formula."
        )


def read_shorthand(node: Node) -> Constant:
    """Reads a bare value as a constant, and warns if a range or a choice was probably meant."""
    text = node.value[:1000] if isinstance(node.value, str) and not node.is_tagged else ""
    if _CODE.match(text):
        raise node.refusal(
            f"{node.shown()} is text, as no code in a study file is run. Write a choice as "
            "[16, 32], a range as {min: 1e-5, max: 1e-3, log: true}, or this text as {value: ...}."
        )
    parts = _SEPARATOR.split(text.strip("()[] "))
    if len(parts) > 1 and all(parse_number(part) is not None for part in parts):
        node.note(
            f"every trial gets the text {node.shown()}. For a choice write [a, b], for a range "
            "{min: a, max: b}, and for this very text {value: ...}. Decimals take a point."
        )
    return read_constant(node)


def read_constant(node: Node) -> Constant:
    _check_quoted([node])
    if _is_boolean_word(node):
        node.note(
            f"`{node.spelling}` is read as the boolean {node.value}. "
            f'Write "{node.spelling}" in quotes for the word.'
        )
    return Constant(_value(node))


def read_choice(node: Node, probabilities: Node | None = None) -> Choice | Constant:
    items = node.items("a list of at least one value, such as [16, 32]")
    _check_quoted(items)
    _check_no_range(items)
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


def _check_no_range(items: list[Node]) -> None:
    """Each item of a choice is passed as it is, so a range would never be searched."""
    # Inside [...], YAML cuts `range(1, 5)` at its comma.
    words = [x.text()[:1000] if isinstance(x.value, str | int | float) else "" for x in items]
    has_numbers = len(items) == 1 or any(isinstance(x.value, int | float) for x in items)
    for at, item in enumerate(items):
        if search := _search_in(item):
            raise search.refusal(
                "this would be passed as it is, and not searched. Give the range a parameter of "
                "its own, with `when` if it goes with one choice. For a mapping with just these "
                "keys, make a group: `{parameters: {min: [0, 1], max: 5}}`."
            )
        if not isinstance(item.value, str) or item.is_tagged:
            continue
        is_call = "(" in item.value and any(
            _CODE.match(", ".join(words[at : at + count])) for count in range(1, 5)
        )
        if is_call or (has_numbers and _is_a_span(words[at])):
            raise item.refusal(
                f"{item.shown()} is text, and no range. List each value, or write "
                f"`{{min: 1, max: 5}}` in place of the list. {_AS_TEXT}"
            )


def _search_in(node: Node) -> Node | None:
    match node.value:
        case dict(entries):
            keys = entries.keys()
            if keys <= _SEARCH_KEYS and any(keys >= set(each.split()) for each in _SEARCHES):
                return node
            return next(filter(None, map(_search_in, entries.values())), None)
        case list(items):
            return next(filter(None, map(_search_in, items)), None)
    return None


def _is_a_span(text: str) -> bool:
    match list(map(parse_number, re.split(r"\s*(?:\.\.+|\bto\b|(?<=\d)\s*-)\s*", text))):
        case [int() | float() as low, int() | float() as high]:
            return low < high
    return text in ("...", "\N{HORIZONTAL ELLIPSIS}")


def _check_quoted(items: list[Node]) -> None:
    """Catches a quoted boolean or number, unless other words beside it show that text is meant."""
    texts = {x.value: x for x in items if isinstance(x.value, str) and not x.is_tagged}
    if "False" in texts and texts.keys() <= {"True", "False", "None"}:
        # On a command line the boolean is spelled the same, so the text can only do harm.
        raise texts["False"].refusal(
            f"'False' is text, which Python takes for true. Write false, with no quotes. {_AS_TEXT}"
        )
    if texts and all(map(_looks_like_a_number, texts)):
        first = next(iter(texts.values()))
        first.note(f"{first.shown()} is text. For a number, leave the quotes out. {_AS_TEXT}")


def _looks_like_a_number(text: str) -> bool:
    """False for a number that needs its quotes, to keep a leading zero or for its size."""
    number = parse_number(text)
    return number is not None and abs(number) < 2**63 and not re.match(r"[-+]?0[^.]", text)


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
        item.spelling if among_words and _is_boolean_word(item) else _value(item) for item in items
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
        case str() if node.value.lower() in ("true", "false") and not node.is_tagged:
            node.note(
                f"{node.shown()} is text, and Python takes any such text for true, even 'False'. "
                f"For a boolean, write {node.value.lower()} without quotes."
            )
        case "None" if node.spelling:
            node.note("None is read as text. For Python's None, write null.")
    return node.value


def _is_boolean_word(node: Node) -> bool:
    return node.spelling is not None and node.spelling.lower() in BOOLEAN_WORDS
