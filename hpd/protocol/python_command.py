"""Recognises `python [OPTIONS] script.py ...` and `python [OPTIONS] -m module ...`."""

import re
from collections.abc import Sequence
from itertools import dropwhile

from msgspec import Struct

_INTERPRETER = re.compile(r"python(3(\.\d+t?)?)?")
# With any other option (-c, -I, -E, -S, -i), there is no script or hpd's start-up hook is skipped.
_OPTION = re.compile(r"-([bBdOPqRsuv]*)(?:([WXm])(.*))?", re.S)


class PythonCommand(Struct, frozen=True):
    interpreter: tuple[str, ...]  # with its options, and any `env NAME=value` before it
    target: str
    is_module: bool
    arguments: int  # how many words follow


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def without_env(argv: Sequence[str]) -> list[str]:
    """The command that follows `env NAME=value`."""
    if not argv or program_name(argv[0]) != "env":
        return list(argv)
    return list(dropwhile(lambda word: re.match(r"\w+=", word), argv[1:]))


def is_python(argv: Sequence[str]) -> bool:
    return any(_INTERPRETER.fullmatch(program_name(word)) for word in without_env(argv)[:1])


def parse_python(argv: Sequence[str]) -> PythonCommand | None:
    words = without_env(argv)[1:]
    head = list(argv[: len(argv) - len(words)])
    # Each trial's own value would replace one that `env` gave the template.
    sets_trial_variable = any(x.startswith(("HPD_", "CUDA_VISIBLE_DEVICES=")) for x in head)
    if not is_python(argv) or sets_trial_variable:
        return None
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
