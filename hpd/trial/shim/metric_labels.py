"""Reads from the words around a printed value where it comes from: `train loss`, `best val_acc`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hpd.trial.constants import CLAIMS, QUALIFIED, TEST, TRAIN, VAL
from hpd.trial.shim.printed_metrics import WHERE, Line, Reading, any_of
from hpd.trial.wire import Origin

_ZEROED = str.maketrans("123456789", "0" * 9)
_PLAIN = Origin(CLAIMS[""], "")
_SPLITS = rf"(?P<train>{TRAIN})|(?P<val>{VAL}|validating)|(?P<test>{TEST}|held-?out|hold-?out)"
_SPLIT = re.compile(
    rf"(?i)(?<![\w./-])(?:{_SPLITS}|(?P<eval>eval|evaluation))(?:_\d)?"
    r"(?![\w/]|\.\w| (?:is )?(?:complete|finished|done|ended))"
)
#: A quick test that a line may hold any label at all.
_HINT = re.compile(r"train|val|dev|est|out|min|max")
_NAMES_ITS_SPLIT = re.compile(rf"(?i)(?<![a-z])(?:{_SPLITS}|eval)(?![a-z])")
_AROUND = (
    r"(?:(?:running|starting|evaluat\w+|checking|computing|final|best|on|for|the|set|data(?:set)?"
    r"|split|results?|performance|scores?|error|accuracy|loss|metrics|model|report|held|out|cross)\W+)*"
)
#: A logger's time, level and name may stand before it.
_HEADING = re.compile(rf"(?i)(?:.*(?:[]:>*|]| -))?\W*{_AROUND}(?:{_SPLITS})\W+{_AROUND}")
_BANNER = re.compile(r"(?i)training\W*$|(?:running|starting) train|training (?:the )?model")
_BEST = re.compile(r"(?i)\b(?:best|lowest|highest|min|max)(?: so far)?\W{1,3}$")
_BASELINE = re.compile(
    r"(?i)\bbefore (?:training|fine-?tuning)\b|\b(?:initial|untrained) (?:\w+ )?$"
)
#: Such a score is there for comparison, and gives way to that of any other model.
_REFERENCE_MODELS = ("baseline", "random", "majority", "dummy", "chance")
_QUALIFIER = re.compile(
    r"(?i)(?<![\w=./-])(?<![=:] )([a-z]{2,20}|(?-i:[B-HJ-Z])|top-?\d|\w{1,20}_\d's"
    r"|(?:class|label|category|digit|layer|client|subject|group) \d{1,9})(?: |(?<=\d)[:,\] |-]+)$"
)
#: The name of an item in a list of scores, as in `cat: accuracy=0.9`.
_ITEM = re.compile(r"(?i)\W*([a-z][\w-]{0,30}) *: +")
_CROSS_VALIDATED = re.compile(r"(?i)(?<![\w-])(?:cv|oof|cross.?valid\w*)(?: \w+)?\W{1,2}$")
#: Words after a name that say no more than when it was measured, or on which split.
_OCCASION = re.compile(
    rf"(?i)\b(?:{_SPLITS}|eval\w*|epochs?|steps?|iter\w*|rounds?|episodes?|end|mean|average|score"
    r"|folds?|seeds?|runs?|repeats?|splits?|trials?|experiments?|cv|model|network|all)\b"
)
#: Words that may stand before a metric without making it another one.
_FILLER = re.compile(
    r"(?i)with|the|an|and|at|of|for|is|has|got|set|data|model|final|last|current|new|now|done"
    r"|epoch|end|avg|average|mean|total|overall|cv|result|results|info|debug|warning|ms|secs?"
    r"|seconds|minutes|summary|scores?|metrics|stage|phase|fine-?tun\w+|refit|retrain"
    r"|(?!balanc|weight|smooth|normaliz|adjust|mask|calibrat)\w+ed|saving"
)
_POSITION_WORD = any_of(["epoch", "episode", "step", "iter", "iteration"], not_after="a-z")
_POSITION = re.compile(rf"(?:{_POSITION_WORD})\W{{0,4}}(\d{{1,12}})")
_BROKEN = r"\b(?:nan|non-?finite|not finite|diverg\w+|explod\w+)\b"
_TROUBLE = re.compile("nan|finite|diverg|explod")  # a quick test for the above
_STOPS = r"\b(?:abort|stopp?|exit|terminat|quit|halt|break|giving up|ending)(?:ing|ed)?\b"
_GIVES_UP = re.compile(
    rf"(?i)(?!.*\b(?:if|when|unless|no|never|false|0 runs)\b)(?:.*{_BROKEN}.*{_STOPS}"
    rf"|.*{_STOPS}.*(?:due to|because|:).*{_BROKEN}|\W*(?:\w+\W+)?diverged\b(?![\"']? *[=:]))"
)


def is_giving_up(text: str) -> bool:
    """Whether a line says that training ends because it has diverged."""
    return len(text) < 300 and bool(_TROUBLE.search(text.lower()) and _GIVES_UP.match(text))


@functools.lru_cache(4)  # each line is asked about several times
def position(text: str) -> tuple[int, ...]:
    """The epoch and step that a line names."""
    return tuple(map(int, _POSITION.findall(text.lower())))


class _Words(NamedTuple):
    """What the words before a value say of it, whatever other lines have said."""

    name: str  # it takes in the split if the objective's does, as `val loss`
    split: str
    word: str  # `best`, or the split that overrules the one in its name
    qualifier: str = ""  # a word that makes it another metric, as in `balanced accuracy`
    item: str | None = None  # the same, if it may be an item of a list
    names_its_split: bool = False
    is_cross_validated: bool = False
    is_baseline: bool = False


def _words_before(name: str, before: str, wanted: tuple[str, ...]) -> _Words:
    """A loop prints the same words around other numbers, so they are read once, with each digit
    as a 0. Only a label that has a number in it, as `class 3` or `val_1`, is read again."""
    zeroed = before.translate(_ZEROED)
    words = _read_words(name, zeroed, wanted)
    has_number = "0" in f"{words.qualifier}{words.item}" or "_0" in zeroed
    return _read_words.__wrapped__(name, before, wanted) if has_number else words


@functools.lru_cache(256)
def _read_words(name: str, before: str, wanted: tuple[str, ...]) -> _Words:
    marks = [] if name.lower() in ("epoch", "step") else list(_SPLIT.finditer(before))
    full_name, split, lead = name, "", before
    if marks and not _NAMES_ITS_SPLIT.search(name):
        mark = marks[-1]
        if mark["eval"] and marks[1:] and not re.search(r"\d", before[marks[-2].end() :]):
            mark = marks[-2]  # as in `test evaluation`
        split = "val" if mark["eval"] else str(mark.lastgroup)
        if not before[mark.end() :].strip():
            lead = before[: mark.start()]
        if f"{mark[0]} {name}" in wanted:
            full_name, split = f"{mark[0]} {name}", ""
    word = "best" if _BEST.search(lead.partition(WHERE)[0]) else ""
    if full_name not in wanted:
        return _Words(name, split, word)
    return _Words(
        full_name,
        split,
        word or _other_split(name, before, marks),
        _qualifier(lead, may_be_an_item=False),
        _qualifier(lead, may_be_an_item=True) if _ITEM.fullmatch(lead) else None,
        bool(_NAMES_ITS_SPLIT.search(full_name)),
        bool(_CROSS_VALIDATED.search(lead)),
        bool(_BASELINE.search(before)),
    )


def _other_split(name: str, before: str, marks: list[re.Match[str]]) -> str:
    """A function for validation may be used on another set, as in `Test: eval_f1=0.9`."""
    own = _NAMES_ITS_SPLIT.search(name)
    if not own or not marks or marks[-1].lastgroup in ("val", "eval", own.lastgroup):
        return ""
    is_of_another_value = re.search(r"\d", before[marks[-1].end() :])
    is_a_time = "after train" in before.lower()
    return "" if is_of_another_value or is_a_time else str(marks[-1].lastgroup)


def _qualifier(lead: str, may_be_an_item: bool) -> str:
    lead, _, after = lead.partition(WHERE)
    if after and not _OCCASION.search(after):
        return after.strip(") ").lower()
    found = _QUALIFIER.search(lead) or (_ITEM.fullmatch(lead) if may_be_an_item else None)
    word = found[1].lower() if found else ""
    is_filler = _FILLER.fullmatch(word) or _SPLIT.fullmatch(word)
    return "" if is_filler or _CROSS_VALIDATED.search(lead) else word


class Labels:
    def __init__(self, wanted: tuple[str, ...]) -> None:
        self._wanted = wanted
        self._heading = ""
        self._plain: set[tuple[str, str]] = set()  # the objectives and splits seen with no word
        #: For each objective and split: its latest position, and the word at its first.
        self._openers: dict[tuple[str, str], tuple[tuple[int, ...], str]] = {}

    def read(self, line: Line) -> Iterator[tuple[Reading, Origin]]:
        """Of several values with one name and origin, the first is the line's own."""
        if not line.readings and len(line.text) < 200:
            if heading := _HEADING.fullmatch(line.text + " "):
                is_banner = heading["train"] and _BANNER.search(line.text)
                self._heading = "" if is_banner else str(heading.lastgroup)
            return
        seen = set()
        has_labels = _HINT.search(line.text.lower())
        for reading in line.readings:
            name, origin = reading.name, _PLAIN
            if has_labels or name in self._wanted:
                name, origin = self._origin(line, reading)
            if (name, origin) not in seen:
                seen.add((name, origin))
                yield reading if name == reading.name else reading._replace(name=name), origin
        if self._heading and any(name in self._wanted for name, _ in seen):
            self._heading = ""

    def _origin(self, line: Line, reading: Reading) -> tuple[str, Origin]:
        """Gives its name too, which may have taken in its split."""
        words = _words_before(reading.name, reading.before, self._wanted)
        split, word = words.split, words.word
        if words.name in self._wanted:
            split, word = self._in_context(words, position(line.text))
        if words.is_baseline:
            return words.name, Origin(CLAIMS["baseline"], "before training")
        return words.name, _labelled(split, "running" if reading.is_running else word)

    def _in_context(self, words: _Words, where: tuple[int, ...]) -> tuple[str, str]:
        """An objective's split and word also depend on a heading, and on its earlier lines."""
        name, split, word = words.name, words.split, words.word
        if not split and not words.names_its_split:
            split = "" if where else "val" if words.is_cross_validated else self._heading
        elif self._heading == "test" and not where and "test" not in f"{split} {name}".lower():
            word = word or "test"  # a function for validation is being used on the test set
        has_plain = (name, split) in self._plain
        word = word or (words.item if has_plain and words.item is not None else words.qualifier)
        if not word and words.item is None:
            self._plain.add((name, split))
        if where:
            # The first value of each epoch is of one series, whatever remark stands before it.
            latest, opener = self._openers.setdefault((name, split), (where, word))
            if where > latest and len(where) == len(latest):
                word = opener
            self._openers[name, split] = where, opener
        return split, word


@functools.lru_cache(256)
def _labelled(split: str, word: str) -> Origin:
    claim = CLAIMS[f"best {split}".strip() if word == "best" else split]
    if word not in ("", "best"):
        claim -= QUALIFIED if word in _REFERENCE_MODELS else QUALIFIED - 1
    return Origin(claim, f"{word} {split}".strip())
