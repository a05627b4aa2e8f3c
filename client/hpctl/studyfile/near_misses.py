"""Tells a mistyped name of a config file's key from the name of a new one."""

import re
from collections.abc import Collection

from hpd.protocol.config_file import dotted
from hpd.protocol.config_file.yaml_text import KeyPath

_IN_FULL = {
    "lr": "learning rate",
    "wd": "weight decay",
    "bs": "batch size",
    "r": "rank",
    "eps": "epsilon",
    "n": "num",
}


def near_miss(keys: KeyPath, known: Collection[KeyPath]) -> KeyPath | None:
    """The known place that was probably meant: by a typo, or else under another parent."""
    whole, last = _words(dotted(keys)), _words(str(keys[-1]))
    mistyped = (x for x in known if _is_like(whole, _words(dotted(x))))
    misplaced = (x for x in known if isinstance(x[-1], str) and _words(x[-1]) == last)
    by_likeness = sorted(misplaced, key=lambda x: -len({*x} & {*keys}))
    return next(mistyped, None) or next(iter(by_likeness), None)


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return " ".join(_IN_FULL.get(word, word) for word in words).split()


def _is_like(typed: list[str], known: list[str]) -> bool:
    if "".join(typed) == "".join(known):
        return True
    return len(typed) == len(known) and all(map(_is_typo, typed, known))


def _is_typo(typed: str, known: str) -> bool:
    """Real neighbours differ in a number, a short word or a first letter: `beta1` and `beta2`,
    `top_k` and `top_p`, `use_lora` and `use_dora`."""
    if typed == known or typed.isdigit() or known.isdigit():
        return typed == known
    longest = max(len(typed), len(known))
    if sorted(typed) == sorted(known):
        return _is_within(typed, known, 1)
    return longest > 3 and typed[0] == known[0] and _is_within(typed, known, 1 + (longest > 8))


def _is_within(one: str, other: str, edits: int) -> bool:
    """An edit adds, drops or changes a letter, or swaps two."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if one == other or not edits:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    rests += [(one[2:], other[2:])] * (one[:2] == other[1::-1])
    return any(_is_within(*rest, edits - 1) for rest in rests)
