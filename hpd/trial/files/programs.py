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
_READERS = words("cat wc grep head tail cut sort awk jq yq ls find diff md5sum sha256sum")
_FETCHERS = words("wget curl tar unzip gunzip 7z gdown kaggle aws gsutil hf")
_OUTPUT_OPTION = re.compile(r"-[oO]|--?(out|output|save)([-_](file|dir|path|model))?")
_NO_WORK = (
    r"(?!\s*(?:mkdir\b[^;&\n]*(?:[;\s]*fi\b|;?\s*\Z)|sleep|exit|continue|break"
    r"|\{?\s*echo[^;\n]*[;\s]*exit))"
)
_IF_MISSING = re.compile(
    rf"\bif\s+(?:\[+|test)\s+!\s+-[edfs]\s+([^\s;]+)[\s\];]*then{_NO_WORK}"
    rf"|(?:\[+|test)\s+-[edfs]\s+(\S+)[\s\]]*\|\|(?!\s*mkdir[^&\n]*(?:\n|\Z)){_NO_WORK}"
)
_SCRIPT = re.compile(r"[\w.-]+\.py\b|(?<=-m )[\w.]+")
_PREFIXES = words(
    "env exec time nohup nice export local if then else elif do while until ! { uv run"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}]*))?\})")
_FILE_NAME = re.compile(r"(?<![\w./$%{}-])[\w./-]*\w\.[A-Za-z]\w{0,11}(?![\w(%{$])")
_SUBSTITUTION = re.compile(r"[$<]\((.*)\)|`(.*)`", re.S)
_TESTS = ("[", "[[", "test")
_GUARD = re.compile(r"(?i)exist|is_?file")
#: What stands before the name of a file that a program writes, and what may stand after it.
_WRITING = re.compile(
    r"""(?i)((write|save|dump)[\w.]*\s*\((\([^()]*\)|[^()])*|(?<![=>-])>["', ]*)$"""
)
_MODE = re.compile(r"""["']\s*,\s*["']w""")
_LOG = re.compile(r".*(\.out|\.err|log[^/]*)|/dev/.*")


class Names:
    def __init__(self) -> None:
        #: Each path, with whether the program writes it: yes, no, or None if that is not known.
        self.used: dict[str, bool | None] = {}
        self.shared: set[str] = set()  # it appends to these, or makes them if they are missing
        self.read_back: set[str] = set()  # it reads these after a program may have written them
        self.tested: set[str] = set()  # it looks for these before it does anything with them
        #: What it makes if that is missing, each with the Python scripts that it runs afterwards.
        self.wanted: dict[str, set[str]] = {}
        self.fetches = False  # it downloads or unpacks something


def named_by(argv: list[str], cwd: str, environ: Mapping[str, str]) -> Names:
    reader = _Reader(cwd, dict(environ))
    reader.command(argv, 0)
    names = reader.names
    names.tested.update(names.wanted)
    names.shared.update(filter(names.used.get, names.tested))
    names.used = dict([x for x in names.used.items() if x[0] not in names.shared][:_MOST_NAMES])
    return names


def runs_python(argv: list[str]) -> bool:
    """With hpd's start-up hook."""
    is_python = bool(argv and _PYTHON.fullmatch(os.path.basename(argv[0])))
    return is_python and not _WITHOUT_HOOK.fullmatch("".join(argv[1:2]))


def _end_of_block(text: str, start: int, closer: str) -> int:
    """Of what follows `then` or `||`."""
    if closer == "}" and not text[start:].lstrip().startswith(("{", "(")):
        return start + len(re.split(r"(?<![\\&|])\n|;", text[start:])[0])
    depth = int(closer == "fi")
    for found in re.finditer(r"\b(?:(if)|fi)\b" if depth else r"([{(])|[})]", text[start:]):
        depth += 1 if found[1] else -1
        if not depth:
            return start + found.end()
    return len(text)


def _writes(argv: list[str], at: int) -> bool | None:
    program, option = os.path.basename(argv[0]), argv[at].rpartition("=")[0] or argv[at - 1]
    if program in ("rm", "mv") or _OUTPUT_OPTION.fullmatch(option):
        return program != "grep"
    if program in ("cp", "rsync", "install"):
        return at == len(argv) - 1
    if program in ("sed", "perl"):
        return any(x.startswith(("-i", "-pi", "--in-place")) for x in argv)
    return False if program in _READERS and "-f" not in argv[at - 1] else None


class _Reader:
    def __init__(self, cwd: str, variables: dict[str, str]) -> None:
        self._cwd, self._variables = cwd, variables
        self.names = Names()
        self._is_captured = False  # what the command prints is put into another

    def command(self, argv: list[str], depth: int) -> None:
        while argv and (argv[0] in _PREFIXES or _ASSIGNMENT.fullmatch(argv[0])):
            if found := _ASSIGNMENT.fullmatch(argv[0]):
                self._variables[found[1]] = found[2]
            argv = argv[1:]
        program = os.path.basename(argv[0]) if argv else "echo"
        if program == "cd" and argv[1:] and "$" not in argv[1]:
            self._cwd = os.path.join(self._cwd, argv[1])
        for option, word in zip(argv, argv[1:]) if program in _TESTS else ():
            if option in ("-e", "-f", "-s"):
                self._test(word)
        if program in ("rm", "mv"):  # it was looked for in order to be rid of it
            self.names.tested.difference_update(map(self._path, argv))
        if "-nc" in argv:
            self.names.shared.update(map(self._path, argv))
        self.names.fetches |= program in _FETCHERS or "clone" in argv[1:2]
        is_harmless = program in _HARMLESS and not (program == "ls" and self._is_captured)
        if is_harmless or program in _TESTS or program == "cd":
            return
        if program == "tee":
            is_appending = "-a" in argv
            self.names.shared.update(map(self._path, argv[1:] if is_appending else []))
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
                self._name(word.rpartition("=")[2], _writes(argv, at))

    def _shell(self, text: str, arguments: list[str], depth: int) -> None:
        self._variables.update({str(at): word for at, word in enumerate(arguments)})
        with contextlib.suppress(IndexError, RecursionError):
            for command in shell_syntax.commands(text):
                is_log = any("&" in operator for operator, _ in command.redirections)
                for operator, word in command.redirections:
                    target = self._expanded(word.text, depth)
                    if operator == ">>":
                        self.names.shared.add(self._path(target))
                    elif operator == "<" or not (is_log or _LOG.fullmatch(target)):
                        self._name(target, operator != "<")
                self.command([self._expanded(x.text, depth) for x in command.words], depth + 1)
            for found in _IF_MISSING.finditer(text):
                if "$" not in (path := self._expanded(found[1] or found[2], depth)):
                    end = _end_of_block(text, found.end(), "fi" if found[1] else "}")
                    after, before = (set(_SCRIPT.findall(x)) for x in (text[end:], text[:end]))
                    self.names.wanted[self._path(path)] = after - before
                    block = _Reader(self._cwd, dict(self._variables))
                    block._shell(text[found.end() : end], [], depth)
                    self.names.shared.update(
                        x for x, y in block.names.used.items() if y is not False
                    )

    def _expanded(self, word: str, depth: int) -> str:
        for inner in _SUBSTITUTION.findall(word):
            outer, self._is_captured = self._is_captured, True
            self._shell("".join(inner), [], depth)
            self._is_captured = outer
        with contextlib.suppress(ValueError):
            word = " ".join(shlex.split(word))
        return _VARIABLE.sub(self._value, word)

    def _value(self, found: re.Match[str]) -> str:
        value = self._variables.get(found[1] or found[2]) or found[3]
        return found[0] if value is None else value

    def _source(self, text: str) -> None:
        for line in re.split("[\n\0]", text):
            for name in _FILE_NAME.finditer(line) if len(line) < 1000 else ():
                if _GUARD.search(line):
                    self._test(name[0])
                is_written = _WRITING.search(line, 0, name.start()) or _MODE.match(line, name.end())
                self._name(name[0], True if is_written else None)

    def _text(self, word: str) -> str:
        path = self._path(word)
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_PROGRAM:
                with open(path, errors="replace") as file:
                    return file.read()
        return ""

    def _test(self, word: str) -> None:
        if self._path(word) not in self.names.used:
            self.names.tested.add(self._path(word))
        self._name(word, False)

    def _name(self, word: str, is_written: bool | None = None) -> None:
        """Of a pattern, the folder."""
        word = os.path.dirname(word.partition("*")[0]) if "*" in word else word
        if word and len(word) < 1000 and not re.search(r"[$`\n\0]|://", word):
            known = self.names.used.get(path := self._path(word), False)
            if known is None and is_written is False:
                self.names.read_back.add(path)
            self.names.used[path] = known or (known if is_written is False else is_written)

    def _path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, os.path.expanduser(word)))
