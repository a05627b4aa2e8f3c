"""Captures where and how the user works, and checks that the command exists there."""

import glob
import os
import re
import resource
import shutil
from difflib import get_close_matches

from hpctl.submission import jupyter
from hpd.protocol.command import ENVVAR, MACRO, macros_in
from hpd.protocol.errors import Refusal
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import is_python, parse_python, program_name, without_env
from hpd.protocol.spec import Submitter

_INTERPRETERS = ("sh", "bash", "dash", "zsh", "Rscript", "julia", "node", "perl", "ruby")


def capture() -> Submitter:
    umask = os.umask(0o077)  # a strict one, in case another thread creates a file meanwhile
    os.umask(umask)
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = {kind: resource.getrlimit(kind)[0] for kind in kinds}
    try:
        return Submitter(os.getcwd(), jupyter.for_trials(os.environb), umask, limits)
    except FileNotFoundError:
        raise Refusal("The current directory has been deleted. Change to another.") from None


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
    words = without_env(command)
    if launcher := launcher_of(command):
        for word in command[launcher[1] :]:
            if re.fullmatch(r"-m|--module|--no[-_]python", word):
                break
            if re.fullmatch(r"[^-].*\.py", word):
                return word
    elif python := parse_python(command):
        return None if python.is_module else python.target
    elif words[1:] and (is_python(command) or program_name(words[0]) in _INTERPRETERS):
        is_on_path = shutil.which(words[1], os.R_OK)  # where a shell also looks
        if re.fullmatch(r"[^-+].*\.\w+", words[1]) and not is_on_path:
            return words[1]
    return None
