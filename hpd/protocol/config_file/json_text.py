"""Sets one value in the text of a JSON file, and leaves all other text as it is."""

import json
import re
from typing import Any

from hpd.protocol.config_file.yaml_text import KeyPath, entry, literal, nested

_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


def with_value(text: str, keys: KeyPath, value: Any) -> str:
    """The text is valid. Keys that are missing are added."""
    start, end = _next_span(text, 0)
    while keys and text[start:end] != "null":
        spans, at, last = [], start + 1, len(text[: end - 1].rstrip())
        while at < last:
            spans.append(_next_span(text, at))
            at = spans[-1][1]
        children = dict[str | int, tuple[int, int]](enumerate(spans))
        if text[start] == "{":
            names = (json.loads(text[slice(*x)]) for x in spans[::2])
            children = dict(zip(names, spans[1::2], strict=True))
        if keys[0] not in children:
            return text[:at] + ", " * bool(spans) + entry(keys, value) + text[at:]
        (start, end), keys = children[keys[0]], keys[1:]
    return text[:start] + literal(nested(keys, value)) + text[end:]


def _next_span(text: str, at: int) -> tuple[int, int]:
    """Where the next key or value starts and ends."""
    gap = _BETWEEN.match(text, at)
    assert gap
    return gap.end(), _DECODER.raw_decode(text, gap.end())[1]
