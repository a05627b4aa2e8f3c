"""Reads a command, and the scripts that it runs, for the paths that it names outside Python.

Nothing can make such a program's reads follow, so trials take turns at a path that it names, once
that path is seen to be written.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

from hpd.trial import shell_syntax
from hpd.trial.files.path_classification import PYTHON, words
from hpd.trial.files.unwrapped import read_small
from hpd.trial.shell_syntax import TESTS, Command, Word

_MOST_NAMES, _LARGEST_PROGRAM, _DEEPEST, _LONGEST_LINE = 200, 2**22, 3, 1000
_PYTHON = re.compile(rf"{PYTHON}|torchrun|accelerate|deepspeed|hpctl|wandb|tensorboard|pip3?")
_WITHOUT_HOOK = re.compile(r"-[A-Za-z]*[IES][A-Za-z]*")
#: These neither read a file that they name, nor replace it.
_HARMLESS = words(
    """mkdir echo printf ls du df touch git chmod set unset trap sleep date which
    dirname basename realpath readlink conda module for case ln flock nvidia-smi cd tee [ [[ test"""
)
_READERS = words("cat wc grep head tail cut sort awk jq yq ls find diff md5sum sha256sum")
_FETCHERS = words("wget curl tar unzip gunzip 7z gdown kaggle aws gsutil hf")
_OUTPUT_OPTION = re.compile(r"-[oO]|--?(out|output|save)([-_](file|dir|path|model))?")
_SETTING = re.compile(r"""([\w-]+)["']?[ \t]*[:=][ \t]*["']?([^\s"',#{}\[]+)""")
_LOG = re.compile(r".*(\.out|\.err|log[^/]*)|/dev/.*")
_PYTHON_SCRIPT = re.compile(r"[\w.-]+\.py\b|(?<=-m )[\w.]+")
# These read the text of a program in any other language.
_SOURCE_FILE = re.compile(r".*\.(py|R|r|jl|m?js|pl|rb|lua|m)")
_FILE_NAME = re.compile(r"(?<![\w./$%{}-])[\w./-]*\w\.[A-Za-z]\w{0,11}(?![\w(%{$])")
_EXISTENCE_TEST = re.compile(r"(?i)exist|is_?file")
_BEFORE_WRITTEN_NAME = re.compile(
    r"""(?i)((write|save|dump)[\w.]*\s*\((\([^()]*\)|[^()])*|(?<![=>-])>["', ]*)$"""
)
_AFTER_WRITTEN_NAME = re.compile(r"""["']\s*,\s*["']w""")


def named_by(argv: list[str], cwd: str, environ: Mapping[str, str]) -> Names:
    shell = shell_syntax.Shell(environ)
    names = Names(cwd, shell, environ.get("HPD_CONFIG"))
    names.command(shell.without_prefix(argv), 0)
    names.tested.update(names.made_if_missing)
    names.shared.update(filter(names.used.get, names.tested))
    names.used = dict([x for x in names.used.items() if x[0] not in names.shared][:_MOST_NAMES])
    return names


def runs_python(argv: list[str]) -> bool:
    """Whether it starts a Python that loads hpd's start-up hook."""
    is_python = bool(argv and _PYTHON.fullmatch(os.path.basename(argv[0])))
    return is_python and not _WITHOUT_HOOK.fullmatch("".join(argv[1:2]))


def _guards(commands: list[Command]) -> Iterator[tuple[Word, int, int]]:
    """For each `if [ ! -f X ]` or `[ -f X ] ||` that makes something, yields X and where the
    guarded text starts and ends."""
    for at, test in enumerate(commands):
        argv = [x.text for x in test.words if x.text not in ("]", "]]")]
        is_if = len(argv) == 4 and argv[1] == "!" and "if" in [x.text for x in test.prefix[-1:]]
        is_guard = test.separator in ";\n" if is_if else len(argv) == 3 and test.separator == "||"
        if not (is_guard and argv[0] in TESTS and argv[-2] in ("-e", "-d", "-f", "-s")):
            continue
        nesting = {"if": 1, "fi": -1} if is_if else {"{": 1, "(": 1, "}": -1, ")": -1}
        depth, end, work = int(is_if), test.end, []
        for prefix, given, redirections, separator, end in commands[at + 1 :]:  # noqa: B007
            program = "".join(x.text for x in given[:1])
            depth += sum(nesting.get(x, 0) for x in [*(x.text for x in prefix), program, separator])
            only_prints = program == "echo" and all("&" in how for how, _ in redirections)
            if not only_prints and program not in ("", "mkdir", "fi", "}", *TESTS):
                work.append(program)
            if depth <= 0 and (is_if or separator not in ("&&", "||", "|")):
                break
        if work and work[0] not in ("sleep", "exit", "continue", "break"):
            yield test.words[len(argv) - 1], test.end, end


def _is_written(argv: list[str], at: int) -> bool | None:
    program, option = os.path.basename(argv[0]), argv[at].rpartition("=")[0] or argv[at - 1]
    if program in ("rm", "mv") or _OUTPUT_OPTION.fullmatch(option):
        return program != "grep"
    if program in ("cp", "rsync", "install"):
        return at == len(argv) - 1
    if program in ("sed", "perl"):
        return any(x.startswith(("-i", "-pi", "--in-place")) for x in argv)
    return False if program in _READERS and "-f" not in argv[at - 1] else None


class Names:
    """Collects the paths that commands name, by what is done with them."""

    def __init__(self, cwd: str, shell: shell_syntax.Shell, config: str | None = None) -> None:
        self._cwd, self._shell, self._config = cwd, shell, config
        #: Each path, with whether the program writes it: yes, no, or None if that is not known.
        self.used: dict[str, bool | None] = {}
        self.shared: set[str] = set()  # it appends to these, or makes them if they are missing
        self.read_back: set[str] = set()  # it reads these after a program may have written them
        self.tested: set[str] = set()  # it looks for these before it does anything with them
        #: Each such path, with the Python scripts that it runs only afterwards.
        self.made_if_missing: dict[str, set[str]] = {}
        self.fetches = False  # it downloads or unpacks something

    def command(self, argv: list[str], depth: int, is_captured: bool = False) -> None:
        program = os.path.basename(argv[0]) if argv else "echo"
        if program == "cd" and argv[1:] and "$" not in argv[1]:
            self._cwd = os.path.join(self._cwd, argv[1])
        for option, word in zip(argv, argv[1:]) if program in TESTS else ():
            if option in ("-e", "-f", "-s"):
                self._test(word)
        if program in ("rm", "mv"):  # it was looked for in order to be rid of it
            self.tested.difference_update(map(self._path, argv))
        if "-nc" in argv or (program == "tee" and "-a" in argv):
            self.shared.update(map(self._path, argv))
        self.fetches |= program in _FETCHERS or "clone" in argv[1:2]
        if program not in _HARMLESS or (program == "ls" and is_captured):
            self._arguments(argv, depth)

    def _arguments(self, argv: list[str], depth: int) -> None:
        is_shell = shell_syntax.is_shell(argv[0]) or argv[0] in ("source", ".")
        code_at = shell_syntax.code_at(argv) if is_shell else None
        for at, word in enumerate(argv):
            if runs_python(argv[at:]):  # perhaps behind `srun` or the like
                return None
            if at + 1 == code_at:
                return self._script(argv[at + 1], argv[at + 2 :], depth)
            is_run = "/" in word if at == 0 else all(x[:1] in "-" for x in argv[1:at])
            text = self._text(word) if is_run and depth < _DEEPEST else ""
            shebang = text.partition("\n")[0] if text.startswith("#!") else ""
            if "python" in shebang and at == 0:
                return None
            if text and (is_shell or shebang.endswith("sh") or word.endswith(".sh")):
                return self._script(text, argv[at:], depth)
            if text and (at == 0 or _SOURCE_FILE.fullmatch(word)):
                self._other_language(text)
            elif word.rpartition("=")[2] == self._config:
                for key, value in _SETTING.findall(self._text(self._config)):
                    self._name(value if _OUTPUT_OPTION.fullmatch(f"--{key}") else "", True)
            elif at and (not word.startswith("-") or "=" in word):
                self._name(word.rpartition("=")[2], _is_written(argv, at))
        return None

    def _script(self, text: str, arguments: list[str], depth: int) -> None:
        self._shell.variables.update({str(at): [word] for at, word in enumerate(arguments)})
        with contextlib.suppress(RecursionError):
            for call in self._shell.calls(text):
                is_log = any("&" in operator for operator, _ in call.redirections)  # as in 2>&1
                for operator, target in call.redirections:
                    if operator.endswith(">>"):
                        self.shared.add(self._path(target))
                    elif operator == "<":
                        self._name(target, False)
                    elif ">" in operator and not (is_log or _LOG.fullmatch(target)):
                        self._name(target, True)
                self.command(call.argv, depth + 1, call.is_captured)
            for word, start, end in _guards(shell_syntax.parse(text, is_partial=True)):
                if "$" not in (path := self._shell.expand(word)[0]):
                    after, before = (_PYTHON_SCRIPT.findall(x) for x in (text[end:], text[:end]))
                    self.made_if_missing[self._path(path)] = set(after) - set(before)
                    block, variables = Names(self._cwd, self._shell), dict(self._shell.variables)
                    block._script(text[start:end], [], depth)
                    self._shell.variables = variables
                    self.shared |= {x for x, y in block.used.items() if y is not False}

    def _other_language(self, text: str) -> None:
        for line in re.split("[\n\0]", text):
            for name in _FILE_NAME.finditer(line) if len(line) < _LONGEST_LINE else ():
                if _EXISTENCE_TEST.search(line):
                    self._test(name[0])
                is_saved = _BEFORE_WRITTEN_NAME.search(line, 0, name.start())
                is_opened_to_write = _AFTER_WRITTEN_NAME.match(line, name.end())
                self._name(name[0], True if is_saved or is_opened_to_write else None)

    def _text(self, word: str) -> str:
        return (read_small(self._path(word), _LARGEST_PROGRAM) or b"").decode(errors="replace")

    def _test(self, word: str) -> None:
        if self._path(word) not in self.used:
            self.tested.add(self._path(word))
        self._name(word, False)

    def _name(self, word: str, is_written: bool | None) -> None:
        """A pattern stands for its folder."""
        word = os.path.dirname(word.partition("*")[0]) if "*" in word else word
        if word and len(word) < _LONGEST_LINE and not re.search(r"[$`\n\0]|://", word):
            known = self.used.get(path := self._path(word), False)
            if known is None and is_written is False:
                self.read_back.add(path)
            self.used[path] = known or (known if is_written is False else is_written)

    def _path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, os.path.expanduser(word)))
