"""Reads a command, and the shell scripts that it names, for the files and modules that it uses."""

import os
import re
import shutil
from collections.abc import Iterable
from itertools import pairwise

from hpd.agent.snapshot.shell_reads import ShellReads, makefiles
from hpd.agent.snapshot.shell_scripts import keep_hook
from hpd.agent.snapshot.source_files import CONFIG, located, read_small
from hpd.protocol.command import render
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import is_python, parse_python, without_env
from hpd.protocol.spec import Choice, Constant, StudySpec, Submitter
from hpd.trial.snapshot.reader import is_installed

_MOST_WORDS, _LARGEST_WRAPPER = 2000, 2**18
_WORD = re.compile(r"[\w./~+@-]+")
_SHELL = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")
_PYTHON = re.compile(rb"#!.*\bpython")
#: What trials are likely to write to. That it changes says nothing about the code.
_OUTPUT_OPTION = re.compile(
    r"-o|-+(\w+[-_])*(?<!h[eo]ld-)(out|output|outfile|log|logfile|save|results?)\b(?!-(of|from)\b).*"
)
_OUTPUT_FILE = re.compile(r".*\.(log|out|db|sqlite3?|lock)")
SCRIPT = re.compile(r".*\.(sh|bash|R|r|jl|js|pl|rb|lua)")
_DATA_OPTION = re.compile(r"data([-_]?set)?([-_]?(dir|path|root|folder))?$|input|corpus")
_MADE = re.compile(r"cache|out(put)?\b|out(put)?_|save|metadata")
#: Of the files that a shell script names, only these are taken to be its input.
_INPUT_FILE = re.compile(r".*\.(sh|bash|R|r|jl|js|pl|rb|lua|ya?ml|toml|ini|cfg|conf|gin|env)")
_HIDES_HOOK = re.compile(
    r"\bpython[\d.]*\s+(-[A-Za-z]+\s+)*?-[bBdOPqRsuv]*[IES]|\benv\s+(-i\b|-u\s*PYTHONPATH)"
    r"|\bunset\s.*PYTHONPATH|\bPYTHONPATH=(?!\S*\$\{?(PYTHONPATH|HPD_RUNTIME))"
)
#: After these, a bare `python` is not the one on the submitter's PATH.
_CHOOSES_PYTHON = re.compile(
    r'\b(activate\b|PATH=(?!"?\$\{?PATH)|conda\s|uv\s+run\b|module\s+load\b)'
)
_GENERATES = re.compile(
    r"""(?:>\s*|\btee\s+(?:-a\s+)?"""
    r"""|\b(?:cp|mv|ln|sed\s+-i)\b(?:'[^'\n]*'|"[^"\n]*"|[^;&|\n'"])*\s)"""
    r"""["']?([\w./-]+)["']?\s*(?:$|[;&|<)]|\d?>)""",
    re.M,
)


def which(program: str, cwd: str, search: str) -> str | None:
    folders = [os.path.join(cwd, x) for x in search.split(":")]
    if "/" in program:
        program = os.path.join(cwd, program)
    return shutil.which(program, path=":".join(folders)) if "\0" not in program else None


class Mentions:
    def __init__(self, spec: StudySpec, submitter: Submitter) -> None:
        self._cwd = submitter.cwd
        self.env = {os.fsdecode(name): os.fsdecode(value) for name, value in submitter.env.items()}
        argv = render(spec.command, {}, trial_dir="/dev/null", params_file="", env=self.env)
        words = without_env(argv)
        settings = argv[1 : len(argv) - len(words)]
        self.argv = argv
        self.env |= {name: value for name, _, value in (x.partition("=") for x in settings)}
        self.scripts: list[str] = []
        self.notebooks: dict[str, str] = {}  # with the name that the user gave
        self.modules: list[str] = []
        self.folders: list[str] = []
        self.others: list[str] = []
        #: Other files that are values of a parameter.
        self.values: list[str] = []
        #: Folders of input.
        self.data: list[str] = []
        #: Interpreters that a shell script or a `#!` line calls for.
        self.pythons: list[str | None] = []
        #: Files that a shell script writes, or that follow an option such as `--output`.
        self.generated: set[str] = set()
        #: Whether a Python may start without hpd's `sitecustomize`.
        self.hides_hook = False
        #: Shell scripts that hide it unless they are frozen.
        self.replacers: set[str] = set()
        self._budget = _MOST_WORDS
        self._read: dict[str, str] = {}
        self._touched: set[str] = set()
        values = [x.domain.values for x in spec.parameters if isinstance(x.domain, Choice)]
        values += [[x.domain.value] for x in spec.parameters if isinstance(x.domain, Constant)]
        self._arguments = [*words[1:], *(x for each in values for x in each if isinstance(x, str))]
        self._read |= dict.fromkeys(self._existing(makefiles(words), [self._cwd]), "code")

        program = self.program = self.which(words[0]) if words else None
        self.interpreter = program if is_python(argv) else self._python_beside(program)
        if python := parse_python(words):
            if python.is_module:
                self.modules.append(python.target)
            else:
                self._file(python.target, is_run=True)
        elif is_python(argv):
            self.hides_hook = bool(_HIDES_HOOK.match(" ".join(["python", *words[1:]])))
        elif program:
            self._file(program)
            self.pythons += [self.interpreter] if located(program) in self.scripts else []
        runs_python = (is_python(argv) and not python) or launcher_of(argv) is not None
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
                self._generates(value, [self._cwd])
        for parameter in spec.parameters:
            domain = parameter.domain
            choices = domain.values if isinstance(domain, Choice) else []
            for value in [domain.value] if isinstance(domain, Constant) else choices:
                if isinstance(value, str) and (value[-3:] == ".py" or _INPUT_FILE.fullmatch(value)):
                    self._file(value)
                elif isinstance(value, str):
                    self._data(parameter.path[-1], value)
                    option, path = parameter.path[-1].replace("_", "-"), f"{self._cwd}/{value}"
                    path = value if value.startswith("/") else path
                    if not _OUTPUT_OPTION.fullmatch(f"--{option}") and os.path.isfile(path):
                        self.values.append(located(path))

    def read_by_shell(self) -> dict[str, str]:
        """Each is "code" or "data"."""
        return {path: kind for path, kind in self._read.items() if path not in self._touched}

    def which(self, program: str) -> str | None:
        return which(program, self._cwd, self.env.get("PATH", os.defpath))

    def _python_beside(self, program: str | None) -> str | None:
        """A console script's is in its first line. For anything else, the one on PATH."""
        text = (program and read_small(program, _LARGEST_WRAPPER)) or b""
        named = re.match(rb"#!(/\S*/python[\d.]*)\s", text)
        return os.fsdecode(named[1]) if named else self.which("python") or self.which("python3")

    def _file(self, word: str, is_run: bool = False) -> None:
        self._budget -= 1
        path = os.path.join(self._cwd, word)
        if self._budget < 0 or "\0" in path or "${" in word:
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
            is_source |= word.endswith(".py") or bool(_PYTHON.match(text))
            if is_source and not is_installed(path):
                self.scripts.append(path)
                return
            self.others.append(path)
            if word.endswith((".sh", ".bash")) or _SHELL.match(text):
                script = text.decode(errors="replace")
                self.replacers |= {path} if keep_hook(script) != script else set()
                self._shell_text(script, os.path.dirname(path))

    def _data(self, option: str, word: str) -> None:
        path = os.path.normpath(os.path.join(self._cwd, word))
        if _DATA_OPTION.search(option) and not _MADE.search(option) and os.path.isdir(path):
            self.data.append(path)

    def _shell_text(self, text: str, folder: str) -> None:
        text = re.sub(r"(?m)^\s*#.*", "", text)
        self.hides_hook |= bool(_HIDES_HOOK.search(keep_hook(text)))
        words = _WORD.findall(re.sub(r'\$\w+"?/|[})]"?/', " ", text))[:_MOST_WORDS]
        bases = dict.fromkeys([self._cwd, folder])
        chooses_python = _CHOOSES_PYTHON.search(text)
        for before, word in zip(["", *words], words, strict=False):
            if before == "-m":
                self.modules.append(word)
            elif is_python([word]) and ("/" in word or not chooses_python):
                self.pythons.append(self.which(word))
            for path in [os.path.join(base, word) for base in bases]:
                if word.endswith(".py") or _INPUT_FILE.fullmatch(word):
                    self._file(path)
                elif word.endswith(".ipynb") and is_python([before]) and os.path.isfile(path):
                    self._file(path, is_run=True)
                elif before in ("cd", "PYTHONPATH") and os.path.isdir(path):
                    self.folders.append(os.path.realpath(path))
                    bases[path] = None
        for name in _GENERATES.findall(text):
            self._generates(name, bases)
        reads = ShellReads(text, self.env, self._arguments)
        self._read |= dict.fromkeys(self._existing(reads.read, bases), "data")
        self._read |= dict.fromkeys(self._existing(reads.code, bases), "code")
        self._touched.update(self._existing(reads.touched, bases))

    def _existing(self, names: list[str], bases: Iterable[str]) -> list[str]:
        paths = [os.path.join(base, name) for name in names[:_MOST_WORDS] for base in bases]
        return [located(path) for path in paths if os.path.isfile(path)]

    def _generates(self, name: str, bases: Iterable[str]) -> None:
        paths = [os.path.join(base, name) for base in bases if "\0" not in name]
        self.generated.update(located(path) for path in paths if not os.path.isdir(path))
