"""Finds the keys that a Struct declares with `Key`, and matches a file's entries to them."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from msgspec import Struct

from hpctl.studyfile.node import Node, add_entry
from hpctl.studyfile.spelling import nearest, squash
from hpd.protocol.spec import Checkpoints, Key, Objective, Pbt, Resources, StudySpec

#: W&B's keys that mean nothing here, and the pointer to the schema.
IGNORED = ("entity", "project", "controller", "job", "image_uri", "apiVersion", "kind", "$schema")
_MAIN_KEYS = ("run_cap", "metric", "parameters", "command", "program", "pbt", "checkpoints")
_MAX_UNKNOWN = 200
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

    name: str  # as a file spells it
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
                field = _field(attribute, declared, key, is_stored)
                fields[field.name] = field
    return fields


def _field(attribute: str, declared: Any, key: Key, is_stored: bool) -> Field:
    parts = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    literals = tuple(word for x in parts if get_origin(x) is Literal for word in get_args(x))
    main = next((x for x in parts if x is not NoneType and get_origin(x) is not Literal), None)
    item = get_args(main)[0] if get_origin(main) is list else main
    block = item if hasattr(item, "__struct_fields__") and fields_of(item) else None
    syntax = key.syntax or ("block" if block else _SYNTAX_OF_TYPE[main])
    name = key.name or attribute
    return Field(name, key, syntax, attribute if is_stored else "", literals, block)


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


def nested_fields() -> list[tuple[Field, Field]]:
    """Each key that is nested under one of a study's own, after that one."""
    blocks = [(outer, outer.block) for outer in fields_of(StudySpec).values() if outer.block]
    return [(outer, inner) for outer, block in blocks for inner in fields_of(block).values()]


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
    for outer, inner in nested_fields():
        others = set(inner.key.misplaced.split())
        is_likely_here = block is StudySpec or (block, outer.block) == (Pbt, Checkpoints)
        if is_likely_here and inner.name in others:
            hints[inner.name] = f"`{inner.name}` belongs under `{outer.name}`."
        if block is StudySpec:
            names[f"{outer.name}.{inner.name}"] = list(others - {inner.name})
    synonyms = {squash(other): name for name, others in names.items() for other in others}
    return synonyms, hints | {name: f"Did you mean `{name}`?" for name in own}
