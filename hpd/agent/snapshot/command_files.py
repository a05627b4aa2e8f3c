"""Reads a command, and the shell scripts that it names, for the files and modules that it uses."""

import os
import re
import shutil
from collections.abc import Iterable
from itertools import pairwise

from hpd.agent.snapshot.interpreter_probe import Interpreter
from hpd.agent.snapshot.shell_scripts import keep_hook
from hpd.agent.snapshot.source_files import CONFIG, located
from hpd.protocol.command import render
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import (
    inner_command,
    is_python,
    parse_python,
    program_name,
    runner_of,
    without_env,
)
from hpd.protocol.spec import Choice, Constant, StudySpec, Submitter
from hpd.trial import shebang, shell_syntax
from hpd.trial.files.path_classification import PYTHON, is_installed
from hpd.trial.files.unwrapped import read_small

_MOST_WORDS, _LARGEST_WRAPPER = 2000, 2**18
_WORD = re.compile(r"[\w./~+@-]+")
_SHELL_SHEBANG = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")
_PYTHON_SHEBANG = re.compile(rb"#!.*\bpython")
#: What trials are likely to write to. That it changes says nothing about the code.
_OUTPUT_OPTION = re.compile(
    r"-o|-+(\w+[-_])*(?<!h[eo]ld-)(out|output|outfile|log|logfile|save|results?)\b(?!-(of|from)\b).*"
)
_OUTPUT_FILE = re.compile(r".*\.(log|out|db|sqlite3?|lock)")
SCRIPT = re.compile(r".*\.(sh|bash|R|r|jl|js|pl|rb|lua)")
_DATA_OPTION = re.compile(r"data([-_]?set)?([-_]?(dir|path|root|folder))?$|input|corpus")
_MADE_DATA_OPTION = re.compile(r"cache|out(put)?\b|out(put)?_|save|metadata")
#: Of the files that a shell script or a parameter names, only these are taken to be code.
_CODE_FILE = re.compile(rf"{SCRIPT.pattern}|.*\.(py|ya?ml|toml|ini|cfg|conf|gin|env)")
_HIDES_HOOK = re.compile(
    rf"\b{PYTHON}\s+(-[A-Za-z]+\s+)*?-[bBdOPqRsuv]*[IES]|\benv\s+(-i\b|-u\s*PYTHONPATH)"
    r"|\bunset\s.*PYTHONPATH|\bPYTHONPATH=(?!\S*\$\{?(PYTHONPATH|HPD_RUNTIME))"
)
#: After these, a bare `python` is not the one on the submitter's PATH.
_CHOOSES_PYTHON = re.compile(
    r'\b(activate\b|PATH=(?!"?\$\{?PATH)|conda\s|uv\s+run\b|module\s+load\b)'
)
#: What these print is made from the files that they are given, which they leave as they are.
_FILTER = re.compile(
    r"cat|cut|[ef]?grep|[gm]?awk|sed|head|tail|sort|uniq|shuf|paste|join|wc|[jy]q|(z|bz|xz)cat"
)
_IN_PLACE = re.compile(r"-[a-zA-Z]?i.*|--in-?place.*|-o|--output.*")
_HARMLESS = ("echo", "printf", "for", *shell_syntax.TESTS)


def which(program: str, cwd: str, search: str) -> str | None:
    folders = [os.path.join(cwd, x) for x in search.split(":")]
    if "/" in program:
        program = os.path.join(cwd, program)
    return shutil.which(program, path=":".join(folders)) if "\0" not in program else None


def is_for_one_command(path: str) -> bool:
    """For `uv run --with`, uv makes a thin environment each time, and deletes it afterwards."""
    return re.search(r"/builds-v\d+/\.tmp\w+/", path) is not None


class Mentions:
    def __init__(self, spec: StudySpec, submitter: Submitter) -> None:
        self._cwd = submitter.cwd
        self.env = {os.fsdecode(name): os.fsdecode(value) for name, value in submitter.env.items()}
        self.argv = render(spec.command, {}, trial_dir="/dev/null", params_file="", env=self.env)
        words = without_env(self.argv)
        settings = self.argv[1 : len(self.argv) - len(words)]
        self.env |= {name: value for name, _, value in (x.partition("=") for x in settings)}
        self._search = self.env.get("PATH", os.defpath)
        self.runner = runner_of(self.argv)
        #: The Python that the runner gives the command, if it has one and has said so.
        self.runners_python = None
        self.program = self.which(words[0]) if words else None
        if self.runner:
            words = self.runner.command
            self.runners_python = Interpreter.ask_runner(self.runner, self._cwd, self.env)
        self.scripts: list[str] = []  # of Python
        self.notebooks: dict[str, str] = {}  # with the name that the user gave
        self.modules: list[str] = []
        self.folders: list[str] = []  # that Python may import from
        self.others: list[str] = []  # the files that are not Python
        self.values: list[str] = []  # the other files that are values of a parameter
        self.data: list[str] = []  # folders of input
        self.pythons: list[str | None] = []  # that a shell script or a `#!` line calls for
        #: Files that a shell script writes, or that follow an option such as `--output`.
        self.generated: set[str] = set()
        self.hides_hook = False  # a Python may start without hpd's `sitecustomize`
        self.sets_pythonpath: set[str] = set()  # shell scripts that hide it unless they are frozen
        self._words_left = _MOST_WORDS
        self._read = dict.fromkeys(self._existing(_makefiles(words), [self._cwd]), "code")
        self._touched: set[str] = set()  # the files that a shell script may write
        values = _text_values(spec)
        self._arguments = [*words[1:], *(value for _, value in values)]

        if given := self.runners_python:
            self._cwd, self._search = given.cwd, given.search
            self.folders.append(given.cwd)
            self.pythons += [] if is_for_one_command(given.executable) else [given.executable]
        program = self.which(words[0]) if words else None
        self.interpreter = program if is_python(words) else self._python_of(program)
        self._read_command(words, program)
        for name, value in values:
            self._read_value(name, value)

    def read_by_shell(self) -> dict[str, str]:
        """The files whose content a shell itself uses, each with "code" or "data"."""
        return {path: kind for path, kind in self._read.items() if path not in self._touched}

    def which(self, program: str) -> str | None:
        return which(program, self._cwd, self._search)

    def _python_of(self, program: str | None) -> str | None:
        """A console script names its own in its first line. Any other has the one on PATH."""
        words = (program and shebang.expand(program, self._cwd, self._search)) or []
        named = is_python(words) and self.which(inner_command(words)[0])
        return named or self.which("python") or self.which("python3")

    def _read_command(self, words: list[str], program: str | None) -> None:
        if (python := parse_python(words)) and python.is_module:
            self.modules.append(python.target)
        elif python:
            self._file(python.target, is_run=True)
        elif is_python(words):
            self.hides_hook = bool(_HIDES_HOOK.match(" ".join(["python", *words[1:]])))
        elif program and not is_for_one_command(program):
            self._file(program, is_run=is_python(shebang.expand(program, self._cwd, "") or []))
            self.pythons += [self.interpreter] if located(program) in self.scripts else []
        runs_python = (is_python(words) and not python) or launcher_of(self.argv) is not None
        for before, word in pairwise(words):
            if " " in word and re.fullmatch(r"-\w*c", before):
                self._shell_text(word, self._cwd)
            elif before in ("-m", "--module") or (runs_python and word.isidentifier()):
                self.modules.append(word)
            option, is_joined, value = word.rpartition("=")
            if not is_joined:
                option = before if before.startswith("-") and "=" not in before else ""
            option = option.replace("_", "-")
            if not (_OUTPUT_OPTION.fullmatch(option) or _OUTPUT_FILE.fullmatch(value)):
                self._file(value, is_run=value.endswith(".ipynb") and runs_python)
                self._data(option, value)
            elif not (value.endswith(".py") or CONFIG.fullmatch(value)):  # as in --log-config
                self._generates([value], [self._cwd])

    def _read_value(self, name: str, value: str) -> None:
        if _CODE_FILE.fullmatch(value):
            self._file(value)
            return
        self._data(name, value)
        if not _OUTPUT_OPTION.fullmatch(f"--{name.replace('_', '-')}"):
            self.values += self._existing([value], [self._cwd])

    def _file(self, word: str, is_run: bool = False) -> None:
        self._words_left -= 1
        path = os.path.join(self._cwd, word)
        if self._words_left < 0 or "\0" in path or "${" in word:
            return
        if is_run and word.endswith(".ipynb"):
            self.notebooks[located(path)] = word
        elif is_run and os.path.isdir(path):
            self.folders.append(os.path.realpath(path))
            self._file(f"{path}/__main__.py")
        elif os.path.isfile(path):
            path = located(path)
            if path in (*self.scripts, *self.others, *self.notebooks):
                return
            text = read_small(path, _LARGEST_WRAPPER) or b""
            is_source = is_run and b"\0" not in text and not word.endswith((".zip", ".pyz"))
            is_source |= word.endswith(".py") or bool(_PYTHON_SHEBANG.match(text))
            if is_source and not is_installed(path):
                self.scripts.append(path)
                return
            self.others.append(path)
            if word.endswith((".sh", ".bash")) or _SHELL_SHEBANG.match(text):
                script = text.decode(errors="replace")
                self.sets_pythonpath |= {path} if keep_hook(script) != script else set()
                self._shell_text(script, os.path.dirname(path))

    def _data(self, option: str, word: str) -> None:
        path = os.path.normpath(os.path.join(self._cwd, word))
        is_input = _DATA_OPTION.search(option) and not _MADE_DATA_OPTION.search(option)
        self.data += [path] if is_input and os.path.isdir(path) else []

    def _shell_text(self, text: str, folder: str) -> None:
        """Code counts wherever its name is spelt out, even in a quotation or a here-document."""
        text = re.sub(r"(?m)^\s*#.*", "", text)
        self.hides_hook |= bool(_HIDES_HOOK.search(keep_hook(text)))
        words = _WORD.findall(re.sub(r'\$\w+"?/|[})]"?/', " ", text))[:_MOST_WORDS]
        bases = dict.fromkeys([self._cwd, folder])  # the folders that a name may be relative to
        chooses_python = _CHOOSES_PYTHON.search(text)
        for before, word in pairwise(["", *words]):
            if before == "-m":
                self.modules.append(word)
            elif is_python([word]) and ("/" in word or not chooses_python):
                self.pythons.append(self.which(word))
            for path in [os.path.join(base, word) for base in bases]:
                if _CODE_FILE.fullmatch(word):
                    self._file(path)
                elif word.endswith(".ipynb") and is_python([before]) and os.path.isfile(path):
                    self._file(path, is_run=True)
                elif before in ("cd", "PYTHONPATH") and os.path.isdir(path):
                    self.folders.append(os.path.realpath(path))
                    bases[path] = None
        self._shell_calls(text, list(bases))

    def _shell_calls(self, text: str, bases: list[str]) -> None:
        """Finds the files that the shell itself reads and writes, where no Python sees it."""
        code, read, touched = list[str](), list[str](), list[str]()
        shell = shell_syntax.Shell(self.env, self._arguments)
        for call in shell.calls(text):
            words = call.command.words
            self._generates(_written_by(call.command), bases)
            for operator, target in call.redirections:
                (read if operator == "<" else touched).append(target)
            program, *given = call.argv or ["echo"]
            is_in_place = any(map(_IN_PLACE.fullmatch, given))
            if at := shell_syntax.code_at([x.unquoted for x in words]):
                self._shell_calls(words[at].unquoted, bases)
            if program in (".", "source") or shell_syntax.is_shell(program):
                code += shell.expand(words[1]) if words[1:] else []
            elif _FILTER.fullmatch(program_name(program)) and not is_in_place:
                is_saved = any(how in (">", ">>", ">|") for how, _ in call.redirections)
                # Otherwise it only shows the file in the log.
                read += given if call.is_captured or call.is_piped or is_saved else []
            elif program not in _HARMLESS and not is_python([program]):
                code += _makefiles(call.argv)
                touched += [x.rpartition("=")[2] for x in given]
        self._read |= dict.fromkeys(self._existing(read, bases), "data")
        self._read |= dict.fromkeys(self._existing(code, bases), "code")
        self._touched.update(self._existing(touched, bases))

    def _existing(self, names: list[str], bases: Iterable[str]) -> list[str]:
        paths = [os.path.join(base, name) for name in names[:_MOST_WORDS] for base in bases]
        return [located(path) for path in paths if os.path.isfile(path)]

    def _generates(self, names: list[str], bases: Iterable[str]) -> None:
        paths = [os.path.join(base, name) for name in names if "\0" not in name for base in bases]
        self.generated.update(located(path) for path in paths if not os.path.isdir(path))


def _text_values(spec: StudySpec) -> list[tuple[str, str]]:
    """Each text that a parameter may be, with the parameter's name."""
    domains = [(x.path[-1], x.domain) for x in spec.parameters]
    values = [(name, x) for name, y in domains if isinstance(y, Choice) for x in y.values]
    values += [(name, x.value) for name, x in domains if isinstance(x, Constant)]
    return [(name, value) for name, value in values if isinstance(value, str)]


def _written_by(command: shell_syntax.Command) -> list[str]:
    """Only names that are spelt out count, since a file that is listed here is not frozen."""
    argv = [x.unquoted for x in command.words]
    names = [x.unquoted for how, x in command.redirections if ">" in how and "&" not in how]
    programs = set(map(program_name, argv[:-1]))  # it may follow `sudo` or `gsutil`
    if programs & {"cp", "mv", "ln"} or ("sed" in programs and any(x[:2] == "-i" for x in argv)):
        names.append(argv[-1])
    elif "tee" in programs:
        names += argv[1:]
    return [x for x in names if re.fullmatch(r"[\w./][\w./-]*", x)]


def _makefiles(argv: list[str]) -> list[str]:
    if not argv or program_name(argv[0]) not in ("make", "gmake"):
        return []
    options = dict(pairwise(argv))
    names = [options["-f"]] if "-f" in options else ["GNUmakefile", "makefile", "Makefile"]
    return [f"{options['-C']}/{name}" for name in names] if "-C" in options else names
