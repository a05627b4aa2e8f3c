"""Reads `command` and `on_end` into words, and fills the macros that are known at submit."""

import os
import re
import shlex
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from hpctl.studyfile.node import MAX_ARGUMENT, Node, shorten
from hpctl.studyfile.parameters import possible_values
from hpctl.studyfile.script_parsing import interpreter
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
from hpd.trial.shell_syntax import is_shell

_DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
_SHELL_ONLY = ("cd", "source", ".", "export", "set")
_OPERATORS = ("|", "||", "&&", ">", ">>", "<", "2>&1")
_SHELL_REMEDY = """Put it in a script, or run a shell yourself: bash -c '... "$@"' bash"""
_ON_END_REMEDY = """Run a shell yourself: sh -c 'echo "$HPD_STUDY_NAME ended" >> ended.log'"""

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
_CONTINUATION = re.compile(
    r"(?P<comment>^[ \t]*+#[^\n]*)"
    r"|(?P<joined>\\[ \t]*+(?:\n|\Z))"
    # YAML folds the line break after a backslash into a space, except under `|`.
    r"|(?P<folded>(?<=\s)\\ |\\ (?=--))"
    rf"|{_QUOTED}|(?P<unclosed>['\"])",
    re.DOTALL | re.MULTILINE,
)
_WORD = re.compile(rf"""(?:[^ \t\n'"\\]|{_QUOTED})++""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|`|\$\(|^#")


def read_command(root: Node, keys: dict[str, Node], parameters: Sequence[Parameter]) -> list[str]:
    node = keys.get("command") or keys.get("program")
    if node is None:
        raise root.refusal(
            "there is nothing to run. Add a command, such as `command: python train.py`, "
            "or `program: train.py`."
        )
    typed = _typed_words(node) if "command" in keys else [(node, word) for word in _DEFAULT]

    names = {name for parameter in parameters for name in _macros_of(parameter)}
    fixed = {"env": "/usr/bin/env", "interpreter": interpreter()}
    if "config" in keys:
        typed = typed if "command" in keys else typed[:-1]
        fixed["config"] = "${config}"  # it is filled for each trial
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
    if macros & ARGS_MACROS or "config" in keys:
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
    if missing := [each.name for each in parameters if placed.isdisjoint(_macros_of(each))]:
        node.note(
            f"trials get {shorten(', '.join(missing))} only through wandb.config, hpd.params() "
            "and HPD_PARAMS. To pass parameters as arguments, add ${args} or ${NAME}."
        )
    return words


def read_on_end(node: Node) -> list[str]:
    """The command that runs when a study ends. It takes no macros."""
    words = [word for _, word in _typed_words(node, takes_macros=False)]
    if not any(map(is_shell, words)):
        for word in words:
            if variable := re.search(r"\$\{[^{}]{1,60}\}|\$[A-Za-z_]\w{0,60}", word):
                cause = f"no shell expands {variable[0]}, so it is passed as it is."
                node.note(f"{cause} {_ON_END_REMEDY}")
    return words


def _typed_words(node: Node, takes_macros: bool = True) -> list[tuple[Node, str]]:
    """Each word of a command, with the node that an error about it should point at."""
    if isinstance(node.value, list):
        words = [(item, item.text("one word, in quotes if it holds `: `")) for item in node.value]
        _check_size(node, sum(len(word) for _, word in words))
        for item, word in words:
            if word in _OPERATORS:
                item.note(f"no shell is involved, so `{word}` is passed as an argument.")
    else:
        text = node.text("a command, as one string or a list of words")
        _check_size(node, len(text))
        words = [(node, word) for word in _split(node, text, takes_macros)]
    first = words[0][1] if words else ""
    if not first.strip():
        raise node.refusal("this names no program. Write one, such as `python train.py`.")
    if re.match(r"[A-Za-z_]\w*=", first):
        raise node.refusal(
            f"only a shell sets a variable with a leading `{shorten(first)}`. "
            f"Put `env` before it: env {shorten(first)} ..."
        )
    if first in _SHELL_ONLY:
        remedy = _SHELL_REMEDY if takes_macros else _ON_END_REMEDY
        raise node.refusal(f"`{first}` needs a shell, and the command runs without one. {remedy}")
    return words


def _check_size(node: Node, size: int) -> None:
    if size > MAX_ARGUMENT:
        raise node.refusal(f"this is longer than {MAX_ARGUMENT:,} bytes. Put it in a script.")


def _program(node: Node) -> str:
    what = "the path of a script, such as train.py"
    path = node.text(what).strip()
    if not path or len(path) > 4096:
        raise node.expected(what)
    return escape(os.path.expanduser(path) if path.startswith("~/") else path)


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
        if example := {"program": "train.py", "config": "sft.yaml"}.get(name):
            raise node.refusal(f"{found[0]} has no value. Add the key: `{name}: {example}`.")
        guess = nearest(name, sorted({*fixed, *BUILT_IN_MACROS, *names}))
        hint = f" Did you mean ${{{guess}}}?" if guess else ""
        variable = name if re.fullmatch(r"\w{1,60}", name) else "NAME"
        raise node.refusal(
            f"{shorten(found[0])} is neither a macro nor a parameter.{hint} Write "
            f"${{envvar:{variable}}} for an environment variable, or $${{ for a literal ${{."
        )

    if "${" in MACRO.sub(" ", word):
        raise node.refusal(
            f"a macro in {shorten(repr(word))} is not closed. "
            "Add its }, or write $${ for a literal ${."
        )
    return MACRO.sub(fill, word)


def _macros_of(parameter: Parameter) -> set[str]:
    """Its name, its groups' names, and each key that all of its values have."""
    groups = accumulate(parameter.path, lambda group, name: f"{group}.{name}")
    return {*groups, *_shared_keys(parameter.name, possible_values(parameter.domain))}


def _shared_keys(name: str, values: list[Any]) -> set[str]:
    names = {name}
    if len(name) < 1000 and all(isinstance(value, dict) for value in values):
        for key in set.intersection(*map(set, values)):
            names |= _shared_keys(f"{name}.{key}", [value[key] for value in values])
    return names


def _shell_drops_arguments(words: list[str]) -> bool:
    """After `bash -c SCRIPT`, arguments reach nothing unless the script names them."""
    return any(
        is_shell(program)
        and re.fullmatch(r"-[a-z]*c", option)
        and not re.search(r"\$\{?[@*1-9]", script)
        for program, option, script in zip(words, words[1:], words[2:], strict=False)
    )


def _split(node: Node, text: str, takes_macros: bool) -> list[str]:
    """Splits as a shell would, and refuses what only a shell could run."""
    home = os.path.expanduser("~").rstrip("/")
    tilde = escape(home) if takes_macros else home
    text = _join_lines(node, text)
    words: list[str] = []
    end = 0
    for found in _WORD.finditer(text):
        raw = found[0]
        unquoted = re.sub(_QUOTED, "_", raw, flags=re.DOTALL)
        if operator := _OPERATOR.search(unquoted):
            raise node.refusal(
                f"`{operator[0]}` needs a shell, and the command runs without one. "
                "If it is plain text, put it in quotes. "
                f"Otherwise: {_SHELL_REMEDY if takes_macros else _ON_END_REMEDY}"
            )
        if takes_macros and (variable := re.search(r"\$([A-Za-z_]\w*)", unquoted)):
            node.note(
                f"no shell expands {variable[0]}, so it is passed as it is. "
                f"For the variable, write ${{envvar:{variable[1]}}}."
            )
        starts_a_line = bool(words) and "\n" in text[end : found.start()]
        if starts_a_line and not raw.startswith(("-", "$")):
            node.note("all these lines form one command. To run several, put them in a script.")
        end = found.end()
        word = "".join(shlex.split(raw))
        words.append(tilde + word[1:] if raw.startswith("~/") else word)
    return words


def _join_lines(node: Node, text: str) -> str:
    def replace(found: re.Match[str]) -> str:
        match found.lastgroup:
            case "unclosed":
                raise node.refusal(
                    f"a {found[0]} quote is never closed. Close it, or put a backslash before it."
                )
            case "comment" | "joined":
                return ""
            case "folded":
                return " "
        if found[0].startswith('"'):
            # Inside double quotes a shell also drops these backslashes, and shlex does not.
            dropped = {"\\\n": "", "\\$": "$", "\\`": "`"}
            return re.sub(r"(?s)\\.", lambda pair: dropped.get(pair[0], pair[0]), found[0])
        return found[0]

    return _CONTINUATION.sub(replace, text)
