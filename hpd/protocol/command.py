"""Fills the macros of a study's command, to give one trial's arguments.

No shell is involved, and values are never scanned for macros or split into words.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# `$${` stands for a literal `${`.
MACRO = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
ENVVAR = "envvar:"

_ARGS: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda name, value: [f"--{name}={value}"],
    "args_no_equals": lambda name, value: [f"--{name}", f"{value}"],
    "args_no_hyphens": lambda name, value: [f"{name}={value}"],
    "args_no_boolean_flags": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
    "args_append_hydra": lambda name, value: [f"+{name}={_for_hydra(value)}"],
    "args_override_hydra": lambda name, value: [f"++{name}={_for_hydra(value)}"],
}
#: Macros that stand for any number of words, and so must be a word of their own.
WORD_LIST_MACROS = frozenset(_ARGS)
#: Macros that hand over all the parameters.
ARGS_MACROS = WORD_LIST_MACROS | {"args_json", "args_json_file"}
_OPTION_MACROS = {"args", "args_no_equals", "args_no_boolean_flags"}
#: Every macro that `render` fills, apart from parameters and `envvar:NAME`.
BUILT_IN_MACROS = ARGS_MACROS | {"trial_dir"}


def escape(word: str) -> str:
    """A word that `render` gives back unchanged."""
    return word.replace("${", "$${")


def macros_in(command: Iterable[str]) -> list[str]:
    return [found[1] for word in command for found in MACRO.finditer(word) if found[1] is not None]


def options_for(command: Sequence[str], name: str) -> list[str]:
    """The options that pass a parameter or group. "" stands for a use that is not an option."""
    own = f"${{{name}}}"
    has_options = not _OPTION_MACROS.isdisjoint(macros_in(command))
    found = [f"--{name}"] * has_options
    for before, word in zip(["", *command], command, strict=False):
        macros = set(macros_in([word]))
        passes_all = bool(macros & (ARGS_MACROS - _OPTION_MACROS))
        if name in macros and word.rpartition("=")[2] == own:
            option = before if word == own else word.rpartition("=")[0]
            found.append(option if re.fullmatch(r"--?[\w.-]+", option) else "")
        elif name in macros and has_options:
            continue  # it only names something, as in runs/${lr}
        elif passes_all or any(f"{macro}.".startswith(f"{name}.") for macro in macros):
            found.append("")
    return found


def render(
    command: Iterable[str],
    params: Mapping[str, Any],
    *,
    trial_dir: str,
    params_file: str,
    env: Mapping[str, str],
    config: str = "",
) -> list[str]:
    values = _by_dotted_name(params) | {
        "trial_dir": trial_dir,
        "args_json": json.dumps(params),
        "args_json_file": params_file,
    }
    if config:  # else a parameter may have that name
        values["config"] = config

    def fill(found: re.Match[str]) -> str:
        name = found[1]
        if name is None:
            return "${"
        if name.startswith(ENVVAR):
            return env.get(name.removeprefix(ENVVAR), "")
        return str(values.get(name, found[0]))

    words: list[str] = []
    for word in command:
        whole = MACRO.fullmatch(word)
        if whole and whole[1] in _ARGS:
            words += [part for item in params.items() for part in _ARGS[whole[1]](*item)]
        else:
            words.append(MACRO.sub(fill, word))
    return words


def _for_hydra(value: Any) -> str:
    return "null" if value is None else f"{value}"


def _by_dotted_name(params: Mapping[str, Any]) -> dict[str, Any]:
    inner = {
        f"{name}.{rest}": value
        for name, group in params.items()
        if isinstance(group, dict)
        for rest, value in _by_dotted_name(group).items()
    }
    return inner | dict(params)
