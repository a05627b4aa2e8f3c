"""Reads `command` and `on_end`, fills the macros that are known at submit, and checks the rest."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from hpctl.studyfile.node import MAX_ARGUMENT, Node, shorten
from hpctl.studyfile.parameters import possible_values
from hpctl.studyfile.python_script import interpreter
from hpctl.studyfile.shell_words import SHELL_REMEDY, home, split
from hpctl.studyfile.spelling import nearest
from hpd.protocol.command import (
    ARGS_MACROS,
    BUILT_IN_MACROS,
    ENVVAR,
    MACRO,
    WORD_LIST_MACROS,
    escape,
    macros_in,
)
from hpd.protocol.spec import Parameter

_DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
_SHELLS = ("sh", "bash", "dash", "zsh")
_SHELL_ONLY = ("cd", "source", ".", "export", "set")
_OPERATORS = ("|", "||", "&&", ">", ">>", "<", "2>&1")
_ON_END_REMEDY = """Run a shell yourself: sh -c 'echo "$HPD_STUDY_NAME ended" >> ended.log'"""


def read_command(root: Node, keys: dict[str, Node], parameters: Sequence[Parameter]) -> list[str]:
    node = keys.get("command") or keys.get("program")
    if node is None:
        raise root.refusal(
            "there is nothing to run. Add a command, such as `command: python train.py`, "
            "or `program: train.py`."
        )
    typed = _typed_words(node) if "command" in keys else [(node, word) for word in _DEFAULT]
    _check_first_word(node, typed[0][1] if typed else "")

    names = _parameter_macros(parameters)
    fixed = {"env": "/usr/bin/env", "interpreter": interpreter()}
    if "program" in keys:
        fixed["program"] = _program(keys["program"])
    words = []
    size = 0
    for item, word in typed:
        words.append(_fill_fixed_macros(item, word, fixed, names))
        size += len(words[-1].encode(errors="replace"))
        _check_size(node, size)
        if "env" in names:  # a parameter of that name wins, after the first word
            fixed.pop("env", None)

    macros = set(macros_in(words))
    if macros & ARGS_MACROS:
        return words
    placed = (macros & names) - BUILT_IN_MACROS
    is_one_string = "command" in keys and not isinstance(node.value, list)
    if is_one_string and not placed:
        if parameters and _shell_drops_arguments(words):
            node.note(
                "the parameters follow the shell's script, which does not use them. "
                """Write it as: bash -c '... "$@"' bash"""
            )
        return [*words, "${args}"]
    _note_unplaced(node, parameters, placed)
    return words


def read_on_end(node: Node) -> list[str]:
    """The command that runs when a study ends. It takes no macros."""
    words = [word for _, word in _typed_words(node, no_macros_remedy=_ON_END_REMEDY)]
    _check_first_word(node, words[0] if words else "", _ON_END_REMEDY)
    _check_size(node, sum(map(len, words)))
    if all(PurePath(word).name not in _SHELLS for word in words):
        for word in words:
            if variable := re.search(r"\$\{[^{}]{1,60}\}|\$[A-Za-z_]\w{0,60}", word):
                cause = f"no shell expands {variable[0]}, so it is passed as it is."
                node.note(f"{cause} {_ON_END_REMEDY}")
    return words


def _typed_words(node: Node, no_macros_remedy: str | None = None) -> list[tuple[Node, str]]:
    """Each word of a command, with the node that an error about it should point at."""
    if not isinstance(node.value, list):
        text = node.text("a command, as one string or a list of words")
        _check_size(node, len(text))
        return [(node, word) for word in split(node, text, no_macros_remedy)]
    words = [(item, item.text("one word, in quotes if it holds `: `")) for item in node.value]
    for item, word in words:
        if word in _OPERATORS:
            item.note(f"no shell is involved, so `{word}` is passed as an argument.")
    return words


def _check_size(node: Node, size: int) -> None:
    if size > MAX_ARGUMENT:
        raise node.refusal(f"this is longer than {MAX_ARGUMENT:,} bytes. Put it in a script.")


def _check_first_word(node: Node, word: str, remedy: str = SHELL_REMEDY) -> None:
    if not word.strip():
        raise node.refusal("this names no program. Write one, such as `python train.py`.")
    if re.match(r"[A-Za-z_]\w*=", word):
        raise node.refusal(
            f"only a shell sets a variable with a leading `{shorten(word)}`. "
            f"Put `env` before it: env {shorten(word)} ..."
        )
    if word in _SHELL_ONLY:
        raise node.refusal(f"`{word}` needs a shell, and the command runs without one. {remedy}")


def _program(node: Node) -> str:
    what = "the path of a script, such as train.py"
    path = node.text(what).strip()
    if not path or len(path) > 4096:
        raise node.expected(what)
    return home() + escape(path[1:]) if path.startswith("~/") else escape(path)


def _fill_fixed_macros(node: Node, word: str, fixed: dict[str, str], names: set[str]) -> str:
    def fill(found: re.Match[str]) -> str:
        name = found[1]
        if name in fixed:
            return fixed[name]
        if name in WORD_LIST_MACROS and found[0] != word:
            raise node.refusal(
                f"{found[0]} stands for several arguments, so it must be a word of its own. "
                'Set it apart; inside a `bash -c` script, write "$@" and end with: bash ${args}'
            )
        is_filled_for_each_trial = name is None or name in BUILT_IN_MACROS or name in names
        if is_filled_for_each_trial or re.fullmatch(rf"{ENVVAR}[^=\s]+", name):
            return found[0]
        if name == "program":
            raise node.refusal("${program} has no value. Add the key: `program: train.py`.")
        guess = nearest(name, sorted({*fixed, *BUILT_IN_MACROS, *names}))
        hint = f" Did you mean ${{{guess}}}?" if guess else ""
        variable = name if re.fullmatch(r"\w{1,60}", name) else "NAME"
        raise node.refusal(
            f"{shorten(found[0])} is neither a macro nor a parameter.{hint} Write "
            f"${{envvar:{variable}}} for an environment variable, or $${{ for a literal ${{."
        )

    _check_size(node, len(word))
    if "${" in MACRO.sub(" ", word):
        raise node.refusal(
            f"a macro in {shorten(repr(word))} is not closed. "
            "Add its }, or write $${ for a literal ${."
        )
    return MACRO.sub(fill, word)


def _parameter_macros(parameters: Sequence[Parameter]) -> set[str]:
    """Each parameter, each group, and each key that every value of a parameter has."""
    names: set[str] = set()
    for parameter in parameters:
        names |= _with_groups(parameter)
        names |= _shared_keys(parameter.name, possible_values(parameter.domain))
    return names


def _with_groups(parameter: Parameter) -> set[str]:
    return {".".join(parameter.path[: end + 1]) for end in range(len(parameter.path))}


def _shared_keys(name: str, values: list[Any]) -> set[str]:
    names = {name}
    if len(name) < 1000 and all(isinstance(value, dict) for value in values):
        for key in set.intersection(*map(set, values)):
            names |= _shared_keys(f"{name}.{key}", [value[key] for value in values])
    return names


def _shell_drops_arguments(words: list[str]) -> bool:
    """After `bash -c SCRIPT`, arguments reach nothing unless the script names them."""
    return any(
        PurePath(program).name in _SHELLS
        and re.fullmatch(r"-[a-z]*c", option)
        and not re.search(r"\$\{?[@*1-9]", script)
        for program, option, script in zip(words, words[1:], words[2:], strict=False)
    )


def _note_unplaced(node: Node, parameters: Sequence[Parameter], placed: set[str]) -> None:
    missing = [
        parameter.name
        for parameter in parameters
        if placed.isdisjoint(_parameter_macros([parameter]))
    ]
    if missing:
        node.note(
            f"trials get {shorten(', '.join(missing))} only through wandb.config, hpd.params() "
            "and HPD_PARAMS. "
            "To pass parameters as arguments, add ${args} or ${NAME}."
        )
