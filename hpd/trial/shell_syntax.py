"""Splits a shell script into its simple commands."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|[<>]&|>[>|]?|<>?)(?!\()|&>>?")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}


class Word(NamedTuple):
    text: str  # as it is written, with its quotes
    start: int
    end: int

    @property
    def name(self) -> str:
        """Of the file, if it is a path."""
        return self.text.replace('"', "").replace("'", "").rpartition("/")[2]


class Command(NamedTuple):
    words: list[Word]
    redirections: list[tuple[str, Word]]  # each operator, with its file


def commands(text: str) -> Iterator[Command]:
    """Substitutions are parts of words. Raises IndexError at a quote that is never closed."""
    words: list[Word] = []
    redirections: list[tuple[str, Word]] = []
    documents: list[str] = []
    at, operator = 0, ""
    while (at := _BLANKS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if found := _REDIRECTION.match(text, at):
            at, operator = found.end(), found[1] or ">"
        elif text[at] in ";&|()\n" and not text.startswith("((", at):
            is_in_test = any(x.text == "[[" for x in words) and words[-1].text != "]]"
            if not is_in_test:
                yield Command(words, redirections)
                words, redirections = [], []
            at += 1
            while text[at - 1] == "\n" and documents:
                end = re.compile(rf"^\t*{re.escape(documents.pop(0))}(\n|\Z)", re.M).search(
                    text, at
                )
                at = end.end() if end else len(text)
        else:
            end_of_word = _end_of_word(text, at)
            word = Word(text[at:end_of_word], at, end_of_word)
            if operator in ("<<", "<<-"):
                documents.append(re.sub(r"""['"\\]""", "", word.text))
            elif operator:
                redirections.append((operator, word))
            else:
                words.append(word)
            at, operator = end_of_word, ""
    yield Command(words, redirections)


def _end_of_word(text: str, start: int) -> int:
    at = start
    while at < len(text):
        opens = text[at] == "(" and (at == start or text[at - 1] in "$=<>@?*+!")
        if opens or text[at] in "\\'\"`" or text[at - 1 : at + 1] == "${":
            at = _past(text, at)
        elif text[at] in " \t\n;&|()<>" and not text.startswith(("<(", ">("), at):
            break
        else:
            at += 1
    return at


def _past(text: str, start: int) -> int:
    """Where the quote, escape or bracket that opens there ends. Raises IndexError."""
    opener, at = text[start], start + 1
    if opener == "\\":
        return at + 1
    if opener == "'":
        while text[at] != "'":
            at += 2 if text[at] == "\\" and text[start - 1 : start] == "$" else 1
        return at + 1
    while text[at] != _CLOSERS[opener]:
        is_substitution = text[at] in "({" and text[at - 1] == "$"
        inner = "\\`" if opener == '"' else "\\" if opener == "`" else "\\`'\"("
        at = _past(text, at) if text[at] in inner or is_substitution else at + 1
    return at + 1
