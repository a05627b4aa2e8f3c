"""Freezes shell scripts, by rewriting the commands that run or source them.

Which copy a path stands for is decided as the trial runs, by small scripts that lie beside them.
A shell reads a script as it goes, so it runs the copy even if nothing has been edited yet. Bash
lets a script assign BASH_SOURCE if that came from the environment, so a copy takes the real name.
"""

import marshal
import os
import re
import shlex
from collections.abc import Iterable

from hpd.protocol.python_command import is_python, program_name
from hpd.trial import shell_syntax
from hpd.trial.files.unwrapped import read_small
from hpd.trial.shell_syntax import Word

_LARGEST = 2**18
#: Prints the copy of $2, to `run` or `source` as $1 says. $3 is bash's version, if that is asking.
_FINDER = """case $2 in */*) folder=${2%/*}/ ;; *) folder=. ;; esac
kind=$1 name=$2 bash=$3
serve() {
    [ "${name##*/}" = "${1##*/}" ] || return 0
    [ "$folder" -ef "${1%/*}/" ] || { [ ! -e "$folder" ] && [ ! -e "${1%/*}/" ]; } || return 0
    command -p grep -qszxF -e "$1" "${HPD_INPUTS%/*}/written" && return
    # Bash reads a sourced file at once, so no later edit can reach it.
    [ "$kind" = source ] && [ "$bash" ] && command -p cmp -s "$name" "$0-text-$2" && return
    printf %s "$0-$kind-$2"
    exit
}
"""
#: Is given a shell's command, and puts the copy in place of word $hpd_at. Only bash 5 can set $0.
_STARTER = r"""eval "hpd_name=\${$hpd_at}"
hpd_copy=$(/bin/sh "$HPD_CODE/shell" run "$hpd_name")
[ "$hpd_copy" = "$hpd_name" ] && return
for hpd_word do
    shift
    case $((hpd_at -= 1)),${BASH_VERSION-} in
    0,[5-9].*) set -- "$@" "$hpd_copy" ;;
    0,*) set -- "$@" -c '{ case $- in *x*) set +x; hpd_trace="set -x; " ;; esac; } 2>/dev/null
eval "${hpd_trace-}$(command -p cat "$HPD_CODE/'"${hpd_copy##*/}"'")"' "$hpd_name" ;;
    *) set -- "$@" "$hpd_word" ;;
    esac
done
[ -z "${BASH_VERSION-}" ] || set -- /usr/bin/env "BASH_SOURCE=$hpd_name" "$@"
"""
_START = shlex.quote('hpd_at=$0; [ -z "$HPD_CODE" ] || . "$HPD_CODE/shell-start"; exec "$@"')
_SOURCE = '"$({{ /bin/sh "$HPD_CODE/shell" source {} "${{BASH_VERSION-}}"; }} 2>/dev/null)"'
_TAKE_NAME = "BASH_ARGV0=$BASH_SOURCE; BASH_SOURCE[0]=$0; export -n BASH_SOURCE"
_OPTION = re.compile(r"[-+][abefhlmuvxBCEHPT]*o?|--(login|noprofile|norc|posix)")

#: The name of each frozen script, with the words of its `#!` line if it can run by itself.
Names = dict[str, list[str]]


class ShellScripts:
    def __init__(self, argv: list[str], candidates: Iterable[str]) -> None:
        """Freezes those of the `candidates` that the command is seen to run, at any depth."""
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
            parts[f"shell-text-{number}"] = text
            parts[f"shell-run-{number}"] = _after_bash_code(_TAKE_NAME, text)
            parts[f"shell-source-{number}"] = _after_bash_code(
                f"BASH_SOURCE[0]={shlex.quote(path)}", text
            )
        parts |= {"shell": finder + 'printf %s "$name"\n', "shell-start": _STARTER}
        names = {"shell-names": marshal.dumps(sorted(self._names.items()), 2)}
        return names | {x: os.fsencode(text) for x, text in parts.items()} if self.files else {}


def names_at(place: str) -> Names:
    try:
        with open(f"{place}/shell-names", "rb") as file:
            return dict(marshal.loads(file.read()))
    except FileNotFoundError:
        return {}


def redirect(argv: list[str], names: Names) -> list[str]:
    """Returns the command, changed to run the frozen copies."""
    is_affected = names or any("PYTHONPATH=" in word for word in argv)
    return _Rewriter(names).command(argv) if is_affected else argv


def keep_hook(text: str) -> str:
    """Where the text replaces PYTHONPATH, hpd's folder stays in front, as it does after `env`."""
    for command in reversed(shell_syntax.parse(text)):
        for word in reversed(command.prefix):
            name, _, value = word.text.partition("=")
            if name == "PYTHONPATH" and not re.search(r"\$\{?(PYTHONPATH|HPD_RUNTIME)", value):
                kept = '"$HPD_RUNTIME"' + (f":{value}" if value.strip("'\"") else "")
                text = f"{text[: word.start]}{name}={kept}{text[word.end :]}"
    return text


def _after_bash_code(code: str, text: str) -> str:
    """Puts the code ahead of the text, on its first line so that line numbers stay. A function
    notes its file's name as it is parsed, so one that begins on that line is moved to the next."""
    has_function = re.match(r"[^#\n]*(\(\)|\bfunction\b)", text) and "BASH_SOURCE" in text
    end = "\n" if has_function else " "
    return f'{{ [ -z "${{BASH_VERSION-}}" ] || {{ {code}; }} || :; }} 2>/dev/null;{end}{text}'


def _interpreter_of(text: bytes) -> list[str]:
    first = os.fsdecode(text.partition(b"\n")[0])
    words = [x for x in first[2:].split() if x != "-S"] if first.startswith("#!") else []
    words = words[1:] if words and program_name(words[0]) == "env" else words
    is_shell = words and shell_syntax.is_shell(words[0])
    return words if is_shell and all(map(_OPTION.fullmatch, words[1:2])) else []


class _Rewriter:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.run: set[str] = set()
        self.handled: set[str] = set()

    def command(self, argv: list[str]) -> list[str]:
        argv = list(argv)
        if at := shell_syntax.code_at(argv):
            argv[at] = self.text(keep_hook(argv[at]))
            shells = [i for i in range(at) if program_name(argv[i]) == "bash"]
            if shells and '/shell" source ' in argv[at]:
                argv[at] = f"{{ BASH_SOURCE=(); }} 2>/dev/null; {argv[at]}"
                argv[shells[-1] : shells[-1]] = "/usr/bin/env", "BASH_SOURCE="
            return argv
        line = shlex.join(argv)
        changed = self.text(line)
        return argv if changed == line else shlex.split(changed)

    def text(self, text: str) -> str:
        for prefix, words, *_ in reversed(shell_syntax.parse(text)):
            if not any(is_python([x.name]) or x.name.endswith(".py") for x in (*prefix, *words)):
                self.handled.update(x.name.rpartition("=")[2] for x in (*prefix, *words))
            if words and (edit := self._edit(words)):
                text = text[: edit.start] + edit.text + text[edit.end :]
        return text

    def _edit(self, words: list[Word]) -> Word | None:
        first, at = words[0], 1
        if first.text in (".", "source"):
            if words[1:] and self._is_frozen(script := words[1]):
                return script._replace(text=_SOURCE.format(script.text))
        elif shell_syntax.is_shell(first.name):
            while at < len(words) and _OPTION.fullmatch(words[at].text):
                at += 1 + words[at].text.endswith("o")
            if at < len(words) and self._is_frozen(words[at]):
                return Word(f"{first.text} -c {_START} {at + 1} ", first.start, first.start)
        elif "/" in first.text and self._names.get(first.name) and self._is_frozen(first):
            shell = list(map(shlex.quote, self._names[first.name]))
            start = f"{shell[0]} -c {_START} {len(shell) + 1} {' '.join(shell)} "
            return Word(start, first.start, first.start)
        return None

    def _is_frozen(self, word: Word) -> bool:
        is_frozen = word.name in self._names and not word.text.startswith("*")  # a case's pattern
        self.run |= {word.name} if is_frozen else set()
        return is_frozen
