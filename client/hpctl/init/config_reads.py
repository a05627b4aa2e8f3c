"""Finds the parameters that a script reads from `wandb.config` or `hpd.params()`."""

import ast

from hpctl.init.options import Option, kind_of
from hpctl.init.script import Script, dotted, keywords

_METHODS = ("get", "update", "items", "keys", "values", "setdefault", "setdefaults", "as_dict")


def find_reads(script: Script) -> list[Option]:
    holders = {"wandb.config", "wandb.run.config", "wandb.init().config", "hpd.params()"}
    imported = {(x.module, alias.name) for x in script.all(ast.ImportFrom) for alias in x.names}
    holders |= {"params()"} if ("hpd", "params") in imported else set()
    defaults: dict[str, ast.expr] = {}
    inits = [call for call in script.calls("init") if "config" in keywords(call)]
    for call in inits:
        if dotted(call.func) == "wandb.init":
            defaults |= script.entries(keywords(call)["config"])
    holders |= {f"{run}.config" for run, x in script.assignments() if dotted(x) == "wandb.init()"}
    for target, value in script.assignments():
        parts = _merged(value)
        if target and any(dotted(part) in holders for part in parts):
            holders.add(target)
            for part in parts:
                defaults |= script.entries(part)
        elif target.rpartition(".")[0] in holders:  # a sweep's value overrules this one
            defaults.setdefault(target.rpartition(".")[2], value)

    read: dict[str, bool] = {}  # whether a missing one would be an error
    for node in script.all(ast.expr):
        match node:
            case ast.Attribute(holder, name) if dotted(holder) in holders and name not in _METHODS:
                read[name] = True
            case ast.Subscript(holder, ast.Constant(str(name))) if dotted(holder) in holders:
                read[name] = True
            case ast.Call(ast.Attribute(holder, "get"), [ast.Constant(str(name)), *rest]):
                if dotted(holder) in holders:
                    read.setdefault(name, False)
                    defaults |= {name: rest[0]} if rest else {}
    # With `config=args`, the defaults are wherever those come from.
    is_opaque = not all(script.entries(keywords(call)["config"]) for call in inits)
    options = []
    for name, is_needed in read.items():
        default = script.literal(defaults.get(name))
        is_required = is_needed and name not in defaults and not is_opaque
        kind = "any" if default is None else kind_of(default)
        options.append(Option(name, None, kind, default, is_required=is_required, is_in_dict=True))
    return options


def _merged(node: ast.expr) -> list[ast.expr]:
    """The sides of `a | b` or `{"x": 1, **b}`."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.Dict):
        return [node, *(x for key, x in zip(node.keys, node.values, strict=True) if key is None)]
    return [node]
