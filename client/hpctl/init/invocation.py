"""Finds the user's own Python code in a command, and the arguments that it gets."""

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from msgspec import Struct

from hpctl.studyfile.node import parse_number
from hpctl.studyfile.script_parsing import find_module, import_roots, interpreter
from hpd.protocol.python_command import is_python, program_name, without_env

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_TOOL = re.compile(r"(trl|axolotl|llamafactory|lmf)(-cli|\.(cli|scripts)\b.*)?")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Invocation(Struct):
    head: list[str]  # up to the script, module or program
    given: list[str]
    source: Path | None = None  # None for a program that is not the user's own
    tool: str = ""  # the fine-tuning tool that it is instead

    @property
    def target(self) -> str:
        return self.head[-1]

    @property
    def is_module(self) -> bool:
        return self.head[-2:-1] == ["-m"]

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2] if self.is_module else Path(self.target).stem

    @property
    def python(self) -> list[str]:
        """The command that starts its interpreter, with any `env` or `uv run`, but no launcher."""
        for at, word in enumerate(self.head[:-1]):
            if is_python([word]):
                return self.head[: at + 1]
            if word == "-m" or program_name(word) in _LAUNCHERS:
                return [*self.head[:at], interpreter()]
        return [*self.head[:-1], interpreter()]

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
    end = len(words) - len(without_env(words)) + 1
    may_run_python = False
    for at, word in enumerate(words):
        if tool := _TOOL.fullmatch(program_name(word)):  # often run in a clone of its source
            name = tool[1].replace("lmf", "llamafactory")
            return Invocation(words[: at + 1], words[at + 1 :], tool=name)
        if may_run_python and words[at - 1] == "-m":
            end = at + 1
            if source := _runnable(word):
                return Invocation(words[:end], words[end:], source)
        elif may_run_python and word.endswith(".py"):
            return Invocation(words[: at + 1], words[at + 1 :], Path(word))
        may_run_python |= is_python([word]) or program_name(word) in (*_LAUNCHERS, "run")
    return Invocation(words[:end], words[end:], _entry_point(words[:end][-1]))


def _runnable(module: str) -> Path | None:
    roots = import_roots()
    return find_module(f"{module}.__main__", roots) or find_module(module, roots)


def _entry_point(program: str) -> Path | None:
    """The module that a console script calls, if that is in the user's project."""
    path = shutil.which(program)
    if not path or os.path.getsize(path) > 1000 or not os.access(path, os.R_OK):
        return None
    called = re.search(r"(?m)^from ([\w.]+) import", Path(path).read_text(errors="replace"))
    return find_module(called[1], import_roots()) if called else None
