"""Recognises `python [OPTIONS] script.py ...` and `python [OPTIONS] -m module ...`.

Either may follow `env NAME=value`, or a runner such as `uv run`.
"""

import re
from collections.abc import Sequence
from itertools import dropwhile
from typing import Literal

from msgspec import Struct

from hpd.protocol.runners import Runner, parse_runner

_INTERPRETER = re.compile(r"python(3(\.\d+t?)?)?")
# With any other option (-c, -I, -E, -S, -i), there is no script or hpd's start-up hook is skipped.
_OPTION = re.compile(r"-([bBdOPqRsuv]*)(?:([WXm])(.*))?", re.S)


class PythonCommand(Struct, frozen=True):
    interpreter: tuple[str, ...]  # with its options, and any `env NAME=value` or runner before it
    target: str
    is_module: bool
    arguments: int  # how many words follow
    #: Other than for `python`, `interpreter` ends with a runner, which finds one for the target.
    given_as: Literal["python", "script", "program"] = "python"


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def without_env(argv: Sequence[str]) -> list[str]:
    """The command that follows `env NAME=value`."""
    if not argv or program_name(argv[0]) != "env":
        return list(argv)
    return list(dropwhile(lambda word: re.match(r"\w+=", word), argv[1:]))


def runner_of(argv: Sequence[str]) -> Runner | None:
    return parse_runner(without_env(argv))


def inner_command(argv: Sequence[str]) -> list[str]:
    """The command that runs in the end, behind `env` and a runner such as `uv run`."""
    runner = runner_of(argv)
    return runner.command if runner else without_env(argv)


def is_python(argv: Sequence[str]) -> bool:
    return any(_INTERPRETER.fullmatch(program_name(word)) for word in inner_command(argv)[:1])


def parse_python(argv: Sequence[str]) -> PythonCommand | None:
    head = wrapper_of(argv)
    if head is None or not is_python(argv):
        return None
    python, *words = inner_command(argv)
    if (runner := runner_of(argv)) and runner.is_given_script:
        return PythonCommand(tuple(head), words[0], False, len(words) - 1, "script")
    head.append(python)
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            return PythonCommand(tuple(head), word, False, len(words))
        option = _OPTION.fullmatch(word)
        takes_next_word = option and option[2] and not option[3]
        if option is None or word == "-" or (takes_next_word and not words):
            return None
        value = [words.pop(0)] if takes_next_word else []
        if option[2] == "m":
            head += [f"-{option[1]}"] * bool(option[1])
            return PythonCommand(tuple(head), option[3] or value[0], True, len(words))
        head += [word, *value]
    return None


def wrapper_of(argv: Sequence[str]) -> list[str] | None:
    """The words before `inner_command`, unless they set a variable that is each trial's own."""
    head, runner = list(argv[: len(argv) - len(without_env(argv))]), runner_of(argv)
    if any(word.startswith(("HPD_", "CUDA_VISIBLE_DEVICES=")) for word in head):
        return None
    return [*head, *runner.words] if runner else head
