"""Sets one value in the text of a YAML file, and leaves all other text as it is."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import yaml
from msgspec import Struct

KeyPath = tuple[str | int, ...]

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
MAX_DEPTH = 64
_STANDARD = "tag:yaml.org,2002:"
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+")
#: A plain scalar that is anything else is text to every loader, and so may be put in quotes.
_MAY_NOT_BE_TEXT = re.compile(r"<<|~|[-+]?[\w.]([\w.:+ -]*[\w.])?")
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_NUMBER_OR_TRUTH = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false|True|False")


class _BareKey(str):
    """A key that is a number or a truth value, and so has no quotes. Names know it by its text."""


class Node(Struct, eq=False):
    event: Any  # its first
    start: int  # with its anchor and tag
    end: int
    children: "list[Node]" = []  # a mapping's are its keys and values in turn
    target: "Node | None" = None  # of an alias
    aliases: "list[Node]" = []
    key: "Node | None" = None  # whose value it is

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent)

    @property
    def is_list(self) -> bool:
        return isinstance(self.event, yaml.SequenceStartEvent)

    def entries(self) -> "dict[str, Node]":
        """A mapping's values, with those that it merges."""
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(self.children[::2], self.children[1::2], strict=True):
            event = (key.target or key).event
            if not isinstance(event, yaml.ScalarEvent):
                continue
            if event.value == "<<" and not event.style:
                source = value.target or value
                for part in source.children if source.is_list else [source]:
                    part = part.target or part
                    merged = (_entries(part) if part.is_mapping else {}) | merged
            elif isinstance(_scalar(key.target or key), int | float):
                own[_BareKey(event.value)] = value
            else:
                own[event.value] = value
        return merged | own

    def descendants(self) -> "Iterator[Node]":
        for child in self.children:
            yield child
            yield from child.descendants()


_entries = lru_cache(maxsize=1024)(Node.entries)  # merges of merges would take exponential time


@lru_cache(maxsize=4)
def parse(text: str) -> Node | None:
    """Returns None if there are only comments."""
    if text.lstrip().startswith(("{", "[")):
        text = text.replace("\t", " ")  # JSON may be indented with them
    anchors: dict[str, Node] = {}
    unfinished = [top := Node(None, 0, 0)]
    for event in yaml.parse(text, _PARSER):
        assert event.start_mark
        assert event.end_mark
        if isinstance(event, yaml.CollectionEndEvent):
            node = unfinished.pop()
            # The parser ends a block where the next thing starts, beyond any comments.
            node.end = event.end_mark.index if node.event.flow_style else node.children[-1].end
        elif isinstance(event, yaml.NodeEvent):
            node, parent = Node(event, event.start_mark.index, event.end_mark.index), unfinished[-1]
            if parent.is_mapping and len(parent.children) % 2:
                node.key = parent.children[-1]
            parent.children.append(node)
            if isinstance(event, yaml.AliasEvent):
                node.target = anchors.get(event.anchor or "")
                if node.target is None or node.target in unfinished:
                    raise ValueError(f"*{event.anchor} refers to no finished anchor above it")
                node.target.aliases.append(node)
            elif event.anchor:
                anchors[event.anchor] = node
            if isinstance(event, yaml.CollectionStartEvent):
                unfinished.append(node)
            if len(unfinished) > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    documents = [x for x in top.children if x.start < x.end]
    if documents[1:]:
        raise ValueError("it holds several documents, between `---` lines")
    return documents[0] if documents else None


def load(text: str, keeps_nodes: bool = False) -> Any:
    """The file's content, in which an alias is the same object as its anchor. With `keeps_nodes`,
    a scalar is given as its Node."""
    known: dict[Node, Any] = {}

    def value(node: Node) -> Any:
        if (node := node.target or node) not in known:
            if node.is_mapping:
                known[node] = {key: value(x) for key, x in _entries(node).items()}
            elif node.is_list:
                known[node] = list(map(value, node.children))
            else:
                known[node] = node if keeps_nodes else _scalar(node)
        return known[node]

    root = parse(text)
    return value(root) if root else {}


def with_value(text: str, keys: KeyPath, value: Any) -> str:
    """Keys that are missing are added. An alias of the very value follows it, as that is what it
    is for, while an alias of a mapping or list around the value keeps what it had."""
    old, typed = load(text), list[str | int]()
    for key in keys:
        typed.append(key if isinstance(key, int) else _typed_key(key, old))
        old = _inside(old, key)
    return _with_value(text, tuple(typed), _with_typed_keys(value, old))


def _typed_key(key: str, old: Any) -> str:
    """A parameter's keys arrive as text. `0` is a number, unless the mapping has it, or else
    others like it, in quotes."""
    known: list[str] = list(old) if isinstance(old, dict) else []
    if key in known:
        return known[known.index(key)]
    is_quoted = any(type(x) is str and _NUMBER_OR_TRUTH.fullmatch(x) for x in known)
    return _BareKey(key) if _NUMBER_OR_TRUTH.fullmatch(key) and not is_quoted else key


def _with_typed_keys(value: Any, old: Any) -> Any:
    if isinstance(value, dict):
        items = ((str(key), x) for key, x in value.items())
        return {_typed_key(key, old): _with_typed_keys(x, _inside(old, key)) for key, x in items}
    if isinstance(value, list):
        return [_with_typed_keys(x, _inside(old, at)) for at, x in enumerate(value)]
    return value


def _inside(old: Any, key: str | int) -> Any:
    """What the file has there. A list's last item stands for any further ones."""
    if old and isinstance(old, list) and isinstance(key, int):
        return old[min(key, len(old) - 1)]
    return old.get(key) if isinstance(old, dict) else None


def _with_value(text: str, keys: KeyPath, value: Any) -> str:
    node = parse(text)
    if node is None:
        return f"{text}\n{entry(keys, value)}\n"
    for depth, key in enumerate(keys):
        if not (node.target or node.is_mapping or node.is_list):  # it is null
            return _replaced(text, node, literal(nested(keys[depth:], value)))
        if shared := [node] if node.target else node.aliases:
            return _with_value(_expanded(text, shared), keys, value)
        child = node.children[key] if isinstance(key, int) else _entries(node).get(key)
        if child is None or (child not in node.children and depth == len(keys) - 1):
            return _added(text, node, entry(keys[depth:], value))
        if child not in node.children:  # it is merged, and the mapping needs one of its own
            return _with_value(_added(text, node, f"{_key(key)}: {_flow(child)}"), keys, value)
        node = child
    if shared := [x for inner in node.descendants() for x in inner.aliases if x.start >= node.end]:
        return _with_value(_expanded(text, shared), keys, value)
    is_alike = isinstance(value, dict) if node.is_mapping else node.is_list and type(value) is list
    anchor = f"&{node.event.anchor} " if node.aliases else ""
    return _replaced(text, node, anchor + (_tag(node) if is_alike else "") + literal(value))


def nested(keys: KeyPath, value: Any) -> Any:
    return {keys[0]: nested(keys[1:], value)} if keys else value


def _scalar(node: Node) -> Any:
    text, tag = node.event.value, node.event.tag or ""
    if tag.removeprefix(_STANDARD) not in ("", "int", "float", "bool", "null", "str"):
        return _tag(node) + text
    if tag.endswith("str") or (node.event.style and not tag):
        return text
    return _plain(text)


@lru_cache(maxsize=4096)
def _plain(text: str) -> Any:
    if _FLOAT.fullmatch(text):
        return float(text.replace("_", ""))
    with suppress(ValueError, yaml.YAMLError):
        if re.fullmatch(r"[\w.+~-]*", text) and isinstance(
            value := yaml.safe_load(text), int | float | None
        ):
            return value
    return text


def literal(value: Any) -> str:
    """Text that JSON, YAML 1.1 and YAML 1.2 all read as the value."""
    match value:
        case _BareKey():
            return value
        case dict():
            entries = (f"{_key(key)}: {literal(x)}" for key, x in value.items())
            return f"{{{', '.join(entries)}}}"
        case list() | tuple():
            return f"[{', '.join(map(literal, value))}]"
        case float():
            return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))  # YAML 1.1 needs the point
    text = json.dumps(value, ensure_ascii=False)
    return _NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _key(key: str | int) -> str:
    return literal(key if isinstance(key, str) else str(key))


def entry(keys: KeyPath, value: Any) -> str:
    return f"{_key(keys[0])}: {literal(nested(keys[1:], value))}"


def _tag(node: Node) -> str:
    tag = node.event.tag
    if not tag:
        return ""
    return f"{tag} " if tag.startswith("!") else f"!<{tag}> "


def _flow(node: Node) -> str:
    """The node on one line, which fits at any indentation."""
    if node.target:
        return f"*{node.event.anchor} "
    parts = list(map(_flow, node.children))
    if node.is_mapping:
        entries = (f"{key}: {value}" for key, value in zip(parts[::2], parts[1::2], strict=True))
        return f"{_tag(node)}{{{', '.join(entries)}}}"
    if node.is_list:
        return f"{_tag(node)}[{', '.join(parts)}]"
    text = node.event.value
    if not (text or node.event.style or node.event.tag):
        return "null"
    is_plain = not node.event.style and _MAY_NOT_BE_TEXT.fullmatch(text)
    return _tag(node) + (text if is_plain else literal(text))


def _expanded(text: str, aliases: list[Node]) -> str:
    for alias in sorted(aliases, key=lambda x: -x.start):
        assert alias.target
        text = text[: alias.start] + _flow(alias.target) + text[alias.end :]
    return text


def _replaced(text: str, node: Node, new: str) -> str:
    start = node.start
    if node.key:  # the old value may begin on a line of its own, with no indentation
        colon = re.compile(r"\s*:").match(text, node.key.end)
        start, new = (colon.end(), f" {new}") if colon else (node.key.end, f": {new}")
    elif text[start - 1] == "-":
        new = f" {new}"
    end = max(start, len(text[: node.end].rstrip()))  # a block of text takes in its line's end
    return text[:start] + new + text[end:]


def _added(text: str, mapping: Node, entry: str) -> str:
    if mapping.event.flow_style:
        if text[mapping.event.end_mark.index - 1] != "{":  # a lone pair in a list, as in [a: 1]
            return f"{text[: mapping.start]}{_flow(mapping)[:-1]}, {entry}}}{text[mapping.end :]}"
        at = mapping.children[-1].end if mapping.children else mapping.end - 1
        return text[:at] + ", " * bool(mapping.children) + entry + text[at:]
    newline = "\r\n" if "\r\n" in text else "\n"
    indent: str = " " * mapping.children[0].event.start_mark.column
    if at := text.find("\n", mapping.end - 1) + 1:
        return text[:at] + indent + entry + newline + text[at:]
    if getattr([*mapping.descendants()][-1].event, "style", "") not in ("|", ">"):
        return text + newline + indent + entry
    at = mapping.children[-2].start  # a line's end would become part of that block of text
    return text[:at] + entry + newline + indent + text[at:]
