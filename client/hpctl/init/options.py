"""Finds the options that a script declares or reads from a dict, library by library."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hpctl.init.script import Script, dotted, keywords, last_name

_KINDS = {
    **dict.fromkeys(("int", "INT", "IntRange", "integer"), "int"),
    **dict.fromkeys(("float", "FLOAT", "FloatRange"), "float"),
    **dict.fromkeys(("bool", "BOOL", "boolean"), "switch"),
    **dict.fromkeys(("list", "List", "tuple", "Tuple"), "list"),
}
#: A default that only running the script would give.
COMPUTED = object()
_RUNNERS = ("typer.run", "fire.Fire", "Fire")
_METHODS = ("get", "update", "items", "keys", "values", "setdefault", "setdefaults", "as_dict")


class Option(Struct):
    name: str
    flag: str | None  # None for a positional argument, and for what is read from a dict
    kind: str  # int, float, text, switch, list, bounded (by the script) or any
    default: Any = None
    choices: list[Any] = []
    is_required: bool = False
    subcommand: str | None = None
    spellings: list[str] = []
    is_in_dict: bool = False  # wandb.config, hpd.params() or a config file
    is_usual: bool | None = None  # whether to search it, where more than its name tells
    is_scale: bool = False  # its order of magnitude is what matters, though its name does not tell
    when: dict[str, list[str]] = {}  # the choices of Hydra's groups with which it exists
    other_defaults: list[Any] = []  # with other such choices
    follows: str | None = None  # the key whose value it takes, by a YAML alias


def find_options(script: Script, inherited: dict[str, Any]) -> list[Option]:
    """`inherited` are the defaults of options that a library declares for it."""
    readers = (_argparse, _click, _functions, _absl, _dataclasses, _lightning_cli)
    options = [option for read in readers for option in read(script)]
    for word, value in inherited.items():
        options.append(_option([f"--{word}", f"--{word.replace('_', '-')}"], kind_of(value), value))
    found: dict[tuple[str | None, str], Option] = {}
    for option in options:
        found.setdefault((option.subcommand, option.name), option)
    return list(found.values())


def option_for_setting(name: str, value: object) -> Option | None:
    """For a number or a null in a config. A null often turns something off, so it is left so."""
    if value is None:
        return Option(name, None, "any", is_in_dict=True, is_usual=False)
    if type(value) in (int, float):
        return Option(name, None, kind_of(value), value, is_in_dict=True)
    return None


def kind_of(value: object) -> str:
    return _KINDS.get(type(value).__name__, "text")


def _option(spellings: list[str], kind: str, *fields: Any) -> Option:
    """`fields` are those of an Option that follow its kind."""
    word = next((x for x in spellings if x.startswith("--")), spellings[0]).partition("/")[0]
    flag = word if word.startswith("-") else None
    return replace(Option(word.lstrip("-"), flag, kind, *fields), spellings=spellings)


def _words(script: Script, nodes: Iterable[ast.expr | None]) -> list[str]:
    return [x for x in map(script.literal, nodes) if isinstance(x, str) and x.strip("-")]


def _choices(script: Script, node: ast.expr | None) -> list[Any]:
    found = script.literal(node)
    items = sorted(found, key=str) if isinstance(found, set) else found
    return list(items) if isinstance(items, list | tuple) else []


def _argparse(script: Script) -> Iterator[Option]:
    subparsers = {
        target: script.literal(value.args[0])
        for target, value in script.assignments()
        if isinstance(value, ast.Call) and last_name(value.func) == "add_parser" and value.args
    }
    for call in script.calls("add_argument"):
        given = keywords(call)
        if not (spellings := _words(script, call.args)):
            continue
        default = script.literal(given.get("default"), COMPUTED)
        count = script.literal(given.get("nargs"))
        kind = _KINDS.get(last_name(given.get("type")), "text")
        if kind == "text" and last_name(given.get("type")) not in ("", "str"):
            kind = kind_of(default)  # a function of the script's own
        action = script.literal(given.get("action"))
        if action in ("append", "extend") or count not in (None, "?"):
            kind = "list"
        elif "action" in given and action != "store":
            kind = "switch"
        is_optional = count in ("?", "*", "...") or last_name(given.get("nargs")) == "REMAINDER"
        is_needed_positional = not spellings[0].startswith("-") and not is_optional
        is_required = is_needed_positional or script.literal(given.get("required")) is True
        choices = _choices(script, given.get("choices"))
        subcommand = subparsers.get(dotted(call.func).rpartition(".")[0])
        yield _option(spellings, kind, default, choices, is_required, subcommand)


def _command_name(script: Script, function: ast.FunctionDef) -> str | None:
    """What a function that is decorated as a command is called on the command line."""
    for each in function.decorator_list:
        call = each if isinstance(each, ast.Call) else ast.Call(each, [], [])
        if last_name(call.func) == "command":
            names = _words(script, [*call.args[:1], keywords(call).get("name")])
            return names[0] if names else function.name.lower().replace("_", "-")
    return None


def _click(script: Script) -> Iterator[Option]:
    has_group = script.mentions("group") or script.mentions("Group")
    for function in script.all(ast.FunctionDef):
        for call in function.decorator_list:
            if not isinstance(call, ast.Call) or last_name(call.func) not in ("option", "argument"):
                continue
            given = keywords(call)
            if not (spellings := _words(script, call.args)):
                continue
            default, type_ = script.literal(given.get("default"), COMPUTED), given.get("type")
            maker = type_ if isinstance(type_, ast.Call) else ast.Call(type_ or call, [], [])
            kind = _KINDS.get(last_name(maker.func), "text" if type_ else kind_of(default))
            if {"is_flag", "count", "flag_value"} & given.keys() or "/" in spellings[0]:
                kind = "switch"
            elif {"multiple", "nargs"} & given.keys():
                kind = "list"
            required = script.literal(given.get("required"))
            is_argument = last_name(call.func) == "argument" and kind != "list"
            if last_name(maker.func).endswith("Range") and kind in ("int", "float"):
                kind = "bounded"  # a guessed range might leave the script's
            is_required = "default" not in given and (is_argument if required is None else required)
            choices = _choices(script, next(iter(maker.args), None))
            subcommand = _command_name(script, function) if has_group else None
            yield _option(spellings, kind, default, choices, is_required, subcommand)


def _functions(script: Script) -> Iterator[Option]:
    """Typer and Fire make options of a function's parameters."""
    is_typer = script.imports("typer")
    runners = [x for x in script.all(ast.Call) if dotted(x.func) in _RUNNERS]
    run = {last_name(argument) for call in runners for argument in call.args}
    defined = script.all(ast.FunctionDef)
    functions = [x for x in defined if x.name in run or (is_typer and _command_name(script, x))]
    has_several = len(functions) > 1 or (is_typer and script.mentions("callback"))
    for function in functions:
        for option in _parameters(script, function, is_typer):
            option.subcommand = _command_name(script, function) if has_several else None
            yield option


def _parameters(script: Script, function: ast.FunctionDef, is_typer: bool) -> Iterator[Option]:
    signature = function.args
    defaults = dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
    defaults.update(zip(signature.args[::-1], signature.defaults[::-1], strict=False))
    for parameter in [*signature.args, *signature.kwonlyargs]:
        if last_name(parameter.annotation) != "Context" and parameter.arg != "self":
            yield _parameter(script, parameter, defaults.get(parameter), is_typer)


def lightning_cli_call(script: Script) -> ast.Call | None:
    derived = [
        x.name for x in script.all(ast.ClassDef) if "LightningCLI" in map(last_name, x.bases)
    ]
    return next(iter(script.calls("LightningCLI", *derived)), None)


def linked_arguments(script: Script) -> list[str]:
    """The settings that a LightningCLI copies from others, whatever it is given for them."""
    calls = script.calls("link_arguments")
    return _words(script, (y for x in calls for y in [*x.args[1:2], keywords(x).get("target")]))


def _lightning_cli(script: Script) -> Iterator[Option]:
    """It makes options of the parameters of the model's and the data module's classes."""
    if not (call := lightning_cli_call(script)):
        return
    given = dict(zip(("model_class", "datamodule_class"), call.args, strict=False)) | keywords(call)
    subcommand = None if script.literal(given.get("run")) is False else "fit"
    classes = {each.name: each.body for each in script.all(ast.ClassDef)}
    for group, key in (("model", "model_class"), ("data", "datamodule_class")):
        is_base = script.literal(given.get(f"subclass_mode_{group}"))
        for method in [] if is_base else classes.get(last_name(given.get(key)), []):
            if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                for x in _parameters(script, method, is_typer=False):
                    spellings = [f"--{group}.{x.name}"]
                    yield _option(spellings, x.kind, x.default, [], x.is_required, subcommand)


def _parameter(
    script: Script, parameter: ast.arg, default: ast.expr | None, is_typer: bool
) -> Option:
    parts = [x for node in (parameter.annotation, default) if node for x in ast.walk(node)]
    calls = (x for x in parts if isinstance(x, ast.Call))
    declared = next((x for x in calls if last_name(x.func) in ("Option", "Argument")), None)
    words = declared.args if declared else []
    if declared and declared is default:
        default, words = next(iter(words), keywords(declared).get("default")), words[1:]
    value = script.literal(default, COMPUTED)
    is_required = default is None or value is ...
    is_positional = last_name(declared.func) == "Argument" if declared else is_required and is_typer
    name = parameter.arg.replace("_", "-").lower() if is_typer else parameter.arg
    kind = _kind_of_annotation(parameter.annotation) or kind_of(value)
    if declared and {"min", "max"} & keywords(declared).keys():
        kind = "bounded"
    spellings = [name] if is_positional else _words(script, words) or [f"--{name}"]
    return _option(spellings, kind, None if is_required else value, [], is_required)


def _kind_of_annotation(annotation: ast.expr | None) -> str | None:
    names = [last_name(x) for x in ast.walk(annotation)] if annotation else []
    kinds = [_KINDS[name] for name in names if name in _KINDS]
    return "list" if "list" in kinds else kinds[0] if kinds else "text" if names else None


def _absl(script: Script) -> Iterator[Option]:
    for call in script.all(ast.Call):
        library, _, kind = last_name(call.func).partition("_")
        if library == "DEFINE" and call.args[1:] and (names := _words(script, call.args[:1])):
            choices = _choices(script, call.args[2]) if kind == "enum" and call.args[2:] else []
            default = script.literal(call.args[1], COMPUTED)
            yield _option([f"--{names[0]}"], _KINDS.get(kind, "text"), default, choices)


def parsed_classes(script: Script) -> list[str]:
    """The names of the classes given to an HfArgumentParser, and of their bases."""
    classes = {each.name: each for each in script.all(ast.ClassDef)}
    names = [
        last_name(node)
        for call in script.calls("HfArgumentParser", "TrlParser")
        for argument in [*call.args, *keywords(call).values()]
        for node in ast.walk(script.resolve(argument) or argument)
    ]
    for name in names:  # grows as it is walked
        bases = map(last_name, classes[name].bases) if name in classes else []
        names += [base for base in bases if base not in names]
    return names


def _dataclasses(script: Script) -> Iterator[Option]:
    classes = {each.name: each for each in script.all(ast.ClassDef)}
    for name in parsed_classes(script):
        for field in classes[name].body if name in classes else []:
            if not isinstance(field, ast.AnnAssign):
                continue
            default, is_required = field.value, field.value is None
            choices = []
            if isinstance(default, ast.Call) and last_name(default.func) == "field":
                given = keywords(default)
                is_required = not {"default", "default_factory", "init"} & given.keys()
                choices = _choices(script, script.entries(given.get("metadata")).get("choices"))
                default = given.get("default")
            word, kind = last_name(field.target), _kind_of_annotation(field.annotation) or "text"
            spellings = [f"--{word}", f"--{word.replace('_', '-')}"]
            yield _option(spellings, kind, script.literal(default, COMPUTED), choices, is_required)


def find_reads(script: Script) -> list[Option]:
    """The parameters that it reads from `wandb.config` or `hpd.params()`."""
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
