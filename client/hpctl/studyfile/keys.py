"""Matches the keys and words that people type to the known ones, and suggests what they meant."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from hpctl.studyfile.node import Node, add_entry

_MAX_UNKNOWN = 200


def squash(word: str) -> str:
    """The form in which `run_cap`, `Run-Cap` and `runCap` are equal."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", word)).lower()


def nearest(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` looks like a slip of the fingers."""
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
            if wrong == 1 or (wrong == 2 and sorted(typed) == sorted(candidate)):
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


class Keys:
    """The keys of one kind of mapping. Lists of names are given as one string, with spaces."""

    def __init__(
        self,
        known: str,
        *,
        synonyms: Mapping[str, str],
        elsewhere: Mapping[str, str],
        silent: str = "",
    ) -> None:
        """`synonyms` gives other tools' names for each key, `elsewhere` the keys of each place."""
        self.known, self.silent = known.split(), silent.split()
        self._known = {squash(key): key for key in self.known}
        self._silent = {squash(key) for key in self.silent}
        self._hints = {key: f"Did you mean `{key}`?" for key in self.known}
        self._synonyms = {
            squash(name): f"Did you mean `{key}`?"
            for key, names in synonyms.items()
            for name in names.split()
        }
        for where, keys in elsewhere.items():
            for key in keys.split():
                self._hints.setdefault(key, f"`{key}` belongs {where}.")

    def read(self, node: Node, what: str, *, keep_empty: Collection[str] = ()) -> dict[str, Node]:
        """The known entries, by their proper names. One left empty counts as not given."""
        found: dict[str, Node] = {}
        for typed, child in node.entries(what).items():
            if key := self._known.get(squash(typed)):
                add_entry(found, key, child)
            elif squash(typed) not in self._silent:
                self._unknown(typed, child)
        return {
            key: child
            for key, child in found.items()
            if child.value is not None or key in keep_empty
        }

    def _unknown(self, typed: str, node: Node) -> None:
        if (head := re.match(r"(\w+)\s*[:=]", typed)) and squash(head[1]) in self._known:
            raise node.refusal(f"unknown key. Write `{head[1]}: ` with a space after the colon.")
        if hint := self._synonyms.get(squash(typed)):
            raise node.refusal(f"unknown key. {hint}")
        if guess := nearest(typed, self._hints):
            raise node.refusal(f"unknown key. {self._hints[guess]}")
        node.place.source.ignored.append((typed, node))
        if len(node.place.source.ignored) > _MAX_UNKNOWN:
            raise node.refusal(
                f"more than {_MAX_UNKNOWN} keys are unknown. Check that this is a study file."
            )
        node.note("unknown key, ignored.")
