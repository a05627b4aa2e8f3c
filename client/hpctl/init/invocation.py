"""Finds the user's own Python code in a command, and the arguments that it gets."""

import contextlib
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpctl.studyfile.node import parse_number
from hpctl.studyfile.script_parsing import find_module, import_roots, interpreter
from hpd.protocol.config_file import ConfigFile
from hpd.protocol.errors import Refusal
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import (
    inner_command,
    is_python,
    parse_python,
    program_name,
    runner_of,
    without_env,
)
from hpd.trial import shebang
from hpd.trial.files.unwrapped import read_small

_TOOL = re.compile(r"(trl|axolotl|llamafactory|lmf)(-cli|\.(cli|scripts)\b.*)?")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Invocation(Struct):
    head: list[str]  # up to the script, module or program
    given: list[str]
    is_module: bool
    source: Path | None = None  # None for a program that is not the user's own
    tool: str = ""  # the fine-tuning tool that it is instead

    @property
    def target(self) -> str:
        return self.head[-1]

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2] if self.is_module else Path(self.target).stem

    @property
    def python(self) -> list[str]:
        """The command that starts its interpreter, with any `env` or `uv run`, but no launcher."""
        runner, inner = runner_of(self.head), inner_command(self.head)
        env = self.head[: len(self.head) - len(without_env(self.head))]
        own = [] if runner else shebang.expand(inner[0], "", os.environ.get("PATH", "")) or []
        python = next((x for x in [*inner, *own] if is_python([x])), interpreter())
        return [*env, *(runner.words if runner else ()), python]

    def init_command(self) -> str:
        """How to ask for this draft again, such that more arguments may follow."""
        if self.head[:-1] in ([interpreter()], [interpreter(), "-m"]):
            return shlex.join(["hpctl", "init", *self.head[1:], "--", *self.given])
        return shlex.join(["hpctl", "init", "--", *self.head, *self.given])

    def settings(self) -> dict[str, Any]:
        """What the arguments set, as `--name value`, `--name=value`, `--name` or `name=value`."""
        found: dict[str, Any] = {}
        for word, following in zip(self.given, [*self.given[1:], "--"], strict=False):
            name, equals, text = word.partition("=")
            if not equals:
                text = "true" if following.startswith("--") else following
            if equals or word.startswith("--"):
                number = parse_number(text)
                value = _WORDS.get(text.lower(), text) if number is None else number
                found[setting_name(name.lstrip("-+~"))] = value
        return found


def setting_name(name: str) -> str:
    """The same for each spelling. LightningCLI lets a command leave out `init_args`."""
    return name.replace("-", "_").replace(".init_args.", ".")


def read_invocation(words: list[str]) -> Invocation:
    """`words` are a whole command, or what would follow `python`."""
    if words[0] == "-m":
        words = [interpreter(), *words]
    elif words[0].endswith(".py"):
        words = [interpreter(), re.sub("^-", "./-", words[0]), *words[1:]]
    elif re.match(r"\w+=", words[0]):
        words = ["env", *words]
    count, is_module = _find_target(inner_command(words) or words)
    end, runner = len(words) - count, runner_of(words)
    found = Invocation(words[:end], words[end:], is_module)
    folder = Path(runner.directory if runner else "")
    roots = [folder / x for x in import_roots()]
    if tool := _TOOL.fullmatch(program_name(found.target)):  # often run in a clone of its source
        found.tool = tool[1].replace("lmf", "llamafactory")
    elif is_module:
        main = find_module(f"{found.target}.__main__", roots)
        found.source = main or find_module(found.target, roots)
    elif found.target.endswith(".py"):
        found.source = folder / found.target
    elif module := _entry_point(found.target, folder):
        found.source = find_module(module, roots)
    return found


def _find_target(words: list[str]) -> tuple[int, bool]:
    """How many words follow the script, module or program, and whether it is a module."""
    options = len(words)  # where those of a launcher or an interpreter begin
    for at, word in enumerate(words):  # past any program such as `nice`
        if launcher := launcher_of(words[at:]):
            options = min(options, at + launcher[1])
        elif python := parse_python(words[at:]):
            return python.arguments, python.is_module
        elif is_python([word]):
            options = min(options, at + 1)
        is_module = at > options and words[at - 1] in ("-m", "--module")
        is_script = at >= options and word.endswith(".py")
        if is_module or is_script or _TOOL.fullmatch(program_name(word)):
            return len(words) - at - 1, is_module
    return len(words) - 1, False


def _entry_point(program: str, folder: Path) -> str | None:
    """The module that a console script calls. A runner installs it only when it first runs."""
    with contextlib.suppress(Refusal):
        declared = ConfigFile.read(str(folder / "pyproject.toml")).leaves()
        for table in ("project", "tool.poetry"):
            if called := declared.get(f"{table}.scripts.{program}"):
                return str(called).partition(":")[0].strip()
    path = shutil.which(program) or shutil.which(program, path=folder / ".venv/bin")
    text = read_small(path, 1000) if path else None
    imported = re.search(rb"(?m)^from ([\w.]+) import", text or b"")
    return imported[1].decode() if imported else None
