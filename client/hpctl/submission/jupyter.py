"""Adapts what is submitted from a Jupyter kernel, whose environment is not a shell's."""

import os
import re
import sys
from collections.abc import Mapping

from hpctl.terminal.output import in_jupyter_kernel
from hpd.protocol.command import escape
from hpd.protocol.python_command import without_env

# A kernel sets these for its cells. Forced colours would end up in logs and printed metrics.
_FOR_CELLS = (b"CLICOLOR", b"CLICOLOR_FORCE", b"FORCE_COLOR", b"PYDEVD_USE_FRAME_EVAL")
_CELL_BACKEND = re.compile(rb"inline|ipykernel|ipympl|widget|nbagg|notebook", re.IGNORECASE)


def for_trials(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The environment without what serves only cells. `!hpctl submit` inherits that too."""
    if not in_jupyter_kernel() and b"JPY_PARENT_PID" not in variables:
        return dict(variables)
    env = {
        name: value
        for name, value in variables.items()
        if name not in _FOR_CELLS and not name.startswith(b"JPY_")
    }
    if _CELL_BACKEND.search(env.get(b"MPLBACKEND", b"")):
        del env[b"MPLBACKEND"]
    in_virtual_env = sys.prefix != sys.base_prefix or os.path.isdir(f"{sys.prefix}/conda-meta")
    if in_jupyter_kernel() and in_virtual_env:
        # Jupyter does not activate a kernel's environment, so its torchrun may not be on PATH.
        programs = os.fsencode(os.path.dirname(sys.executable))
        path = env.get(b"PATH", os.fsencode(os.defpath))
        env[b"PATH"] = path if path.split(b":")[0] == programs else programs + b":" + path
    return env


def with_its_python(command: list[str]) -> list[str]:
    """In a kernel, a bare `python` is the interpreter that runs the cells."""
    words = without_env(command)
    if not in_jupyter_kernel() or words[:1] not in (["python"], ["python3"]):
        return command
    return [*command[: -len(words)], escape(sys.executable), *words[1:]]
