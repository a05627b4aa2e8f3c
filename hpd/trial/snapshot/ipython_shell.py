"""Stands in for IPython's shell in a notebook, whose magics are translated into calls of it."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import Any

#: Line magics that only concern a notebook's looks, or the person at the keyboard.
IGNORED = {
    *("aimport", "autoreload", "autosave", "clear", "colors", "config", "debug", "gui", "hist"),
    *("history", "load_ext", "lsmagic", "matplotlib", "pdb", "pdoc", "pinfo", "pinfo2", "pprint"),
    *("precision", "psource", "reload_ext", "tb", "tensorboard", "tensorflow_version", "timeit"),
    *("unload_ext", "watermark", "who", "who_ls", "whos", "xmode"),
}
INSTALLERS = {"conda", "mamba", "micromamba", "pip", "uv"}
COMMANDS = {"cat", "cp", "ls", "mkdir", "mv", "rm", "rmdir"}
SUPPORTED = {"cd", "env", "pwd", "run", "set_env"}
#: A shell command that changes the environment, which all trials share.
INSTALLS = re.compile(
    r"(?:^|[\s;&|/(])(?:pip[\d.]*|conda|mamba|micromamba|apt|apt-get|yum|dnf|brew|uv|poetry|npm)"
    r"\s+(?:-\S+\s+)*(?:env\s+)?(?:install|uninstall|remove|update|upgrade|add|sync)\b"
)
_FIELD = re.compile(r"\$\$|\{\{|\}\}|\$\{[^{}]*\}|\$(\w+)|\{([^{}]+)\}")


class Shell:
    def __init__(self) -> None:
        self.config: dict[str, Any] = {}
        self._clocks: list[float] = []

    def system(self, command: str) -> None:
        """As in Jupyter, a command that fails does not stop the notebook."""
        if not INSTALLS.search(command):
            _run(_expand(command))

    def getoutput(self, command: str) -> list[str]:
        return str(_run(_expand(command), stdout=-1, stderr=-2).stdout).splitlines()

    def run_line_magic(self, name: str, line: str) -> Any:
        if name in IGNORED or name in INSTALLERS:
            return None
        line = _expand(line).strip()
        if name in COMMANDS:
            _run(f"{name} {line}")
        elif name == "pwd":
            return os.getcwd()
        elif name == "cd":
            os.chdir(os.path.expanduser(re.sub(r"^-q\s*", "", line).strip("'\"") or "~"))
            sys.path.insert(0, os.getcwd())  # a kernel imports from wherever it is
        elif name in ("env", "set_env"):
            variable, value = split_setting(line)
            if value is None:
                return os.environ[variable] if variable else dict(os.environ)
            os.environ[variable] = value
        elif name == "run":
            _run_script(line, sys._getframe(1).f_globals)
        else:
            raise RuntimeError(f"%{name} needs IPython. Write it as plain Python.")
        return None

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        if name in ("bash", "sh"):
            _run(body, name).check_returncode()
        elif name == "writefile":
            _write(_expand(line), body)
        else:
            raise RuntimeError(f"%%{name} needs IPython. Write it as plain Python.")

    def start_clock(self) -> None:
        self._clocks.append(time.perf_counter())

    def stop_clock(self) -> None:
        # With a colon, as IPython has it, this would pass for a metric.
        print(f"Wall time {time.perf_counter() - self._clocks.pop():.3g} s")


shell = Shell()


def get_ipython() -> Shell:
    return shell


def split_setting(line: str) -> tuple[str, str | None]:
    """`A=b` and `A b` set a variable, and `A` asks for it."""
    name, *value = re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1)
    return name, value[0] if value else None


def _expand(text: str) -> str:
    """Fills in `$name` and `{expression}` from the cell. Unknown ones are left to the shell."""
    frame = sys._getframe(2)

    def fill(found: re.Match[str]) -> str:
        if found[0] in ("$$", "{{", "}}"):
            return found[0][0]
        names = {**frame.f_globals, **frame.f_locals}
        try:
            return str(names[found[1]] if found[1] else eval(found[2], names))
        except Exception:
            return found[0]

    return _FIELD.sub(fill, text)


def _run(command: str, program: str | None = None, **options: Any) -> Any:
    import shutil
    import subprocess

    sys.stdout.flush()
    argv = [program or shutil.which("bash") or "sh", "-c", command]
    return subprocess.run(argv, text=True, errors="replace", **options)


def _run_script(line: str, namespace: dict[str, Any]) -> None:
    import runpy
    import shlex

    words = shlex.split(line)
    is_interactive = words[0] == "-i"
    before, sys.argv = sys.argv, words[is_interactive:]
    try:
        made = runpy.run_path(sys.argv[0], namespace if is_interactive else None, "__main__")
    finally:
        sys.argv = before
    namespace.update((name, value) for name, value in made.items() if name[:2] != "__")


def _write(path: str, text: str) -> None:
    """Writes it whole or not at all, as other trials are reading it."""
    path = os.path.expanduser(path.strip().strip("'\""))
    scratch = f"{path}.{os.getpid()}"
    with open(scratch, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(scratch, path)
