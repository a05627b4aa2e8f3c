"""Reads the value of a declared key, by its type and its bounds."""

import operator
from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

from hpctl.studyfile.keys import Field, fields_of, read_keys
from hpctl.studyfile.node import Node
from hpctl.studyfile.spelling import one_of, squash
from hpd.protocol.spec import Key
from hpd.protocol.units import parse_duration, parse_size

_S = TypeVar("_S", bound=Struct)
#: The bound on integers and durations whose key sets none.
_LARGEST = 2**31


def build(block: type[_S], keys: Mapping[str, Node], /, **already_read: Any) -> _S:
    """The Struct that `keys` describe. The caller passes the fields that it has read itself."""
    values = {
        field.attribute: read_value(field, keys[name])
        for name, field in fields_of(block).items()
        if name in keys and field.attribute and field.attribute not in already_read
    }
    return block(**values, **already_read)


def read_value(field: Field, node: Node) -> Any:
    key = field.key
    if field.syntax == "word":
        return one_of(node, field.literals, key.words)
    words = {word: word for word in field.literals} | key.words
    if isinstance(node.value, str | bool) and (typed := squash(str(node.value))) in words:
        return words[typed]
    either = f"{', '.join(words)} or " if words else ""
    match field.syntax:
        case "text":
            return node.text()
        case "boolean":
            return node.boolean()
        case "integer":
            return _integer(key, node)
        case "number":
            return _number(key, node)
        case "numbers":
            items = node.items("a list of numbers, such as [0.8, 1.2]")
            return tuple(_number(key, item) for item in items)
        case "size":
            return node.quantity(parse_size, f"{either}a size with its unit, such as 6GiB")
        case "duration":
            return _duration(node, key.expected or f"{either}a duration, such as 45s, 90m or 1h30m")
    assert field.block, f"{field.name} has a syntax of its own, which the caller of build() reads"
    what = f"a mapping with keys such as {', '.join(fields_of(field.block))}"
    return build(field.block, read_keys(field.block, node, what))


def _integer(key: Key, node: Node) -> int:
    least = -_LARGEST if key.least is None else int(key.least)
    return node.integer(least, _LARGEST if key.most is None else int(key.most), key.expected)


def _number(key: Key, node: Node) -> float:
    limits = {"above": key.above, "at least": key.least, "at most": key.most}
    bounds = {name: bound for name, bound in limits.items() if bound is not None}
    rule = " and ".join(f"{name} {bound:,}" for name, bound in bounds.items())
    what = key.expected or (f"a number that is {rule}" if bounds else "a number, such as 0.5")
    value = float(node.number(what))
    holds = {"above": operator.gt, "at least": operator.ge, "at most": operator.le}
    if not all(holds[name](value, bound) for name, bound in bounds.items()):
        raise node.expected(what)
    return value


def _duration(node: Node, what: str) -> float:
    is_number = isinstance(node.value, int | float)
    seconds = float(node.number(what)) if is_number else node.quantity(parse_duration, what)
    if not 0 < seconds <= _LARGEST:
        raise node.expected(what)
    return seconds
