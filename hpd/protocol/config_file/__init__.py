"""Reads a script's YAML, JSON or TOML file by dotted name, and writes a trial's copy of it.

The copy differs only in the text of the values that are set. Loading and dumping the file would
change what the rest means, as loaders disagree on `1e-5`, `no`, dates and tags.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from hpd.protocol import params
from hpd.protocol.config_file import json_text, yaml_text
from hpd.protocol.config_file.yaml_text import KeyPath
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Parameter
from hpd.trial.files.unwrapped import read_small

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MAX_BYTES = 2**18
_MAX_ITEMS = 100_000


class ConfigFile:
    """Raises Refusal for anything wrong with the file, or with a name."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.content = name, content
        self._suffix = os.path.splitext(name)[1].lower()
        self._encoding = json.detect_encoding(content)  # YAML has the same rule as JSON
        try:
            self._text = content.decode(self._encoding)
        except UnicodeDecodeError:
            raise Refusal(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
        self._places = self._read(self._text)

    @classmethod
    def read(cls, path: str) -> "ConfigFile":
        if not path.lower().endswith(SUFFIXES):
            raise Refusal(f"{path} is not a config file. Name one ending in {', '.join(SUFFIXES)}.")
        content = read_small(path, MAX_BYTES)
        if content is None:
            raise Refusal(
                f"{path} is not a readable file of up to {MAX_BYTES >> 10} KiB. Check the path, "
                "which is relative to where you submit."
            )
        return cls(path, content)

    def values(self) -> dict[str, Any]:
        """Every value by its dotted name, in the file's order, with the mappings and lists too."""
        return {dotted(keys): value for keys, value in self.places().items()}

    def leaves(self) -> dict[str, Any]:
        """The values that hold no others. A list's are named by index, as in `layers.0`.

        They are as people mean them, so `1e-5` is a float. One with a custom tag is its own text.
        """
        values = self.values().items()
        return {name: x for name, x in values if not (x and isinstance(x, dict | list))}

    def locate(self, path: Sequence[str]) -> KeyPath:
        """The keys that a parameter's name stands for. The last ones may have to be added."""
        return self._locate(self._places, path)

    def places(self) -> dict[KeyPath, Any]:
        return {keys: value for keys, value in self._places.items() if keys}

    def left_behind(self, keys: KeyPath) -> list[KeyPath]:
        """The places that an alias of a mapping gives this value, and that would not follow it."""
        if self._suffix in (".toml", ".json") or keys not in self._places:
            return []
        nodes = dict(_walk(yaml_text.load(self._text, keeps_nodes=True), ()))
        source, *others = (x for x, node in nodes.items() if node is nodes[keys])
        if source != keys or not others:
            return []
        after = self._read(yaml_text.with_value(self._text, keys, "\0"))
        return [x for x in others if after.get(x) != "\0"]

    def with_values(self, values: Mapping[tuple[str, ...], Any]) -> bytes:
        text = self._text
        # A mapping goes in before a value that is set inside it.
        inner = sorted((x for x in values if _is_inside(x, values)), key=lambda x: len(_parts(x)))
        for path in [*(x for x in values if x not in inner), *inner]:
            keys = self._locate(self._read(text) if path in inner else self._places, path)
            setters = {".toml": _set_in_toml, ".json": json_text.with_value}
            text = setters.get(self._suffix, yaml_text.with_value)(text, keys, values[path])
        return text.encode(self._encoding)

    def for_trial(self, parameters: Sequence[Parameter], given: Mapping[str, Any]) -> bytes:
        """A group sets only its own keys, while a mapping that is one value replaces all."""
        return self.with_values(dict(params.leaves(given, whole={x.path for x in parameters})))

    def _read(self, text: str) -> dict[KeyPath, Any]:
        places: dict[KeyPath, Any] = {}
        try:
            read = {".toml": tomllib.loads, ".json": json.loads}.get(self._suffix, yaml_text.load)
            for path, value in _walk(read(text), ()):
                places[path] = value
                if len(places) > _MAX_ITEMS:
                    raise ValueError(f"its aliases repeat more than {_MAX_ITEMS:,} items")
                if len(path) > yaml_text.MAX_DEPTH:
                    raise ValueError(f"it is nested more than {yaml_text.MAX_DEPTH} levels deep")
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            cause = " ".join(re.sub(r'in "<[\w ]+>", ', "at ", str(error)).split())
            kind = self._suffix[1:].upper().replace("YML", "YAML")
            raise Refusal(
                f"Cannot read {self.name} as {kind}: {cause}. Correct the file."
            ) from None
        if not isinstance(places[()], dict | list):
            raise Refusal(f"{self.name} holds no keys. Name the file of the script's settings.")
        return places

    def _locate(self, places: Mapping[KeyPath, Any], path: Sequence[str]) -> KeyPath:
        if tuple(path) in places:
            return tuple(path)
        parts = _parts(path)
        keys, rest = min(_matches(places[()], parts), key=lambda found: len(found[1]))
        parent = places[keys]
        if rest and not isinstance(parent, dict | None):
            what = f"a list of {len(parent)}" if isinstance(parent, list) else f"{parent!r:.60}"
            raise Refusal(
                f"{dotted(keys) or 'the top'} is {what} in {self.name}, so it has no "
                f"`{rest[0]}`. Name a value that the file has, or a new key of a mapping."
            )
        if rest and any(key.startswith(f"{rest[0]}.") for key in parent or ()):
            return (*keys, ".".join(rest))  # as its neighbours are written
        return (*keys, *rest)


def dotted(keys: KeyPath) -> str:
    return ".".join(map(str, keys))


def _parts(path: Sequence[str]) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", ".".join(path)).split(".")


def _is_inside(path: tuple[str, ...], others: Mapping[tuple[str, ...], Any]) -> bool:
    return any(dotted(path).startswith((f"{dotted(x)}.", f"{dotted(x)}[")) for x in others)


def _children(value: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(value, dict | list):
        yield from value.items() if isinstance(value, dict) else enumerate(value)


def _walk(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    yield path, value
    for key, child in _children(value):
        yield from _walk(child, (*path, key))


def _matches(value: Any, parts: list[str]) -> Iterator[tuple[KeyPath, list[str]]]:
    """Each way to follow the start of a name, as keys may hold dots, with the parts left over."""
    yield (), parts
    for key, child in _children(value):
        own = _parts([str(key)])
        if parts[: len(own)] == own:
            yield from (((key, *keys), rest) for keys, rest in _matches(child, parts[len(own) :]))


def _set_in_toml(text: str, keys: KeyPath, value: Any) -> str:
    import tomlkit

    if any(x is None for _, x in _walk(value, ())):
        raise Refusal("TOML has no null. Use another value, or `when` to leave the key as it is.")
    document = tomlkit.parse(text)
    table: Any = document
    while keys[1:] and (isinstance(keys[0], int) or keys[0] in table):
        if isinstance(at := keys[1], int) and not keys[2:]:  # [[tables]] take no other item
            items = table[keys[0]].unwrap()
            keys, value = keys[:1], [*items[:at], value, *items[at + 1 :]]
        else:
            table, keys = table[keys[0]], keys[1:]
    # A value that is written inline fits anywhere, which a [table] does not.
    inline = tomlkit.array()
    inline.append(yaml_text.nested(keys[1:], value))
    table[keys[0]] = inline.item(0)
    return tomlkit.dumps(document)
