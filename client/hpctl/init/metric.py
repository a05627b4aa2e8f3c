"""Guesses which of the numbers that a script reports is the one to optimize."""

import ast
import re
from collections.abc import Iterator

from hpctl.init.options import takes_training_arguments
from hpctl.init.ranges import has_word
from hpctl.init.script import Script, dotted, keywords, last_name
from hpd.protocol.metric_name_heuristics import goal_of, is_timed

_HELD_OUT = r"val|valid|validation|eval|dev"
_COUNTERS = r"epochs?|steps?|iter|iteration|batch|seed|lr|time|size|params|parameters"
# As hpd reads a printed line: a name, perhaps after the name of a split, and then a number.
_PRINTED = re.compile(
    rf"(?<![\w./@-])((?i:(?:{_HELD_OUT}|test|train|training) )?[^\W\d][\w./@-]*)[\"']?"
    r"[ \t]*[=:][ \t]*(?:\{[^{}]*\}|%[\d.]*[fgesdr])(?![\w/])"
)


def guess_metrics(script: Script) -> list[str]:
    """The likeliest first, and then the runners-up."""
    lines = dict.fromkeys([*_of_trainer(script), *_logged(script)], "")
    for name, line in _printed(script):
        lines[name] = f"{lines.get(name, '')} {line}"
    usable = [x for x in lines if x.isprintable() and 0 < len(x.strip()) <= 200]
    plausible = [x for x in usable if _is_score(x) or not has_word(x, _COUNTERS)]
    ranked = sorted(plausible, key=lambda x: _rank(x, lines[x]))
    return [*ranked[:1], *filter(_is_score, ranked[1:6])]


def trainer_arguments(script: Script) -> list[str]:
    """What a script that takes all of TrainingArguments needs, so that it trains and evaluates."""
    if not takes_training_arguments(script):
        return []
    words = [f"--{name}" for name in ("do_train", "do_eval") if script.mentions(name)]
    has_data = any("eval_dataset" in keywords(call) for call in _trainers(script))
    return words + ["--eval_strategy=epoch"] * (has_data and not script.calls("evaluate"))


def _is_score(name: str) -> bool:
    return has_word(name, "score") or (goal_of(name) is not None and not is_timed(name))


def _rank(name: str, lines: str) -> tuple[bool, int, bool]:
    """If a name doesn't say which data it is of, the lines that print it may."""
    splits = {_HELD_OUT: 0, "test": 1, "train|training": 3}
    split = next((splits[x] for text in (name, lines) for x in splits if has_word(text, x)), 2)
    return not _is_score(name), split, has_word(name, "loss")


def _trainers(script: Script) -> list[ast.Call]:
    if not any(map(script.imports, ("transformers", "trl", "sentence_transformers"))):
        return []
    return [call for call in script.all(ast.Call) if last_name(call.func).endswith("Trainer")]


def _of_trainer(script: Script) -> Iterator[str]:
    settings = {key: x for call in script.all(ast.Call) for key, x in keywords(call).items()}
    strategy = settings.get("eval_strategy") or settings.get("evaluation_strategy")
    for trainer in _trainers(script):
        given = keywords(trainer)
        is_scheduled = strategy is not None and script.literal(strategy) != "no"
        can_be_told = "eval_dataset" in given and takes_training_arguments(script)
        if is_scheduled or can_be_told or script.calls("evaluate"):
            if isinstance(best := script.literal(settings.get("metric_for_best_model")), str):
                yield f"eval_{best.removeprefix('eval_')}"
            if "compute_metrics" in given:
                yield from (f"eval_{x}" for x in _computed(script, given["compute_metrics"]))
            yield "eval_loss"
        yield "train_loss"


def _computed(script: Script, given: ast.expr) -> Iterator[str]:
    named = {last_name(node) for node in ast.walk(given)}
    results = [node.body for node in ast.walk(given) if isinstance(node, ast.Lambda)]
    functions = [x for x in script.all(ast.FunctionDef) if x.name in named]
    inner = [x for function in functions for x in ast.walk(function)]
    results += [node.value for node in inner if isinstance(node, ast.Return) and node.value]
    for result in results:
        yield from script.entries(result)
    for call in script.calls("load"):
        name = script.literal(call.args[0]) if call.args else None
        if dotted(call.func) == "evaluate.load" and name in ("accuracy", "f1"):
            yield name


def _logged(script: Script) -> Iterator[str]:
    runs = {"wandb"} | {name for name, x in script.assignments() if dotted(x) == "wandb.init()"}
    loggers = {f"{run}.log" for run in runs} | {"hpd.report"}
    loggers |= {"report"} if script.imports("hpd") else set()
    for call in script.all(ast.Call):
        if dotted(call.func) in loggers:
            yield from (name for argument in call.args[:1] for name in _keys(script, argument))
            yield from keywords(call) if last_name(call.func) == "report" else ()
        elif last_name(call.func) == "fit" and script.mentions("compile"):  # Keras prints these
            is_validated = {"validation_data", "validation_split"} & keywords(call).keys()
            yield "val_loss" if is_validated else "loss"


def _keys(script: Script, node: ast.expr) -> Iterator[str]:
    for name, value in script.entries(node).items():
        inner = script.entries(value) if isinstance(value, ast.Dict) else {}
        yield from [f"{name}.{key}" for key in inner] or [name]


def _printed(script: Script) -> Iterator[tuple[str, str]]:
    for call in script.calls("print", "info", "warning", "echo", "write"):
        if last_name(call.func) == "write" and not re.search("std|tqdm", dotted(call.func)):
            continue
        for argument in call.args[:1]:
            is_json = isinstance(argument, ast.Call) and last_name(argument.func) == "dumps"
            shown = argument.args if isinstance(argument, ast.Call) and is_json else [argument]
            yield from ((name, "") for each in shown for name in _keys(script, each))
        line = " ".join(map(_template, call.args))
        yield from ((name, line) for name in _PRINTED.findall(line))


def _template(node: ast.expr) -> str:
    """The text, with `{}` for what a run would fill in."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(map(_template, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _template(left) + _template(right)
        case ast.BinOp(text, ast.Mod()) | ast.Call(ast.Attribute(text, "format")):
            return _template(text)
    return "{}"
