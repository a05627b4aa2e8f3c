"""Adapts what is submitted from a Jupyter kernel, whose environment is not a shell's."""

import os
import re
import sys
from collections.abc import Mapping

from hpd.protocol.command import escape
from hpd.protocol.python_command import without_env

# What a kernel sets for its cells' sake. Forced colours would end up in logs and printed metrics.
_FOR_CELLS = (b"CLICOLOR", b"CLICOLOR_FORCE", b"FORCE_COLOR", b"PYDEVD_USE_FRAME_EVAL")
_CELL_BACKEND = re.compile(rb"inline|ipykernel|ipympl|widget|nbagg|notebook", re.IGNORECASE)


def is_running() -> bool:
    """Whether this process is a kernel."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell is not None and getattr(get_shell(), "kernel", None) is not None


def for_trials(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Also for `!hpctl submit` in a cell, which inherits the kernel's variables."""
    if not is_running() and b"JPY_PARENT_PID" not in variables:
        return dict(variables)
    env = {
        name: value
        for name, value in variables.items()
        if name not in _FOR_CELLS and not name.startswith(b"JPY_")
    }
    if _CELL_BACKEND.search(env.get(b"MPLBACKEND", b"")):
        del env[b"MPLBACKEND"]
    if is_running() and (
        sys.prefix != sys.base_prefix or os.path.isdir(f"{sys.prefix}/conda-meta")
    ):
        # Jupyter does not activate a kernel's environment, so its torchrun may not be on PATH.
        programs = os.fsencode(os.path.dirname(sys.executable))
        path = env.get(b"PATH", os.fsencode(os.defpath))
        env[b"PATH"] = path if path.split(b":")[0] == programs else programs + b":" + path
    return env


def with_its_python(command: list[str]) -> list[str]:
    """In a kernel, a bare `python` is the interpreter that runs the cells."""
    words = without_env(command)
    if not is_running() or words[:1] not in (["python"], ["python3"]):
        return command
    return [*command[: -len(words)], escape(sys.executable), *words[1:]]
