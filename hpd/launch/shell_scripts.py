"""Freezes shell scripts, by rewriting the commands that run or source them.

`bash run.sh` becomes `bash -c 'eval "$(...)"' run.sh`, which reads the copy and keeps `$0`. Which
copy a path stands for is decided as the trial runs, by a small script that lies beside them.
"""

import marshal
import os
import re
import shlex
from collections.abc import Iterable
from itertools import takewhile

from hpd.launch.gathering import read_small
from hpd.protocol.python_command import is_python, program_name
from hpd.trial import shell_syntax
from hpd.trial.shell_syntax import Word

_LARGEST = 2**18
_SHELL = re.compile(r"(ba|da|z|k)?sh")
_LOOKUP = '/bin/sh "$HPD_CODE/shell"'
_TEXT = f'$({_LOOKUP} run "$0" 2>/dev/null || command -p cat "$0" || echo exit 127)'
_FINDER = """case $2 in */*) folder=${2%/*}/ ;; *) folder=. ;; esac
name=$2 kind=$1
serve() {
    [ "${name##*/}" = "${1##*/}" ] || return 0
    [ "$folder" -ef "${1%/*}/" ] || { [ ! -e "$folder" ] && [ ! -e "${1%/*}/" ]; } || return 0
    command -p grep -qszxF -e "$1" "${HPD_INPUTS%/*}/written" && return
    [ "$kind" = run ] && command -p cat "$0-run-$2" || printf %s "$0-source-$2"
    exit
}
"""
_SOURCE_NAME = re.compile(r"\$BASH_SOURCE\b|(\$\{)BASH_SOURCE\b(?:\[0\])?(?!\[)")
#: What may stand before a command's name.
_PREFIX = re.compile(
    r"\w+=.*|[!{]|if|then|elif|else|do|while|until|time|exec|(/usr/bin/)?env|nohup|nice|setsid"
    r"|timeout|\d[\d.]*[smhd]?",
    re.S,
)
_SETS = re.compile(r"export|declare|typeset|local|-x")
_OPTION = re.compile(r"[-+][abefhlmuvxBCEHPT]*o?|--(login|noprofile|norc|posix)")

#: By the names of the frozen scripts, the words of the `#!` line of those that run by themselves.
Names = dict[str, list[str]]


class ShellScripts:
    def __init__(self, argv: list[str], candidates: Iterable[str]) -> None:
        """Takes those of the `candidates` that the command is seen to run, at any depth."""
        texts = {x: text for x in candidates if (text := read_small(x, _LARGEST)) is not None}
        texts = {path: text for path, text in texts.items() if b"\0" not in text}
        names: Names = {}
        for path, text in texts.items():
            words = _interpreter_of(text) if os.access(path, os.X_OK) else []
            name = os.path.basename(path)
            names[name] = words if names.get(name, words) == words else []
        rewriter = _Rewriter(names)
        rewriter.command(argv)
        self.files: dict[str, bytes] = {}
        self._rewritten: dict[str, str] = {}
        while new := [x for x in texts if program_name(x) in rewriter.run and x not in self.files]:
            for path in new:
                self.files[path] = texts[path]
                self._rewritten[path] = rewriter.text(keep_hook(os.fsdecode(texts[path])))
        self._names = {name: words for name, words in names.items() if name in rewriter.run}
        #: The names of files that they give to programs other than Python.
        self.handled = rewriter.handled

    def parts(self) -> dict[str, bytes]:
        """The files that go beside the frozen code."""
        parts, finder = {}, _FINDER
        for number, (path, text) in enumerate(sorted(self._rewritten.items())):
            finder += f"serve {shlex.quote(path)} {number}\n"
            parts[f"shell-run-{number}"] = _named(text, "0")
            own = f"hpd_script_{number}"
            parts[f"shell-source-{number}"] = f"{own}={shlex.quote(path)}; {_named(text, own)}"
        parts["shell"] = finder + '[ "$kind" = source ] && printf %s "$name"\n'
        names = {"shell-names": marshal.dumps(sorted(self._names.items()), 2)}
        return names | {x: os.fsencode(text) for x, text in parts.items()} if self.files else {}


def names_at(place: str) -> Names:
    try:
        with open(f"{place}/shell-names", "rb") as file:
            return dict(marshal.loads(file.read()))
    except FileNotFoundError:
        return {}


def redirect(argv: list[str], names: Names) -> list[str]:
    """The command, changed to run the frozen copies."""
    is_affected = names or any("PYTHONPATH=" in word for word in argv)
    return _Rewriter(names).command(argv) if is_affected else argv


def keep_hook(text: str) -> str:
    """Where the text replaces PYTHONPATH, hpd's folder stays in front, as it does after `env`."""
    try:
        commands = [x.words for x in shell_syntax.commands(text)]
    except (IndexError, RecursionError):
        return text
    for words in reversed(commands):
        setters = takewhile(lambda x: _PREFIX.fullmatch(x.text) or _SETS.fullmatch(x.text), words)
        for word in reversed(list(setters)):
            name, _, value = word.text.partition("=")
            if name == "PYTHONPATH" and not re.search(r"\$\{?(PYTHONPATH|HPD_RUNTIME)", value):
                kept = '"$HPD_RUNTIME"' + (f":{value}" if value.strip("'\"") else "")
                text = f"{text[: word.start]}{name}={kept}{text[word.end :]}"
    return text


def _named(text: str, variable: str) -> str:
    """BASH_SOURCE would name the copy, or nothing."""
    return _SOURCE_NAME.sub(lambda x: f"${{{variable}" + ("" if x[1] else "}"), text)


def _interpreter_of(text: bytes) -> list[str]:
    first = os.fsdecode(text.partition(b"\n")[0])
    words = [x for x in first[2:].split() if x != "-S"] if first.startswith("#!") else []
    words = words[1:] if words and program_name(words[0]) == "env" else words
    is_shell = words and _SHELL.fullmatch(program_name(words[0]))
    return words if is_shell and all(map(_OPTION.fullmatch, words[1:2])) else []


class _Rewriter:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.run: set[str] = set()
        self.handled: set[str] = set()

    def command(self, argv: list[str]) -> list[str]:
        argv = list(argv)
        for at in range(2, len(argv)):
            is_code = re.fullmatch(r"-[a-z]*c", argv[at - 1])
            if is_code and any(_SHELL.fullmatch(program_name(word)) for word in argv[:at]):
                argv[at] = self.text(keep_hook(argv[at]))
                return argv
        line = shlex.join(argv)
        changed = self.text(line)
        return argv if changed == line else shlex.split(changed)

    def text(self, text: str) -> str:
        try:
            commands = [x.words for x in shell_syntax.commands(text)]
        except (IndexError, RecursionError):  # what is not understood is left as it is
            return text
        for words in reversed(commands):
            if not any(is_python([x.name]) or x.name.endswith(".py") for x in words):
                self.handled.update(word.name.rpartition("=")[2] for word in words)
            while words and _PREFIX.fullmatch(words[0].text.strip("'")):
                words = words[1:]
            if words and (edit := self._edit(words)):
                text = text[: edit.start] + edit.text + text[edit.end :]
        return text

    def _edit(self, words: list[Word]) -> Word | None:
        first, at = words[0], 1
        if first.text in (".", "source"):
            if words[1:] and self._is_frozen(script := words[1]):
                return script._replace(text=f'"$({_LOOKUP} source {script.text})"')
        elif _SHELL.fullmatch(first.name):
            while at < len(words) and _OPTION.fullmatch(words[at].text):
                at += 1 + words[at].text.endswith("o")
            if at < len(words) and self._is_frozen(words[at]):
                return Word(_evaluating([x.text for x in words[:at]]), first.start, words[at].start)
        elif "/" in first.text and self._names.get(first.name) and self._is_frozen(first):
            shell = list(map(shlex.quote, self._names[first.name]))
            return Word(_evaluating(shell), first.start, first.start)
        return None

    def _is_frozen(self, word: Word) -> bool:
        is_frozen = word.name in self._names and not word.text.startswith("*")  # a case's pattern
        self.run |= {word.name} if is_frozen else set()
        return is_frozen


def _evaluating(shell: list[str]) -> str:
    """With -x, the shell would print the whole script as the argument of `eval`."""
    options = [re.sub(r"^(-[a-zA-Z]*)x", r"\1", word) for word in shell[1:]]
    tracing = "set -x; " * (options != shell[1:])
    code = shlex.quote(f'eval "{tracing}{_TEXT}"')
    return " ".join([shell[0], *(x for x in options if x != "-"), "-c", code, ""])
