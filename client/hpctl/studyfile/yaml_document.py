"""Builds nodes from PyYAML's events.

Its own loaders read `1e-5` as text, `010` as 8 and `1:30` as 90, let a repeated key overwrite the
first, and forget line numbers, so only its parser is used.
"""

import math
import re
from collections.abc import Iterator

import yaml

from hpctl.studyfile.node import BOOLEAN_WORDS, Node, Place, add_entry, parse_number, shorten
from hpd.protocol.errors import Refusal

MAX_EXPANDED = 4 * 2**20

_WORDS: dict[str, bool | float | None] = {
    **BOOLEAN_WORDS,
    **dict.fromkeys(("", "~", "null")),
    "true": True,
    "false": False,
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}
_STANDARD = "tag:yaml.org,2002:"
_TYPED_TAGS = {_STANDARD + name for name in ("int", "float", "bool", "null")}
_TAGS = {None, "!", *_TYPED_TAGS, *(_STANDARD + name for name in ("str", "seq", "map"))}


def read_yaml(text: str, place: Place) -> Node:
    parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        events = _without_aliases(yaml.parse(text, parser), place)
        found = Node(place, None)
        for event in events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            document = _build(event, events, place)
            if found.value is None:
                found = document
            elif document.value is not None:
                raise place.at(_line(event)).refusal(
                    "a second YAML document starts here. Remove the `---`, or give each study "
                    "its own file."
                )
    except (yaml.YAMLError, UnicodeError) as error:
        raise _syntax_refusal(error, text, place) from None
    return found


def _without_aliases(events: Iterator[yaml.Event], place: Place) -> Iterator[yaml.Event]:
    """Replays an anchor's events for each alias, so that repeats count towards the limits."""
    seen: list[yaml.Event] = []
    anchors: dict[str | None, slice] = {}
    unfinished: list[tuple[str | None, int]] = []
    size = 0
    for event in events:
        batch = [event]
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise place.at(_line(event)).refusal(
                    f"`*{event.anchor}` refers to no finished `&{event.anchor}` above it. "
                    "Define that anchor first, or put text that starts with * in quotes."
                )
            batch = seen[anchors[event.anchor]]
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = slice(len(seen), len(seen) + 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, len(seen)))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unfinished.pop()
            anchors[anchor] = slice(start, len(seen) + 1)
        size += sum(len(each.value) for each in batch if isinstance(each, yaml.ScalarEvent))
        if size > MAX_EXPANDED:
            raise place.at(_line(event)).refusal(
                "aliases expand this file to more than 4 MiB. Repeat less."
            )
        seen += batch
        yield from batch


def _build(event: yaml.Event, events: Iterator[yaml.Event], place: Place) -> Node:
    if (tag := getattr(event, "tag", None)) not in _TAGS:
        raise place.at(_line(event)).refusal(
            f"the YAML tag {shorten(repr(str(tag).replace(_STANDARD, '!!')))} is not supported. "
            "Write a plain value, or put text that starts with ! in quotes."
        )
    if isinstance(event, yaml.ScalarEvent):
        return _scalar(event, place)
    if isinstance(event, yaml.MappingStartEvent):
        return Node(place, _mapping(events, place))
    items: list[Node] = []
    while not isinstance(event := next(events), yaml.SequenceEndEvent):
        items.append(_build(event, events, place.child(len(items), _line(event))))
    return Node(place, items)


def _mapping(events: Iterator[yaml.Event], place: Place) -> dict[str, Node]:
    entries: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    while not isinstance(key := next(events), yaml.MappingEndEvent):
        if not isinstance(key, yaml.ScalarEvent):
            raise place.at(_line(key)).refusal(
                "a key must be text, not a list or a mapping. Put it in quotes."
            )
        node = _build(next(events), events, place.child(key.value, _line(key)))
        is_merge = key.value == "<<" and not key.style
        if not is_merge:
            add_entry(entries, key.value, node)
            continue
        for part in node.value if isinstance(node.value, list) else [node]:
            for name, entry in part.entries("the alias of a mapping, as in `<<: *base`").items():
                merged.setdefault(name, entry)
    return merged | entries


def _scalar(event: yaml.ScalarEvent, place: Place) -> Node:
    text = event.value
    place.check_text(text)
    is_quoted_or_tagged = event.style or event.tag
    if is_quoted_or_tagged and event.tag not in _TYPED_TAGS:
        return Node(place, text, is_tagged=event.tag is not None)
    if text.lower() in _WORDS:
        return Node(place, _WORDS[text.lower()], text)
    number = parse_number(text)
    if number is not None and event.tag == _STANDARD + "float":
        number = float(number)
    return Node(place, text if number is None else number, text)


def _line(event: yaml.Event) -> int | None:
    return event.start_mark.line + 1 if event.start_mark else None


def _syntax_refusal(error: Exception, text: str, place: Place) -> Refusal:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        found = re.search(r"[\0-\x08\x0b-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]", text)
        if not found:
            return place.refusal("this is not valid YAML. Check its tags and escapes.")
        return place.at(text.count("\n", 0, found.start()) + 1).refusal(
            f"YAML does not allow the character {found[0]!r}. Remove it."
        )
    number = min(error.problem_mark.line + 1, text.rstrip().count("\n") + 1)
    line = text.split("\n")[number - 1]
    cause = error.problem or ""
    if "nesting depth" in cause:  # the scanner reads ahead, so it can meet its own limit first
        return place.at(number).too_deep()
    if error.context and error.context_mark and error.context_mark.line + 1 < number:
        cause = f"{cause}, {error.context} that starts on line {error.context_mark.line + 1}"
    if re.match(r" *\t", line):
        remedy = "Indent with spaces, not tabs."
    elif "${" in line and "flow" in (error.context or ""):
        remedy = 'Inside [...], put a macro in quotes: "${args}".'
    elif "escape" in cause:
        remedy = "Put text with backslashes in single quotes."
    else:
        remedy = "Check the indentation and brackets, and put text that holds `: ` in quotes."
    return place.at(number).refusal(f"this is not valid YAML: {cause}. {remedy}")
