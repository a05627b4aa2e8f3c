"""Asks the user's interpreter where it imports from, and git what is checked out."""

import ast
import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from hpd.protocol.runners import Runner
from hpd.trial.files.path_classification import is_installed, is_within

#: In seconds. A runner may first have to install the project.
_TIMEOUT, _RUNNER_TIMEOUT = 3.0, 600.0
# It imports nothing from the current folder. The maps are those of setuptools and `editables`.
_PROBE = """import sys, os
maps = [getattr(x, "MAPPING", {}) for name, x in sys.modules.items() if "__editable__" in name]
maps += [getattr(x, "_redirections", {}) for x in sys.meta_path]
print("\\nhpd " + ascii({
    "version": sys.version_info[:2], "path": sys.path[1:] if "" in sys.path[:1] else sys.path,
    "standard": os.path.dirname(os.__file__), "editable": dict(y for x in maps for y in x.items()),
    "executable": sys.executable, "search": os.environ.get("PATH", ""), "cwd": os.getcwd(),
}), flush=True)"""
# As `sitecustomize`, it answers in place of the script, and not for a Python that builds a package.
_IN_PLACE_OF_SCRIPT = """import os, sys
if open("/proc/self/cmdline", "rb").read().split(b"\\0")[-2] == os.fsencode(%a):
    sys.path.remove(os.path.dirname(__file__))
    try: exec(%a)
    finally: os._exit(0)"""
# Only `-c` would look in the current folder. A script that looks there has its code frozen.
_WHERE_IS_MODULE = """import sys
sys.path = [x for x in sys.path if x]
import importlib.util
print(importlib.util.find_spec(sys.argv[1]).origin or "")"""


class Interpreter(Struct):
    version: tuple[int, int] = (0, 0)
    path: list[str] = []
    standard: str = ""
    editable: dict[str, str] = {}
    executable: str = ""
    search: str = ""  # its PATH
    cwd: str = ""

    @classmethod
    def ask(cls, python: str, cwd: str, env: dict[str, str]) -> "Interpreter | None":
        return cls._decode(_output([python, "-c", _PROBE], cwd, env) or "")

    @classmethod
    def ask_runner(cls, runner: Runner, cwd: str, env: dict[str, str]) -> "Interpreter | None":
        """The one that the runner gives its command."""
        with tempfile.TemporaryDirectory() as folder:
            words = ["python", "-c", _PROBE]
            if runner.is_given_script:
                words = runner.command[1:2]
                Path(folder, "sitecustomize.py").write_text(_IN_PLACE_OF_SCRIPT % (*words, _PROBE))
                env = env | {"PYTHONPATH": f"{folder}:{env.get('PYTHONPATH', '')}".rstrip(":")}
            return cls._decode(_output([*runner.words, *words], cwd, env, _RUNNER_TIMEOUT) or "")

    @classmethod
    def _decode(cls, answer: str) -> "Interpreter | None":
        with contextlib.suppress(ValueError, SyntaxError, msgspec.ValidationError):
            line = answer.rpartition("\nhpd ")[2].partition("\n")[0]
            return msgspec.convert(ast.literal_eval(line), cls)
        return None

    def own_folders(self) -> list[str]:
        others = (x for x in self.path if not is_installed(x) and os.path.isdir(x))
        return [x for x in others if not is_within(x, self.standard)]

    def has(self, package: str) -> bool:
        return any(os.path.isdir(f"{folder}/{package}") for folder in self.path)


def module_path(python: str | None, name: str, cwd: str, env: dict[str, str]) -> str | None:
    answer = python and _output([python, "-c", _WHERE_IS_MODULE, name], cwd, env)
    return answer.splitlines()[-1] if answer else None


def library_path(name: str, cwd: str, env: dict[str, str]) -> str | None:
    """Where the dynamic loader finds a shared library."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.join(cwd, folder, name) for folder in folders]
    cache = _output(["/sbin/ldconfig", "-p"], cwd, {}) or ""
    paths += re.findall(rf"^\s*{re.escape(name)} .* => (.+)", cache, re.M)
    return next(filter(os.path.exists, paths), None)


def ancestor_with(folder: str, *names: str) -> str | None:
    while not any(os.path.lexists(f"{folder}/{name}") for name in names):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def git_state(folder: str, used: list[str], env: dict[str, str]) -> tuple[str | None, bool | None]:
    """The commit, and whether a tracked file differs from it or one of `used` is untracked."""
    top = ancestor_with(folder, ".git")
    git = ["git", "--no-optional-locks", "--literal-pathspecs"]
    commit = top and _output([*git, "rev-parse", "--verify", "HEAD"], top, env)
    if not top or not commit:
        return None, None
    changes = _output([*git, "status", "--porcelain", "--untracked-files=no"], top, env)
    inside = [path for path in used if path.startswith(top + "/")][:200]
    if changes == "" and inside:
        changes = _output([*git, "ls-files", "-o", "--exclude-standard", "--", *inside], top, env)
    return commit.strip(), None if changes is None else bool(changes)


def _output(
    argv: list[str], cwd: str, env: dict[str, str], timeout: float = _TIMEOUT
) -> str | None:
    # A submission may come from inside a trial, and this is no part of that one.
    env = {x: value for x, value in env.items() if x == "HPD_HOME" or not x.startswith("HPD_")}
    null = subprocess.DEVNULL
    try:
        # Not a pipe, which something that it starts might hold open.
        with open(os.memfd_create("answer"), "rb") as file:
            streams: dict[str, Any] = {"stdin": null, "stdout": file, "stderr": null}
            subprocess.run(argv, cwd=cwd, env=env, timeout=timeout, check=True, **streams)
            file.seek(0)
            return file.read(2**20).decode(errors="replace")
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
