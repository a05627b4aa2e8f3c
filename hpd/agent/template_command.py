"""Says whether a template can stand in for a command, and how that template is started."""

import os

from hpd.agent.attempt_spec import Env
from hpd.protocol.launchers import launcher_of
from hpd.protocol.python_command import (
    PythonCommand,
    inner_command,
    is_python,
    parse_python,
    program_name,
    runner_of,
    wrapper_of,
)
from hpd.protocol.wire_structs import Unsafe
from hpd.trial import shebang


def for_template(argv: list[str], cwd: str, env: Env) -> PythonCommand | Unsafe:
    if command := parse_python(argv):
        return command
    wrapper, (program, *arguments) = wrapper_of(argv), inner_command(argv) or argv
    if wrapper is None:
        return Unsafe("the command sets a variable that is each trial's own")
    if is_python(argv):
        return Unsafe("the command is not `python SCRIPT` or `python -m MODULE`")
    if launcher := launcher_of(argv):
        return Unsafe(f"{launcher[0]} starts a new Python for each rank")
    if (runner := runner_of(argv)) and runner.name in ("pdm", "pixi"):
        return Unsafe(f"{program} may be a task of {runner.name}'s")
    if runner:  # only the runner knows its PATH
        return PythonCommand(tuple(wrapper), program, False, len(arguments), "program")
    paths = [x.removeprefix("PATH=") for x in wrapper if x.startswith("PATH=")]
    search = paths[-1] if paths else os.fsdecode(env.get(b"PATH", os.defpath))
    words = shebang.expand(program, cwd, search) or []
    if wrapper and words and program_name(words[0]) == "env":
        del words[0]
    command = parse_python([*wrapper, *words, *arguments]) if words else None
    return command or Unsafe(f"{program} is not a Python script")


def start_command(command: PythonCommand, control: int, limit: int) -> tuple[list[str], Env]:
    """The command, and the variable that hpd.trial.forkserver.template reads."""
    # `-c pass` is harmless if hpd's hook is never reached. uv always lets it be reached.
    words = {"python": ["-c", "pass"], "program": ["python", "-c", "pass"]}
    target = f"-m {command.target}" if command.is_module else command.target
    order = f"{command.given_as}:{control}:{limit}:{target}"
    argv = [*command.interpreter, *words.get(command.given_as, [target])]
    return argv, {b"HPD_TEMPLATE": os.fsencode(order)}
