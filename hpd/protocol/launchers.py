"""Recognises launchers such as torchrun, which start their own ranks."""

import re
from collections.abc import Sequence

from hpd.protocol.errors import Refusal
from hpd.protocol.python_command import inner_command, is_python, parse_python, program_name
from hpd.protocol.spec import Resources

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
_PROGRAMS = {
    "torchrun": "torchrun",
    "accelerate-launch": "accelerate",
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
}
# torchrun reads its port from PET_MASTER_PORT.
_PORT_OPTIONS = {"accelerate": "--main_process_port", "deepspeed": "--master_port"}
# With these the launcher ignores CUDA_VISIBLE_DEVICES, and takes other trials' GPUs.
_CARD_OPTIONS = {
    "accelerate": r"--gpu[-_]ids",
    "deepspeed": r"--(num_gpus|num_accelerators|num_nodes|include|exclude)|-[ie]",
}


def launcher_of(argv: Sequence[str]) -> tuple[str, int] | None:
    """The launcher's name, and the index in the command at which its options begin."""
    python = parse_python(argv)
    if python and python.is_module and python.target in _MODULES:
        return _MODULES[python.target], len(argv) - python.arguments
    words = inner_command(argv)
    program = program_name(words[0]) if words else ""
    at = len(argv) - len(words) + 1
    if program == "accelerate":
        return (program, at + 1) if words[1:2] == ["launch"] else None
    return (_PROGRAMS[program], at) if program in _PROGRAMS else None


def with_port_option(argv: list[str]) -> tuple[list[str], int | None]:
    """Adds a launcher's port option, and gives the index of its value. The user's own one wins."""
    name, at = launcher_of(argv) or ("", 0)
    if name not in _PORT_OPTIONS:
        return argv, None
    return [*argv[:at], _PORT_OPTIONS[name], "", *argv[at:]], at + 1


def ranks_for(command: Sequence[str], resources: Resources) -> int:
    """How many copies of the command hpd starts. Raises Refusal."""
    gpus = resources.gpus or 0
    if found := launcher_of(command):
        name, at = found
        if (resources.ranks or 1) > 1:
            raise Refusal(f"{name} starts its own ranks. Leave `ranks` out.")
        for word in command[at:]:
            if word.endswith(".py"):
                break
            option = word.partition("=")[0]
            if gpus and name in _CARD_OPTIONS and re.fullmatch(_CARD_OPTIONS[name], option):
                raise Refusal(
                    f"With {option}, {name} ignores the cards that it is leased. "
                    "Leave it out, and set `gpus` instead."
                )
        return 1
    if resources.ranks is None:
        return max(gpus, 1) if is_python(command) else 1
    if gpus and resources.ranks not in (1, gpus):
        raise Refusal(
            f"A rank has a GPU of its own, so `ranks` must be 1 or equal `gpus` ({gpus})."
        )
    return resources.ranks
