"""Looks in the script for argparse options that would misread the booleans that they are passed."""

import ast
from collections.abc import Sequence
from pathlib import Path

from hpctl.studyfile.node import Node
from hpctl.studyfile.parameters import possible_values
from hpctl.studyfile.script_parsing import parse_script
from hpd.protocol.command import macros_in
from hpd.protocol.errors import Refusal
from hpd.protocol.python_command import parse_python
from hpd.protocol.spec import Parameter

_FLAGS_REMEDY = "write ${args_no_boolean_flags} for ${args} in `command`"


def check_boolean_flags(node: Node, command: list[str], parameters: Sequence[Parameter]) -> None:
    """`node` is the study's `parameters`."""
    python = parse_python(command)
    passes_values = not {"args", "args_no_equals"}.isdisjoint(macros_in(command))
    if not python or python.is_module or not passes_values:
        return
    spelled = {
        parameter.name: {str(value).lower() for value in possible_values(parameter.domain)}
        for parameter in parameters
        if len(parameter.path) == 1
    }
    booleans = {name: x for name, x in spelled.items() if x <= {"true", "false", "0", "1"}}
    if not booleans:
        return
    try:
        tree = parse_script(Path(python.target))
    except Refusal:
        return  # the script's own interpreter will say what is wrong with it
    calls = [x for x in ast.walk(tree) if isinstance(x, ast.Call)]
    declared = [call for call in calls if getattr(call.func, "attr", None) == "add_argument"]
    for name, values in booleans.items():
        options = [call for call in declared if repr(f"--{name}") in map(ast.unparse, call.args)]
        if not options:
            continue
        entry, where = node.entries("")[name], f"{python.target}:{options[0].lineno}"
        if all(_keyword(call, "action") == "'store_true'" for call in options):
            raise entry.refusal(
                f"--{name} takes no value in {where}, but would be passed one. "
                f"List true and false here, and {_FLAGS_REMEDY}."
            )
        falsy = sorted(values & {"false", "0"})
        if falsy and all(_keyword(call, "type") == "bool" for call in options):
            text = (
                f"--{name} has `type=bool` in {where}, which reads the text {falsy[-1].title()} as "
                f'true. Give it `action="store_true"` instead, and {_FLAGS_REMEDY}.'
            )
            if not _may_read_wandb_config(tree):
                raise entry.refusal(text)
            entry.note(f"{text} wandb.config has the right value.")


def _keyword(call: ast.Call, name: str) -> str | None:
    return next((ast.unparse(each.value) for each in call.keywords if each.arg == name), None)


def _may_read_wandb_config(tree: ast.Module) -> bool:
    names = {getattr(each, "id", None) or getattr(each, "module", None) for each in ast.walk(tree)}
    return "wandb" in names and any(getattr(x, "attr", None) == "config" for x in ast.walk(tree))
