"""Reads the keys that a Struct declares with `Key`, by their names, types and bounds."""

import json
import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from msgspec import Struct

from hpctl.studyfile.node import Node, add_entry
from hpctl.studyfile.spelling import nearest, one_of, squash
from hpd.protocol.spec import Checkpoints, Key, Objective, Pbt, Resources, StudySpec
from hpd.protocol.units import parse_duration, parse_size

_S = TypeVar("_S", bound=Struct)
#: W&B's keys that mean nothing here, and the pointer to the schema.
IGNORED = ("entity", "project", "controller", "job", "image_uri", "apiVersion", "kind", "$schema")
_MAIN_KEYS = ("run_cap", "metric", "parameters", "command", "program", "pbt", "checkpoints")
_MAX_UNKNOWN = 200
_LARGEST = 2**31  # the bound on integers and durations whose key sets none
_SYNTAX_OF_TYPE: dict[object, str] = {
    int: "integer",
    float: "number",
    tuple[float, ...]: "numbers",
    bool: "boolean",
    str: "text",
    None: "word",  # the type is a Literal alone
}


class Field(Struct, frozen=True):
    """A declared key, with what its type says about it."""

    key: Key
    syntax: str
    attribute: str = ""  # of the Struct, or empty if the key is not stored
    literals: tuple[str, ...] = ()  # the words in its type, such as `auto`
    block: type[Struct] | None = None  # the Struct whose keys are nested under this one


@cache
def fields_of(block: type) -> dict[str, Field]:
    """The keys that `block` declares, by name and in order."""
    fields = {}
    for attribute, hint in get_type_hints(block, include_extras=True).items():
        is_stored = get_origin(hint) is not ClassVar
        match get_args(hint if is_stored else get_args(hint)[0]):
            case (declared, Key() as key):
                name = key.name or attribute
                fields[name] = _field(attribute if is_stored else "", declared, key)
    return fields


def _field(attribute: str, declared: Any, key: Key) -> Field:
    parts = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    literals = tuple(word for x in parts if get_origin(x) is Literal for word in get_args(x))
    main = next((x for x in parts if x is not NoneType and get_origin(x) is not Literal), None)
    item = get_args(main)[0] if get_origin(main) is list else main
    block = item if hasattr(item, "__struct_fields__") and fields_of(item) else None
    syntax = key.syntax or ("block" if block else _SYNTAX_OF_TYPE[main])
    return Field(key, syntax, attribute, literals, block)


def default_text(block: type, field: Field) -> str:
    """The key's default in Markdown, or nothing if it is simply to have none."""
    defaults = getattr(block, "__struct_defaults__", ())
    names = getattr(block, "__struct_fields__", ())
    default = dict(zip(names[::-1], defaults[::-1], strict=False)).get(field.attribute)
    if field.key.default or not isinstance(default, str | int | float | tuple):
        return field.key.default
    return f"`{json.dumps(default).removesuffix('.0')}`".replace('"', "")


def plain_text(markdown: str) -> str:
    """Drops the targets of links, which lead nowhere outside the docs."""
    return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", markdown)


def blocks() -> dict[str, type[Struct]]:
    """Each of a study's keys that has keys under it, with the Struct that declares those."""
    return {name: field.block for name, field in fields_of(StudySpec).items() if field.block}


def read_keys(
    block: type, node: Node, what: str, *, keep_empty: Collection[str] = ()
) -> dict[str, Node]:
    """The entries that `block` declares, by their proper names. An empty one is left out."""
    known = {squash(name): name for name in fields_of(block)}
    found: dict[str, Node] = {}
    for typed, child in node.entries(what).items():
        if name := known.get(squash(typed)):
            add_entry(found, name, child)
        elif block is not StudySpec or squash(typed) not in map(squash, IGNORED):
            _refuse_or_ignore(block, typed, child, known)
    return {name: x for name, x in found.items() if x.value is not None or name in keep_empty}


def _refuse_or_ignore(block: type, typed: str, node: Node, known: Mapping[str, str]) -> None:
    """An unknown key is refused if a known one was probably meant."""
    if (head := re.match(r"(\w+)\s*[:=]", typed)) and squash(head[1]) in known:
        raise node.refusal(f"unknown key. Write `{head[1]}: ` with a space after the colon.")
    synonyms, hints = _suggestions(block)
    if meant := synonyms.get(squash(typed)):
        raise node.refusal(f"unknown key. Did you mean `{meant}`?")
    if guess := nearest(typed, hints):
        raise node.refusal(f"unknown key. {hints[guess]}")
    node.place.source.ignored.append((typed, node))
    if len(node.place.source.ignored) > _MAX_UNKNOWN:
        raise node.refusal(
            f"more than {_MAX_UNKNOWN} keys are unknown. Check that this is a study file."
        )
    node.note("unknown key, ignored.")


@cache
def _suggestions(block: type) -> tuple[dict[str, str], dict[str, str]]:
    """The key that each of other tools' names means, and a hint for each key that may be meant."""
    own = fields_of(block)
    names = {name: f"{x.key.synonyms} {x.key.misplaced}".split() for name, x in own.items()}
    # Other tools have a `seed` or a `method` in the other blocks, so those get only a note.
    top = fields_of(StudySpec) if block in (Objective, Resources) else _MAIN_KEYS
    hints = {x: f"`{x}` belongs at the top level." for x in top if issubclass(block, Struct)}
    for outer, inner in blocks().items():
        is_likely_here = block is StudySpec or (block, inner) == (Pbt, Checkpoints)
        for name, field in fields_of(inner).items():
            others = set(field.key.misplaced.split())
            if is_likely_here and name in others:
                hints[name] = f"`{name}` belongs under `{outer}`."
            if block is StudySpec:
                names[f"{outer}.{name}"] = list(others - {name})
    synonyms = {squash(other): name for name, others in names.items() for other in others}
    return synonyms, hints | {name: f"Did you mean `{name}`?" for name in own}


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
            least = -_LARGEST if key.least is None else key.least
            most = _LARGEST if key.most is None else key.most
            return node.integer(int(least), int(most), key.expected)
        case "number":
            return _number(key, node)
        case "numbers":
            items = node.items("a list of numbers, such as [0.8, 1.2]")
            return tuple(_number(key, item) for item in items)
        case "size":
            return _size(node, f"{either}a size with its unit, such as 6GiB")
        case "duration":
            return _duration(node, key.expected or f"{either}a duration, such as 45s, 90m or 1h30m")
    assert field.block, f"the caller of build() reads the syntax {field.syntax}"
    what = f"a mapping with keys such as {', '.join(fields_of(field.block))}"
    return build(field.block, read_keys(field.block, node, what))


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


def _size(node: Node, what: str) -> int:
    with suppress(ValueError):
        return parse_size(node.text(what))
    raise node.expected(what)


def _duration(node: Node, what: str) -> float:
    with suppress(ValueError):
        is_number = isinstance(node.value, int | float)
        seconds = float(node.number(what)) if is_number else parse_duration(node.text(what))
        if 0 < seconds <= _LARGEST:
            return seconds
    raise node.expected(what)
