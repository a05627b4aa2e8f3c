"""Defines Node: one value of a study file, with the place where it was written."""

import math
import re
from typing import TypeAlias

from msgspec import Struct

from hpd.protocol.errors import Refusal

KeyPath: TypeAlias = tuple[str | int, ...]

MAX_DEPTH = 32
MAX_ITEMS = 100_000
MAX_NAME = 200
#: Samplers compute in floats, which hold every integer up to this one.
MAX_INTEGER = 2**53
#: Linux takes 128 KiB in one argument or variable; this leaves room for what surrounds a value.
MAX_ARGUMENT = 100_000
#: Booleans in YAML 1.1, which Weights & Biases reads, and plain words in YAML 1.2.
BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}

_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_PREFIXED = re.compile(r"[-+]?0(?:x[0-9a-fA-F]+|o[0-7]+|b[01]+)")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_IN_ARGUMENTS = re.compile(r"[\0\ud800-\udfff]")


def parse_number(text: str) -> int | float | None:
    """The number that a person means by `text`: `1e-5` is one, and `010` is ten."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if _INTEGER.fullmatch(text):
        return int(text) if len(text) < 300 else math.inf  # int() raises on very long input
    if _PREFIXED.fullmatch(text):
        return int(text, 0) if len(text) < 200 else math.inf
    return float(text) if _FLOAT.fullmatch(text) else None


def shorten(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


class Source(Struct):
    """The file being read, and what has been found in it so far."""

    name: str
    notes: dict[str, int] = {}  # each note's line
    items: int = 0
    ignored: "list[tuple[str, Node]]" = []  # unknown keys, with their values


class Place(Struct, frozen=True):
    """The file, line and key that a message is about."""

    source: Source
    line: int | None = None
    path: str = ""
    depth: int = 0

    def refusal(self, text: str) -> Refusal:
        return Refusal(self._message(text))

    def note(self, text: str) -> None:
        self.source.notes[self._message(text)] = self.line or 0

    def too_deep(self) -> Refusal:
        return self.refusal(f"this is nested more than {MAX_DEPTH} levels deep. Flatten it.")

    def at(self, line: int | None) -> "Place":
        return Place(self.source, line, self.path, self.depth)

    def child(self, key: str | int, line: int | None) -> "Place":
        """Every reader descends through here, so the limits hold for every format."""
        self.source.items += 1
        if self.source.items > MAX_ITEMS:
            raise Place(self.source, line).refusal(
                f"the file holds more than {MAX_ITEMS:,} items, counting what aliases repeat. "
                "Give a range with `min` and `max` instead of listing its values."
            )
        if self.depth >= MAX_DEPTH:
            raise Place(self.source, line).too_deep()
        if isinstance(key, int):
            path = f"{self.path}[{key}]"
        else:
            self.at(line).check_text(key)
            label = shorten(key if key.isprintable() and key else repr(key))
            path = f"{self.path}.{label}" if self.path else label
        return Place(self.source, line, path, self.depth + 1)

    def check_text(self, text: str) -> None:
        if found := _NOT_IN_ARGUMENTS.search(text):
            raise self.refusal(
                f"the character {found[0]!r} cannot be passed to a program. Remove it."
            )

    def _message(self, text: str) -> str:
        file = f"{self.source.name}:{self.line}" if self.line else self.source.name
        return f"{file}: {self.path}: {text}" if self.path else f"{file}: {text}"


class Node(Struct, frozen=True):
    place: Place
    value: "bool | int | float | str | list[Node] | dict[str, Node] | None"
    spelling: str | None = None  # of an unquoted YAML scalar: `1.10` and `no` may be meant as text
    is_tagged: bool = False  # as `!!str`, which leaves no doubt that text is meant

    def refusal(self, text: str) -> Refusal:
        return self.place.refusal(text)

    def note(self, text: str) -> None:
        self.place.note(text)

    def expected(self, what: str) -> Refusal:
        return self.refusal(f"found {self.shown()}. Write {what}.")

    def shown(self) -> str:
        match self.value:
            case dict():
                return "a mapping"
            case list():
                return "a list" if self.value else "an empty list"
            case None:
                return "nothing"
            case str():
                return shorten(repr(self.value))
        return shorten(self.text())

    def text(self, what: str = "text") -> str:
        if self.value is None or isinstance(self.value, list | dict):
            raise self.expected(what)
        if self.spelling is not None:
            return self.spelling
        return str(self.value).lower() if isinstance(self.value, bool) else str(self.value)

    def number(self, what: str = "a number, such as 3, 0.5 or 1e-5") -> int | float:
        """An int only if it was written as one."""
        value = parse_number(self.value.strip()) if isinstance(self.value, str) else self.value
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.expected(what)
        if not abs(value) <= 1e300:  # NaN fails this too
            raise self.expected("a finite number between -1e300 and 1e300")
        return value

    def positive(self) -> int | float:
        what = "a number above 0"
        if (value := self.number(what)) <= 0:
            raise self.expected(what)
        return value

    def integer(self, low: int = -MAX_INTEGER, high: int = MAX_INTEGER, what: str = "") -> int:
        number = parse_number(self.value.strip()) if isinstance(self.value, str) else self.value
        is_fraction = isinstance(number, float) and math.isfinite(number) and number % 1 != 0
        if number is None or is_fraction:
            what = what or "a whole number"
            raise self.refusal(f"{self.shown()} is not a valid integer. Write {what}.")
        value = self.number(what or "a whole number")
        if not low <= value <= high:
            bound = f"at least {low}" if value < low else f"at most {high}"
            raise self.expected(what or f"a whole number of {bound}")
        return int(value)

    def boolean(self) -> bool:
        words = BOOLEAN_WORDS | {"true": True, "false": False, "1": True, "0": False}
        word = self.text("true or false").strip().lower()
        if word not in words:
            raise self.expected("true or false")
        return words[word]

    def items(self, what: str) -> "list[Node]":
        if not isinstance(self.value, list) or not self.value:
            raise self.expected(what)
        return self.value

    def entries(self, what: str) -> "dict[str, Node]":
        if isinstance(self.value, dict):
            return self.value
        # YAML takes `a:1` and `a = 1` for text.
        if isinstance(self.value, str) and re.match(r"\s*\w+(:\S|\s*=)", self.value):
            what += ", each as `key: value` with a space after the colon"
        raise self.expected(what)


def add_entry(entries: dict[str, Node], key: str, node: Node) -> None:
    if key in entries:
        line = entries[key].place.line
        first = f", first on line {line}" if line else ""
        raise node.refusal(f"this key is given twice{first}. Remove one.")
    entries[key] = node
