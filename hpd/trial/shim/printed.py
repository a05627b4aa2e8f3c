"""Finds metrics in a command's output: `loss=0.31`, `loss: 0.31`, or a JSON object."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

LONGEST_LINE = 65536

# Bounded, since a long run of digits must not make the search backtrack. Commas count only before
# a decimal point: 128,256 may be a list.
_NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,6}\.\d{1,60}|\d{1,40}(?:\.\d{0,60})?|\.\d{1,60})"
    r"(?:e[-+]?\d{1,4})?|nan|inf(?:inity)?)"
)
# What reprs put around a number: tensor(0.3), np.float32(0.3), '0.3'.
_WRAPPER = r"""(?:(?:tensor|array|np\.\w+)\(\[?|["'])?"""
# Rules out the start of a time, a date, a version, a fraction, a word, or a decimal comma.
_NUMBER_ENDS = r"(?![\w]|[.:/,-]\d)"
_HINT = re.compile(
    rb"""[=:][ \t]*(?:\x1b|["']?(?:[-+.]{0,2}\d|[-+]?(?i:nan|inf))|tensor|[Aa]rray|np\.)"""
)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+")
# A tqdm bar, which has no line end of its own, so that printed text may follow it directly.
_BAR = re.compile(r"(?:\d/\d+|\dit) \[\d\d?:\d\d[^\]]{0,1000}\]")


class PrintedMetrics:
    def __init__(self, wanted: Sequence[str]) -> None:
        """`wanted` names are recognised even if they hold spaces or brackets."""
        names = [re.escape(name) for name in sorted(wanted, key=len, reverse=True)]
        names.append(r"[^\W\d][\w./@-]{0,99}(?<!\.py)(?<!\.cc)(?<!\.cpp)(?<!\bcuda)")
        self._pair = re.compile(
            rf"""(?<![\w./@-])({"|".join(names)})["']?[ \t]*[=:][ \t]*{_WRAPPER}"""
            rf"((?i:{_NUMBER})){_NUMBER_ENDS}"
        )
        self._rest = b""
        self._overlong = False

    def feed(self, data: bytes) -> Iterator[dict[str, float]]:
        """The values on each line that `data` completes."""
        text = self._rest + data.replace(b"\r", b"\n")
        at = 0
        if self._overlong:
            at = text.find(b"\n") + 1
            if not at:
                return
        end = text.rfind(b"\n") + 1
        self._overlong = len(text) - end > LONGEST_LINE
        self._rest = b"" if self._overlong else text[end:]
        # One search over the whole block, since most output has no metric in it.
        while hint := _HINT.search(text, at, end):
            start = text.rfind(b"\n", 0, hint.start()) + 1
            at = text.index(b"\n", hint.start())
            values = self._read(text[start:at])
            if values:
                yield values

    def _read(self, raw: bytes) -> dict[str, float]:
        if len(raw) > LONGEST_LINE or b"\0" in raw:
            return {}
        try:
            line = raw.decode()
        except UnicodeDecodeError:
            return {}  # binary data, in which a pair could only be chance
        line = _BAR.split(_ESCAPES.sub("", line))[-1].strip()
        if line.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                return dict(_numbers(json.loads(line, parse_int=float), ""))
        return {name: float(number.replace(",", "")) for name, number in self._pair.findall(line)}


def _numbers(group: dict[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in group.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}.")
        elif isinstance(value, float):
            yield prefix + name, value
        elif isinstance(value, str) and re.fullmatch(_NUMBER, value, re.IGNORECASE):
            yield prefix + name, float(value.replace(",", ""))
