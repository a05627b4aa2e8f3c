"""Captures where and how the user works, and checks that the command exists there."""

import os
import re
import resource
import shutil

from hpd.protocol.command import ENVVAR, MACRO, macros_in
from hpd.protocol.errors import Refusal
from hpd.protocol.python_command import parse_python
from hpd.protocol.spec import Submitter


def capture() -> Submitter:
    umask = os.umask(0)
    os.umask(umask)
    kinds = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]
    limits = {kind: resource.getrlimit(kind)[0] for kind in kinds}
    try:
        return Submitter(os.getcwd(), dict(os.environb), umask, limits)
    except FileNotFoundError:
        raise Refusal("The current directory has been deleted. Change to another.") from None


def check_command(command: list[str]) -> None:
    for macro in macros_in(command):
        name = macro.removeprefix(ENVVAR)
        if name != macro and name not in os.environ and not name.startswith("HPD_"):
            raise Refusal(f"The command uses ${{{macro}}}, which is not set. Set {name} first.")
    # The sweep format's default command begins with a bare `env`.
    is_wrapped = os.path.basename(command[0]) == "env" and re.match(
        r"[^-=][^=]*$", "".join(command[1:2])
    )
    program = command[1] if is_wrapped else command[0]
    if not MACRO.search(program) and shutil.which(program) is None:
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
    python = parse_python(command)
    if python and not (
        python.is_module or MACRO.search(python.target) or os.path.exists(python.target)
    ):
        raise Refusal(
            f"There is no {python.target} in {os.getcwd()}. "
            "Trials run in the directory that you submit from: change to the script's."
        )
