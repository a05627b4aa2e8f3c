"""Reads shell text: splits it into simple commands, and fills in the variables that are known."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

TESTS = ("[", "[[", "test")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_REDIRECTION = re.compile(r"\d*(<<<|<<-?|[<>]&|>[>|]?|<>?)(?!\()|&>>?")
_SEPARATOR = re.compile(r"\|\||&&|[;&|)\n]|\((?!\()")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}
#: What may stand before a program's name.
_PREFIX = re.compile(
    r"\w+=.*|[!{]|if|then|elif|else|do|while|until|time|exec|(/usr/bin/)?env|nohup|nice|setsid"
    r"|timeout|\d[\d.]*[smhd]?|export|declare|typeset|local|-x",
    re.S,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_SUBSTITUTION = re.compile(r"[$<]\(((?:[^()]|\([^()]*\))*)\)|`([^`]*)`")
_MOST_SPELLINGS = 200


class Word(NamedTuple):
    text: str  # as it is written, with its quotes
    start: int
    end: int

    @property
    def unquoted(self) -> str:
        try:
            return " ".join(shlex.split(self.text))
        except ValueError:
            return self.text

    @property
    def name(self) -> str:
        """The name of the file, if the word is a path."""
        return self.text.replace('"', "").replace("'", "").rpartition("/")[2]


class Command(NamedTuple):
    prefix: list[Word]  # keywords, assignments and the likes of `nohup`
    words: list[Word]  # the program and its arguments
    redirections: list[tuple[str, Word]]  # each operator, such as `2>`, with its file
    separator: str  # that follows it
    end: int


class Call(NamedTuple):
    """A command, with its quotes removed and its variables filled in."""

    command: Command
    argv: list[str]
    redirections: list[tuple[str, str]]
    is_captured: bool  # what it prints becomes part of another command
    is_piped: bool  # what it prints goes to another program, and not through `tee` to the log


def is_shell(program: str) -> bool:
    return program.rpartition("/")[2] in ("sh", "bash", "dash", "zsh", "ksh")


def program_at(argv: Sequence[str]) -> int:
    """How many words stand before the program's name."""
    at = 0
    while at < len(argv) and (_PREFIX.fullmatch(argv[at]) or [*argv[at : at + 2]] == ["uv", "run"]):
        at += 2 if argv[at] == "uv" else 1
    return at


def code_at(argv: Sequence[str]) -> int | None:
    """The index of the text that the command gives a shell with `-c`."""
    options = (at for at in range(1, len(argv) - 1) if re.fullmatch(r"-\w*c", argv[at]))
    return next((at + 1 for at in options if any(map(is_shell, argv[:at]))), None)


def parse(text: str, is_partial: bool = False) -> list[Command]:
    """A text with a quote that is never closed has no commands, unless part of it will do."""
    commands: list[Command] = []
    with contextlib.suppress(IndexError, RecursionError):
        commands.extend(_commands(text))
        return commands
    return commands if is_partial else []


class Shell:
    """Follows a script from top to bottom without running it, and takes every branch."""

    def __init__(self, environ: Mapping[str, str], arguments: list[str] | None = None) -> None:
        """With `arguments`, any of which may be `$1` and its kin, it reads for all trials at once.
        A word then yields an argument for each value that its variables have been given."""
        self._environ, self._arguments = environ, arguments
        self.variables: dict[str, list[str]] = {}

    def calls(self, text: str, is_captured: bool = False) -> Iterator[Call]:
        """Those in a substitution come before the command that it is part of."""
        commands = parse(text, is_partial=True)
        for command, following in zip(commands, [*commands[1:], None]):
            words = [*command.prefix, *command.words]
            for word in [*(x for _, x in command.redirections), *words]:
                for found in _SUBSTITUTION.finditer(word.text):
                    yield from self.calls(found[1] or found[2] or "", is_captured=True)
            redirections = [(how, x) for how, to in command.redirections for x in self.expand(to)]
            argv = self.without_prefix([x for word in words for x in self.expand(word)])
            if argv[:1] == ["for"] and argv[1:] and self._arguments is not None:
                self.variables[argv[1]] = argv[3:]
            is_to_tee = following is not None and [x.name for x in following.words[:1]] == ["tee"]
            is_piped = command.separator == "|" and not is_to_tee
            yield Call(command, argv, redirections, is_captured, is_piped)

    def without_prefix(self, argv: list[str]) -> list[str]:
        """Also takes note of the prefix's assignments."""
        at = program_at(argv)
        for found in filter(None, map(_ASSIGNMENT.fullmatch, argv[:at])):
            earlier = [] if self._arguments is None else self.variables.get(found[1], [])
            self.variables[found[1]] = [*earlier, found[2]]
        return argv[at:]

    def expand(self, word: Word) -> list[str]:
        """An unknown variable is left as it is."""
        text, spellings, at = word.unquoted, [""], 0
        for found in _VARIABLE.finditer(text):
            name = found[1] or found[2]
            values = [x for x in self.variables.get(name) or [self._environ.get(name, "")] if x]
            guesses = (self._arguments or []) if name.isdigit() else []
            values = values or [*guesses, *filter(None, [found[3]])] or [found[0]]
            between, at = text[at : found.start()], found.end()
            spellings = [x + between + y for x in spellings for y in values][:_MOST_SPELLINGS]
        return [x + text[at:] for x in spellings]


def _commands(text: str) -> Iterator[Command]:
    """Substitutions are parts of words. Raises IndexError at a quote that is never closed."""
    words: list[Word] = []
    redirections: list[tuple[str, Word]] = []
    documents: list[str] = []  # the words that end the here-documents of this line
    text, at, operator = text + "\n\n", 0, ""
    while (at := _BLANKS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if found := _REDIRECTION.match(text, at):
            at = found.end()
            operator = found[0] if found[0][:2] == "2>" else found[1] or found[0][1:]
        elif found := _SEPARATOR.match(text, at):
            at = found.end()
            is_in_test = any(x.text == "[[" for x in words) and words[-1].text != "]]"
            if not is_in_test and (words or redirections or found[0] != "\n"):
                start = program_at([x.text.strip("'") for x in words])
                yield Command(words[:start], words[start:], redirections, found[0], at)
                words, redirections = [], []
            while found[0] == "\n" and documents:
                end = re.compile(rf"^\t*{re.escape(documents.pop(0))}\n", re.M).search(text, at)
                at = end.end() if end else len(text)
        else:
            word = Word(text[at : (end_of_word := _end_of_word(text, at))], at, end_of_word)
            if operator in ("<<", "<<-"):
                documents.append(word.unquoted)
            elif operator:
                redirections.append((operator, word))
            else:
                words.append(word)
            at, operator = end_of_word, ""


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
