"""Finds metrics in a command's output: `loss=0.31`, `loss: 0.31`, or a JSON object.

An objective's name is known, so it is read in looser forms too, such as `val loss 0.31`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hpd.trial.constants import HELD_OUT_STEMS, TRAIN, VAL

LONGEST_LINE = 65536
#: Opens the words that follow a name, once they have been moved before it.
WHERE = "\0("

# Bounded, since a long run of digits must not make the search backtrack.
_NUMBER = (
    r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,6}(?:\.\d{1,60})?|\d{1,40}(?:\.\d{1,60})?|\.\d{1,60})"
    r"(?:e[-+]?\d{1,4})?|nan|inf(?:inity)?)"
)
_NAME = r"[^\W\d][\w./@-]{0,99}(?<!\.py)(?<!\.cc)(?<!\.cpp)(?<!\bcuda)"
_VALUE = (
    # What it is of: `(5-fold)`, `on the test set`, `over 3 seeds`.
    r"(?P<where> \([\w -]{3,20}\)| mean| [Ss]core| on (?:the )?\w{3,10}(?: set| data)?"
    r"| (?:on|of|over|across|for|after|at) [\w -]{1,50}?(?<!epoch)(?<!step)(?= *[=:]))??"
    r"""["']?(?:[ \t]*(?P<sign>[=:])|[ \t]+(?:[|│]|is|of|was)?)[ \t]*"""
    r"""(?:(?:[\w.]*[Tt]ensor|[Aa]rray|np\.\w+)\(\[?|["'$€£])?"""  # tensor(0.3), '0.3', $30
    rf"(?P<number>(?i:{_NUMBER}))(?:/(?P<whole>[1-9]\d{{0,15}}))?(?P<unit>(?<=\d)[A-Za-zµ]{{1,3}})?"
    r"(?![\w]|[.:/,-]\d|\.[a-z])"  # the start of a time, a date, a version or a file's name
)
#: `0.5 -> 0.4`, or a batch's value with the average so far in brackets.
_SUCCESSOR = re.compile(rf"(?i)%? ?(?:-+>|→) ?({_NUMBER})|%? +\( *({_NUMBER})%? *\)")
#: A label that follows its value: `0.9 (test)`, `0.9 on the test set`, `0.9 split=test`.
_TRAILER = re.compile(
    r"(?:%?,? (?:\(|on (?:the )?)|.{0,200}?\b(?:split|phase|mode)\W{1,4})"
    rf"((?:{HELD_OUT_STEMS}|train)[a-z]*)\b(?! ?\w*(?:[=:]| \d))"
)
_SPLIT = rf"(?i:{TRAIN}|{VAL}|test)"
_DECIMAL = r"-?\d{1,20}\.\d{1,20}(?:e[-+]?\d{1,3})?(?!\w| (?:m?s|sec|min)\b)%?"
#: A value that has only a label, and takes its name from before: `loss: train 0.3, val 0.7`.
_NAMELESS = rf"[ \t,;|/:(]+(?:({_SPLIT})[ \t=:]+({_DECIMAL})|({_DECIMAL}) ?\(({_SPLIT})\))"
_AVERAGING = re.compile(r"[\[(] *\d+/ *\d+[\])]|Averaged")
_POSITIONS = ("epoch", "step")
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6}
_TIME = re.compile(r" ?(ns|[uµ]s|ms|s(?=ec|\b)|min|h(?=our|r|\b))(?:ec|our|r|ond|ute|s)*\b(?!/)")
#: What follows the sign in a pair. Each `=` has been made a `:`, as one byte is quicker to find.
_HINT = re.compile(
    rb""":[ \t]*(?:\x1b|["']?(?:[-+.]{0,2}\d|[-+]?(?i:nan|inf))|tensor|[Aa]rray|np\.|tf\.).*"""
)
_ENDS_A_HEADING = r"\b(?: \w+){0,2}[^\w\n]*\n"
#: Lines that hold no pair, but may head some or tell of trouble: words, and what must follow each.
#: A search for each word is many times quicker than one for any of them.
_CUES = [
    (["fold", "seed", "run", "split", "repe", "experiment", "trial"], r"[^\n]{0,8}\d"),
    (["test", "train"], "(?:ing)?" + _ENDS_A_HEADING),
    (["val"], r"(?:id(?:at\w+)?)?" + _ENDS_A_HEADING),
    (["dev"], _ENDS_A_HEADING),
    (["nan"], r"\b"),
    (["finite", "diverg", "explod", "of memory", "exhausted"], ""),
]
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
# tqdm's bar has no line end of its own, so printed text may follow it directly. rich's has.
_BAR = re.compile(r"(?:\d/\d+|\dit) \[\d\d?:\d\d[^\]]{0,1000}\]|[━╸╺][^━╸╺]{0,100}(?:it/s|s/it).*")


class Reading(NamedTuple):
    name: str
    value: float
    before: str = ""  # the text of its line that leads up to it
    margin: float = 0.0  # how far rounding may have moved it
    unit: str = ""  # if it is a time
    is_running: bool = False  # it is the average so far, of a pass that is under way


class Line(NamedTuple):
    text: str
    readings: list[Reading]


def any_of(words: Iterable[str], not_after: str) -> str:
    """A pattern for one of the words, where no such character stands before it. The look back comes
    last, as a pattern that begins with letters is searched for several times more quickly."""
    return "|".join(f"{x}(?<![{not_after}]{x})" for x in map(re.escape, words)) or "$^"


class _Patterns:
    """The patterns that depend on the objectives' names."""

    def __init__(self, wanted: tuple[str, ...]) -> None:
        names = [re.escape(name) for name in sorted(wanted, key=len, reverse=True)]
        self.pair = re.compile(rf"(?<![\w./@-])(?P<name>{'|'.join([*names, _NAME])}){_VALUE}")
        #: The names that are read in looser forms.
        self.loose = {part for name in wanted for part in (name, name.rpartition(" ")[2])}
        name = any_of(self.loose, not_after=r"\w./@-")
        own = rf"[ \t=:]+{_DECIMAL}(?: ?\({_SPLIT}\))?"
        #: A name that several values share.
        self.shared = re.compile(rf"(?P<name>{name})(?P<own>{own})?(?P<rest>(?:{_NAMELESS})+)")
        cues = [*_CUES, ([*{*self.loose, "loss"}], r".{0,80}(?:\d|nan|inf)")] if wanted else []
        words = [(word.encode().lower(), rest.encode()) for some, rest in cues for word in some]
        self.cues = [
            (word.translate(_ZEROED), re.compile(re.escape(word) + rest)) for word, rest in words
        ]


_patterns_for = functools.lru_cache(16)(_Patterns)  # a spare shim serves many trials of a study


class PrintedMetrics:
    def __init__(self, wanted: Sequence[str]) -> None:
        """`wanted` names are recognised even if they hold spaces or brackets."""
        self._wanted, self._patterns = set(wanted), _patterns_for(tuple(wanted))
        self._rest = b""
        self._overlong = False
        #: Objectives that were seen inside a progress bar, which rounds them.
        self._in_bars: set[str] = set()
        self._last_bar = ""

    def names_in_bars(self) -> set[str]:
        """Besides the objectives, only those of the last bar that had any, as reading is dear."""
        return self._in_bars | {x.name for x in self._pairs(self._last_bar)}

    def feed(self, data: bytes) -> Iterator[Line]:
        """Yields each line that `data` completes, if it may hold values or head some."""
        text = self._rest + data.replace(b"\r", b"\n")
        at = 0
        if self._overlong:
            at = text.find(b"\n") + 1
            if not at:
                return
        end = text.rfind(b"\n") + 1
        self._overlong = len(text) - end > LONGEST_LINE
        self._rest = b"" if self._overlong else text[end:]
        if end - at <= 1:
            return
        # The whole block is searched at once, since most output has no metric in it.
        matches = list(_HINT.finditer(text.replace(b"=", b":"), at, end))
        lowered = text.lower()
        # Most lines differ only in their numbers, so the words are looked for in one of each kind.
        kinds = b" ".join(set(lowered.translate(_ZEROED).split(b"\n")))
        for word, cue in self._patterns.cues:
            if word in kinds:
                matches += cue.finditer(lowered, at, end)
        ends = {text.index(b"\n", found.end() - 1) for found in matches}
        for stop in sorted(ends):
            if line := self._read(text[text.rfind(b"\n", 0, stop) + 1 : stop]):
                yield line

    def _read(self, raw: bytes) -> Line | None:
        if len(raw) > LONGEST_LINE or b"\0" in raw:
            return None
        try:
            text = raw.decode().replace("\N{MINUS SIGN}", "-")
        except UnicodeDecodeError:
            return None  # binary data, in which a pair could only be chance
        whole = _ESCAPES.sub("", text)
        text = _BAR.split(whole)[-1] if " [" in whole or "it" in whole else whole
        bar, text = whole[: len(whole) - len(text)], text.strip()
        self._last_bar = bar if "=" in bar else self._last_bar
        if bar and any(name in bar for name in self._wanted - self._in_bars):
            self._in_bars |= {x.name for x in self._pairs(bar)} & self._wanted
        if text.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                return Line(text, list(_fields(json.loads(text, parse_int=float), "")))
        return Line(text, list(self._pairs(text))) if text else None

    def _pairs(self, text: str) -> Iterator[Reading]:
        is_echo = "Namespace(" in text  # the script's arguments
        patterns, at = self._patterns, 0
        text = patterns.shared.sub(_named_in_full, text)
        while found := patterns.pair.search(text, at):
            name = found["name"]
            if name in patterns.loose or name.lower().endswith("loss"):
                reading = None if is_echo else _loose_reading(found)
            else:
                reading = _strict_reading(found)
            at = found.end() if reading else found.end("name")
            if reading:
                yield reading


def _named_in_full(found: re.Match[str]) -> str:
    name = found["name"]
    rest = [f"{a or d} {name}: {b or c}" for a, b, c, d in re.findall(_NAMELESS, found["rest"])]
    return ", ".join([name + found["own"], *rest] if found["own"] else rest)


def _strict_reading(found: re.Match[str]) -> Reading | None:
    number = found["number"]
    is_plain = found["sign"] and not (found["whole"] or found["unit"] or found["where"])
    may_be_a_list = "," in number and "." not in number  # as 128,256 may
    if is_plain and not may_be_a_list:
        return Reading(found["name"], _float(number), _before(found))
    return None


def _loose_reading(found: re.Match[str]) -> Reading | None:
    text, number, whole = found.string, found["number"], found["whole"]
    if not found["sign"] and number.isdigit() and re.match(r" [a-z]", text[found.end() :]):
        return None  # a count in a sentence, as in `loss of 3 batches`
    name, before = found["name"], _before(found)
    trailer = _TRAILER.match(text, found.end())
    if where := found["where"] or (trailer and trailer[1]):
        before += f"{WHERE}{where.strip(' ()')}) "
    if whole:
        if not number.isdigit() or int(number) > int(whole):
            return None
        return Reading(name, int(number) / int(whole), before)
    after = _SUCCESSOR.match(text, found.end())
    is_running = bool(after and after[2] and _AVERAGING.search(text))
    if after and (after[1] or is_running):
        number = after[1] or after[2]
    value, margin = _float(number), _margin(number)
    scale, unit = _MULTIPLES.get(found["unit"], 1), _TIME.match(text, found.end("number"))
    return Reading(name, value * scale, before, margin * scale, unit[1] if unit else "", is_running)


def _before(found: re.Match[str]) -> str:
    return found.string[max(found.start() - 300, 0) : found.start()]


def _float(number: str) -> float:
    return float(number.replace(",", ""))


def _margin(number: str) -> float:
    """Just over half a unit in the last place."""
    digits, _, exponent = number.lower().partition("e")
    places = len(digits.partition(".")[2]) - int(exponent or 0)
    return float(f"0.51e{-places}")


def _fields(group: dict[str, Any], prefix: str) -> Iterator[Reading]:
    """Text beside a number, as in {"split": "test", "loss": 0.3}, is its label."""
    words = "".join(f"{x[:20]}, " for x in group.values() if isinstance(x, str))[:300]
    words += "".join(f"{x} {group[x]:g}, " for x in _POSITIONS if isinstance(group.get(x), float))
    for name, value in group.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        elif isinstance(value, float):
            yield Reading(prefix + name, value, words, _margin(repr(value)))
        elif isinstance(value, str) and re.fullmatch(_NUMBER, value, re.IGNORECASE):
            yield Reading(prefix + name, _float(value), words, _margin(value))
