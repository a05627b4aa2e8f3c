"""Captures where and how the user works, and checks that the command exists there."""

import glob
import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Mapping
from difflib import get_close_matches

from hpctl.terminal.output import in_jupyter_kernel
from hpd.protocol.command import ENVVAR, MACRO, escape, macros_in
from hpd.protocol.errors import Refusal
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import (
    is_python,
    parse_python,
    program_name,
    runner_of,
    without_env,
)
from hpd.protocol.spec import Submitter

_INTERPRETERS = ("sh", "bash", "dash", "zsh", "Rscript", "julia", "node", "perl", "ruby")
# A kernel sets these for its cells. Forced colours would end up in logs and printed metrics.
_FOR_CELLS = (b"CLICOLOR", b"CLICOLOR_FORCE", b"FORCE_COLOR", b"PYDEVD_USE_FRAME_EVAL")
_CELL_BACKEND = re.compile(rb"inline|ipykernel|ipympl|widget|nbagg|notebook", re.IGNORECASE)
_SET_BY_HPD = re.compile(rb"(PYTHON|TF_|XLA_|GLOO_|TORCH_NCCL_)\w+|\w+_NUM_THREADS")


def capture() -> Submitter:
    umask = os.umask(0o077)  # a strict one, in case another thread creates a file meanwhile
    os.umask(umask)
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = {kind: resource.getrlimit(kind)[0] for kind in kinds}
    try:
        return Submitter(os.getcwd(), _for_trials(os.environb), umask, limits)
    except FileNotFoundError:
        raise Refusal("The current directory has been deleted. Change to another.") from None


def _for_trials(variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Leaves out what serves only Jupyter's cells, which `!hpctl submit` inherits too."""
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


def with_kernels_python(command: list[str]) -> list[str]:
    """In a Jupyter kernel, a bare `python` is the interpreter that runs the cells."""
    words = without_env(command)
    if not in_jupyter_kernel() or words[:1] not in (["python"], ["python3"]):
        return command
    return [*command[: -len(words)], escape(sys.executable), *words[1:]]


def add_from_env_files(command: list[str], here: Submitter) -> None:
    """uv passes over a variable in its `--env-file` that is already set, as hpd sets these."""
    runner = runner_of(command)
    if runner and runner.name == "uv" and (runner.env_files or b"UV_ENV_FILE" in here.env):
        options = [f"--directory={runner.directory or '.'}", "--no-project"]
        options += [f"--env-file={file}" for file in runner.env_files]
        options += [word for word in runner.words if word == "--no-env-file"]
        argv = [runner.words[0], "run", *options, "env", "-0"]
        for line in subprocess.run(argv, capture_output=True).stdout.split(b"\0"):
            name, _, value = line.partition(b"=")
            if _SET_BY_HPD.fullmatch(name):
                here.env.setdefault(name, value)


def check_command(command: list[str], here: Submitter) -> None:
    path = os.fsdecode(here.env[b"PATH"]) if b"PATH" in here.env else None
    for macro in macros_in(command):
        name = macro.removeprefix(ENVVAR)
        is_set = os.fsencode(name) in here.env or name.startswith("HPD_")
        if macro.startswith(ENVVAR) and not is_set:
            raise Refusal(f"The command uses ${{{macro}}}, which is not set. Set {name} first.")
    words = without_env(command)  # the sweep format's default command begins with `env`
    # What `env` finds depends on its own options, and on a PATH that it sets.
    sets_path = any(word.startswith("PATH=") for word in command)
    program = words[0] if words and words[0][:1] != "-" and not sets_path else command[0]
    if not MACRO.search(program) and shutil.which(program, path=path) is None:
        if os.path.isfile(program):
            how = f"python {program}" if program.endswith(".py") else f"./{program}, after chmod +x"
            raise Refusal(f"Cannot run {program!r} by itself. Write: {how}")
        if program == "python" and shutil.which("python3"):
            raise Refusal(
                "There is no `python` on PATH. Use python3, or activate your environment."
            )
        raise Refusal(
            f"There is no command {program!r}. Check its spelling and PATH. "
            "No shell is involved, so give each argument as a word of its own."
        )
    script = _script(command)
    if script and not MACRO.search(script) and not os.path.exists(script):
        pattern = os.path.join(glob.escape(os.path.dirname(script)), "*")
        close = get_close_matches(script, glob.glob(pattern, include_hidden=True), 1, 0.75)
        raise Refusal(
            f"There is no {script} in {os.getcwd()}. "
            + (f"Did you mean {close[0]}? " if close else "")
            + "Trials run in the directory that you submit from: change to the script's."
        )


def _script(command: list[str]) -> str | None:
    """The file that an interpreter or a launcher will run, where that is certain."""
    words, runner = without_env(command), runner_of(command)
    if runner and runner.name != "uv":
        return None  # its project may have it change directory
    if runner and runner.directory:
        script = _script(runner.command)
        return script and os.path.join(runner.directory, script)
    if launcher := launcher_of(command):
        for word in command[launcher[1] :]:
            if re.fullmatch(r"-m|--module|--no[-_]python", word):
                break
            if re.fullmatch(r"[^-].*\.py", word):
                return word
    elif python := parse_python(command):
        return None if python.is_module else python.target
    elif (
        not runner and words[1:] and (is_python(command) or program_name(words[0]) in _INTERPRETERS)
    ):
        is_on_path = shutil.which(words[1], os.R_OK)  # where a shell also looks
        if re.fullmatch(r"[^-+].*\.\w+", words[1]) and not is_on_path:
            return words[1]
    return None
