"""Matches the words that people type to the known ones, and suggests what they meant."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from hpctl.studyfile.node import Node, shorten
from hpd.protocol.errors import Refusal


def squash(word: str) -> str:
    """The form in which `run_cap`, `Run-Cap` and `runCap` are equal."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", word)).lower()


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` looks like a typo."""
    typed = squash(word)
    if len(typed) > 100:  # difflib takes quadratic time
        return None
    candidates = {squash(each): each for each in known}
    if close := get_close_matches(typed, candidates, n=1, cutoff=0.8):
        return candidates[close[0]]
    # A swapped or wrong letter is too large a share of a short word for difflib to pass it.
    for candidate, original in candidates.items():
        if len(typed) == len(candidate) > 2:
            wrong = sum(a != b for a, b in zip(typed, candidate, strict=True))
            is_swap = wrong == 2 and sorted(typed) == sorted(candidate)
            if wrong == 1 or is_swap:
                return original
    return None


def one_of(node: Node, words: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    what = "one of " + ", ".join(words)
    typed = node.text(what)
    known = {word: word for word in words} | dict(aliases or {})
    for spelling, word in known.items():
        if squash(spelling) == squash(typed):
            return word
    guess = nearest(typed, known)
    hint = f" Did you mean `{known[guess]}`?" if guess else ""
    raise node.refusal(f"{node.shown()} is not known.{hint} Write {what}.")


def no_such_parameter(node: Node, name: str, names: Collection[str]) -> Refusal:
    in_a_group = (x for x in names if x.endswith(f".{name}") or x.startswith(f"{name}."))
    guess = next(in_a_group, None) or nearest(name, names)
    hint = f"Did you mean `{shorten(guess)}`?" if guess else "Add it under `parameters`."
    return node.refusal(f"there is no parameter {shorten(repr(name))}. {hint}")
