"""Reads a command, and the scripts that it runs, for the paths that it names outside Python.

Nothing can make such a program's reads follow, so trials take turns at a path that it names, once
that path is seen to be written.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Mapping

from hpd.trial import shell_syntax
from hpd.trial.files.paths import words

_MOST_NAMES, _LARGEST_PROGRAM, _DEEPEST = 200, 2**22, 3
_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|hpctl|wandb|tensorboard|pip3?")
_WITHOUT_HOOK = re.compile(r"-[A-Za-z]*[IES][A-Za-z]*")
_SHELL = re.compile(r"(ba|da|z|k)?sh|source|\.")
#: They neither read a file that they name, nor replace it.
_HARMLESS = words(
    """mkdir echo printf ls du df touch git chmod set unset trap sleep date which
    dirname basename realpath readlink conda module for case ln flock nvidia-smi"""
)
_PREFIXES = words(
    "env exec time nohup nice export local if then else elif do while until ! { uv run"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}]*))?\})")
_FILE_NAME = re.compile(r"(?<![\w./$%{}-])[\w./-]*\w\.[A-Za-z]\w{0,11}(?![\w(%{$])")
_SUBSTITUTION = re.compile(r"[$<]\((.*)\)|`(.*)`", re.S)
#: A file that is made only if it is missing is a cache.
_TESTS = ("[", "[[", "test")
_GUARD = re.compile(r"(?i)exist|is_?file")
_LOG = re.compile(r".*(\.out|\.err|log[^/]*)|/dev/.*")


def named_by(argv: list[str], cwd: str, environ: Mapping[str, str]) -> set[str]:
    reader = _Reader(cwd, dict(environ))
    reader.command(argv, 0)
    return set([x for x in reader.names if x not in reader.shared][:_MOST_NAMES])


def runs_python(argv: list[str]) -> bool:
    """With hpd's start-up hook."""
    is_python = bool(argv and _PYTHON.fullmatch(os.path.basename(argv[0])))
    return is_python and not _WITHOUT_HOOK.fullmatch("".join(argv[1:2]))


class _Reader:
    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        self._cwd, self._variables = cwd, variables
        self.names: dict[str, None] = {}
        self.shared: set[str] = set()

    def command(self, argv: list[str], depth: int) -> None:
        while argv and (argv[0] in _PREFIXES or _ASSIGNMENT.fullmatch(argv[0])):
            if found := _ASSIGNMENT.fullmatch(argv[0]):
                self._variables[found[1]] = found[2]
            argv = argv[1:]
        program = os.path.basename(argv[0]) if argv else "echo"
        if program == "cd" and argv[1:] and "$" not in argv[1]:
            self._cwd = os.path.join(self._cwd, argv[1])
        if program in _TESTS or "-nc" in argv:
            self.shared.update(map(self._path, argv))
        if program in _HARMLESS or program in _TESTS or program == "cd":
            return
        if program == "tee":
            is_appending = "-a" in argv
            self.shared.update(map(self._path, argv[1:] if is_appending else []))
            return
        for at, word in enumerate(argv):
            if runs_python(argv[at:]):  # perhaps behind `srun`, `timeout 5` or the like
                return
            if _SHELL.fullmatch(program) and re.fullmatch(r"-\w*c", word) and argv[at + 1 :]:
                self._shell(argv[at + 1], argv[at + 2 :], depth)
                return
            is_run = "/" in word if at == 0 else not "".join(x for x in argv[1:at] if x[:1] != "-")
            text = self._text(word) if is_run and depth < _DEEPEST else ""
            heading = text.partition("\n")[0] if text.startswith("#!") else ""
            if "python" in heading and at == 0:
                return
            if text and (_SHELL.fullmatch(program) or heading.endswith("sh") or word[-3:] == ".sh"):
                self._shell(text, argv[at:], depth)
                return
            if text and (at == 0 or re.search(r"\.(py|R|r|jl|m?js|pl|rb|lua|m)$", word)):
                self._source(text)
            elif at and (not word.startswith("-") or "=" in word):
                self._name(word.rpartition("=")[2])

    def _shell(self, text: str, arguments: list[str], depth: int) -> None:
        self._variables.update({str(at): word for at, word in enumerate(arguments)})
        with contextlib.suppress(IndexError, RecursionError):
            for command in shell_syntax.commands(text):
                is_log = any("&" in operator for operator, _ in command.redirections)
                for operator, word in command.redirections:
                    target = self._expanded(word.text, depth)
                    if operator == ">>":
                        self.shared.add(self._path(target))
                    elif operator == "<" or not (is_log or _LOG.fullmatch(target)):
                        self._name(target)
                self.command([self._expanded(x.text, depth) for x in command.words], depth + 1)

    def _expanded(self, word: str, depth: int) -> str:
        for inner in _SUBSTITUTION.findall(word):
            self._shell("".join(inner), [], depth)
        with contextlib.suppress(ValueError):
            word = " ".join(shlex.split(word))
        return _VARIABLE.sub(self._value, word)

    def _value(self, found: re.Match[str]) -> str:
        value = self._variables.get(found[1] or found[2]) or found[3]
        return found[0] if value is None else value

    def _source(self, text: str) -> None:
        for line in re.split("[\n\0]", text):
            for name in _FILE_NAME.findall(line) if len(line) < 1000 else ():
                self.shared.add(self._path(name)) if _GUARD.search(line) else self._name(name)

    def _text(self, word: str) -> str:
        path = self._path(word)
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_PROGRAM:
                with open(path, errors="replace") as file:
                    return file.read()
        return ""

    def _name(self, word: str) -> None:
        """Of a pattern, the folder."""
        word = os.path.dirname(word.partition("*")[0]) if "*" in word else word
        if word and len(word) < 1000 and not re.search(r"[$`\n\0]|://", word):
            self.names[self._path(word)] = None

    def _path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, os.path.expanduser(word)))
