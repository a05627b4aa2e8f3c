"""Guesses which of the numbers that a script reports is the one to optimize."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hpctl.init.fine_tuning import Tool, evaluates
from hpctl.init.ranges import has_word
from hpctl.init.script import Script, dotted, keywords, last_name
from hpd.protocol.metric_name_heuristics import goal_of, is_timed
from hpd.protocol.spec import Goal

_HELD_OUT = r"val|valid|validation|eval|dev"
_MODES: dict[str, Goal] = {"min": "minimize", "max": "maximize"}
_COUNTERS = r"epochs?|steps?|iter|iteration|batch|seed|lr|time|size|params|parameters"
# As hpd reads a printed line: a name, perhaps after the name of a split, and then a number.
_PRINTED = re.compile(
    rf"(?<![\w./@-])((?i:(?:{_HELD_OUT}|test|train|training) )?[^\W\d][\w./@-]*)[\"']?"
    r"(?:[ \t]*([=:])|[ \t](?:is|of|was)?)[ \t]*(?:\{[^{}]*\}|%[\d.]*[fgesdr])(?![\w/])"
)
#: XGBoost's metric where none is named, by how its objective or its class begins.
_OF_OBJECTIVES = {
    ("binary:logi", "XGBClassifier"): "logloss",
    ("multi:",): "mlogloss",
    ("reg:squarederror", "reg:logistic", "XGBRegressor", "train"): "rmse",
}


class Metric(Struct):
    name: str
    goal: Goal | None
    context: str = ""  # words from where it is reported, which may say which data it is of
    is_monitored: bool = False
    is_computed: bool = False  # from other numbers, so that their names say nothing of its goal

    @property
    def is_score(self) -> bool:
        return has_word(self.name, "score") or (self.goal is not None and not is_timed(self.name))

    @property
    def split(self) -> int:
        """0 for validation data, 1 for test data, 2 if nothing says, and 3 for training data."""
        splits = {_HELD_OUT: 0, "test": 1, "train|training": 3}
        texts = (self.name, self.context)
        return next((splits[x] for text in texts for x in splits if has_word(text, x)), 2)


def guess_metrics(
    script: Script, settings: dict[str, Any], tool: Tool | None, result: Metric | None
) -> list[Metric]:
    """The likeliest first, and then the runners-up."""
    found: dict[str, Metric] = {}
    for name, mode in _monitored(script, settings):
        found.setdefault(name, Metric(name, _MODES.get(str(mode), goal_of(name)), "", True))
    of_trainer = [(name, "") for name in _of_trainer(script, settings, tool)]
    reported = [*of_trainer, *_logged(script), *_printed(script)]
    # A script's own score is of its final model, where XGBoost's last may be past the best round.
    if not any(x.is_score and x.split < 3 for x in (Metric(a, goal_of(a), b) for a, b in reported)):
        reported += [(name, "") for name in _of_xgboost(script, settings)]
    for name, context in reported:
        found.setdefault(name, Metric(name, goal_of(name))).context += f" {context}"
    usable = [x for x in found.values() if x.name.isprintable() and 0 < len(x.name.strip()) <= 200]
    plausible = [x for x in usable if goal_of(x.name) or not has_word(x.name, _COUNTERS)]
    ranked = sorted(plausible, key=_rank)
    if result and ranked and not ranked[0].context:  # it is named, but nothing reports it
        goal = result.goal or (None if result.is_computed else ranked[0].goal)
        ranked = [replace(result, goal=goal), *(x for x in ranked if x.context)]
    elif result:
        # A report wins if it is as good, since trials can be followed and pruned by it.
        enough = min(result.split, 2) if result.goal else 2
        is_reported = bool(ranked) and ranked[0].is_score and ranked[0].split <= enough
        ranked = ranked if is_reported else [result, *(x for x in ranked if x.name != result.name)]
    return [*ranked[:1], *(x for x in ranked[1:6] if x.is_score)]


def _rank(metric: Metric) -> tuple[bool, int, int]:
    kind = 0 if metric.is_monitored else 2 if has_word(metric.name, "loss") else 1
    return not metric.is_score, metric.split, kind


def result_of(
    script: Script, function: ast.FunctionDef, settings: dict[str, Any], direction: str
) -> Metric | None:
    """What a Hydra task function returns, which hpd reports as `result`."""
    own = {x.name: x for x in script.all(ast.FunctionDef) if not x.col_offset}
    returned: list[ast.expr] = []
    for value in _returned(function):
        called = own.get(dotted(value).removesuffix("()")) if isinstance(value, ast.Call) else None
        returned += _returned(called) if called else [value]
    returned = [x for x in returned if not isinstance(x, ast.Constant | ast.Tuple | ast.Dict)]
    # lightning-hydra-template returns None until this key is set.
    is_unset = "optimized_metric" in ast.unparse(function) and not any(
        key.endswith("optimized_metric") and name for key, name in settings.items()
    )
    if not returned or is_unset:
        return None
    words = ast.unparse(returned[-1])
    stated = _MODES.get(direction.rpartition(".")[2][:3].lower())
    goal = (None if _is_computed(returned[-1]) else goal_of(words)) or stated
    source = script.resolve(returned[-1]) or returned[-1]
    return Metric("result", goal, words, is_computed=_is_computed(source))


def _is_computed(node: ast.expr) -> bool:
    return any(isinstance(x, ast.BinOp | ast.UnaryOp) for x in ast.walk(node))


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, ast.FunctionDef):
            yield from _returned(child)


def trainer_settings(script: Script, tool: Tool | None) -> dict[str, Any]:
    """What a script that takes all of TrainingArguments needs, so that it trains and evaluates."""
    if not tool:
        return {}
    needed: dict[str, Any] = {x: True for x in ("do_train", "do_eval") if script.mentions(x)}
    data = [keywords(call).get("eval_dataset") for call in _trainers(script)]
    # One that asks for its data only if it is told to evaluate may have none.
    has_data = any(x and "_strategy" not in ast.unparse(x) for x in data)
    return needed | (
        {"eval_strategy": "epoch"} if has_data and not script.calls("evaluate") else {}
    )


def _monitored(script: Script, settings: dict[str, Any]) -> list[tuple[str, object]]:
    """What callbacks watch, with their modes. The checkpoint's is first, as it picks the model."""
    found: list[tuple[str, str, object]] = []
    for key, name in settings.items():
        owner, _, last = key.rpartition(".")
        if last in ("optimized_metric", "monitor") and isinstance(name, str) and "${" not in name:
            kind = settings.get(f"{owner}._target_") or settings.get(f"{owner}.class_path")
            found.append((f"{key} {kind}", name, settings.get(f"{owner}.mode".lstrip("."))))
    for call in script.all(ast.Call):
        given = keywords(call)
        if isinstance(name := script.literal(given.get("monitor")), str):
            found.append((last_name(call.func), name, script.literal(given.get("mode"))))
    found.sort(key=lambda x: ("optimized" not in x[0], "checkpoint" not in x[0].lower()))
    return [(name, mode) for _, name, mode in found]


def _trainers(script: Script) -> list[ast.Call]:
    if not any(map(script.imports, ("transformers", "trl", "sentence_transformers"))):
        return []
    return [call for call in script.all(ast.Call) if last_name(call.func).endswith("Trainer")]


def _of_trainer(script: Script, settings: dict[str, Any], tool: Tool | None) -> Iterator[str]:
    trainers = [keywords(call) for call in _trainers(script)]
    if not trainers and not tool:
        return
    written = {key: x for call in script.all(ast.Call) for key, x in keywords(call).items()}
    strategy = written.get("eval_strategy") or written.get("evaluation_strategy")
    is_scheduled = evaluates(settings, tool)
    if is_scheduled is None:
        is_scheduled = strategy is not None and script.literal(strategy) != "no"
    is_rewarded = tool is not None and tool.is_rewarded
    if is_scheduled or (script.calls("evaluate") and settings.get("do_eval") is not False):
        named = [x for key, x in settings.items() if key.endswith("metric_for_best_model")]
        for best in [script.literal(written.get("metric_for_best_model")), *named]:
            if isinstance(best, str):
                yield f"eval_{best.removeprefix('eval_')}"
        for given in trainers:
            if "compute_metrics" in given:
                yield from (f"eval_{x}" for x in _computed(script, given["compute_metrics"]))
        yield "eval_reward" if is_rewarded else "eval_loss"
    yield "reward" if is_rewarded else "train_loss"


def _computed(script: Script, given: ast.expr) -> Iterator[str]:
    named = {last_name(node) for node in ast.walk(given)}
    results = [node.body for node in ast.walk(given) if isinstance(node, ast.Lambda)]
    functions = [x for x in script.all(ast.FunctionDef) if x.name in named]
    results += [x for function in functions for x in _returned(function)]
    for result in results:
        yield from script.entries(result)
    for call in script.calls("load"):
        name = script.literal(call.args[0]) if call.args else None
        if dotted(call.func) == "evaluate.load" and name in ("accuracy", "f1"):
            yield name


def _of_xgboost(script: Script, settings: dict[str, Any]) -> Iterator[str]:
    """What it prints after each round, such as `valid-auc`. It stops early by the last metric."""
    if not script.imports("xgboost"):
        return
    known = {key.rpartition(".")[2]: value for key, value in settings.items()}
    written = [x for node in script.all(ast.Dict) for x in script.entries(node).items()]
    written += [x for call in script.all(ast.Call) for x in keywords(call).items()]
    known |= {key: value for key, x in written if (value := script.literal(x))}
    listed = [x for key, x in settings.items() if re.search(r"eval_metric\.\d+$", key)]
    named = known.get("eval_metric") or listed
    models = [last_name(x.func) for x in script.calls("XGBClassifier", "XGBRegressor")]
    objective = str(known.get("objective") or next(iter(models), "train"))
    usual = [name for starts, name in _OF_OBJECTIVES.items() if objective.startswith(starts)]
    metrics = (list(named) if isinstance(named, list | tuple) else [named]) or usual
    for call in script.calls("train", "fit"):
        given = dict(zip(["evals"], call.args[3:], strict=False)) | keywords(call)
        if not script.literal(given.get("verbose_eval", given.get("verbose", ast.Constant(1))), 1):
            continue
        pairs = getattr(script.resolve(given.get("evals", given.get("eval_set"))), "elts", [])
        sets = [script.literal(x.elts[-1]) for x in pairs if isinstance(x, ast.Tuple) and x.elts]
        if pairs and "eval_set" in given:
            sets = [f"validation_{len(pairs) - 1}"]
        yield from (f"{x}-{metric}" for x in sets if x for metric in reversed(metrics))


def _logged(script: Script) -> Iterator[tuple[str, str]]:
    """Each name that a logger is given, with the name of the function that gives it."""
    runs = {"wandb"} | {name for name, x in script.assignments() if dotted(x) == "wandb.init()"}
    of_dicts = {f"{run}.log" for run in runs} | {"hpd.report"}
    of_dicts |= {"report"} if script.imports("hpd") else set()
    inside = {x: each.name for each in script.all(ast.FunctionDef) for x in ast.walk(each)}
    for call in script.all(ast.Call):
        whole, method, given = dotted(call.func), last_name(call.func), keywords(call)
        by_name = [given[x] for x in ("name", "tag", "key", "metrics", "dictionary") if x in given]
        first = next(iter([*call.args, *by_name]), None)
        names: list[str] = []
        if whole in of_dicts or method in ("log_dict", "log_metrics"):
            names = [*_keys(script, first), *(given if method == "report" else ())]
        elif method in ("add_scalar", "log_metric") or whole in ("self.log", "pl_module.log"):
            names = script.texts(first) if len(call.args) + len(given) > 1 else []
        elif method == "add_scalars" and call.args[1:]:
            names = [f"{x}/{y}" for x in script.texts(first) for y in _keys(script, call.args[1])]
        elif method == "fit" and script.mentions("compile") and not script.imports("torch"):
            is_validated = {"validation_data", "validation_split"} & given.keys()  # Keras
            names = ["val_loss" if is_validated else "loss"]
        # Lightning's hooks are named for their data, while `train()` may well validate too.
        context = inside.get(call, "") if whole.startswith("self.log") else ""
        yield from ((name, context) for name in names)


def _keys(script: Script, node: ast.expr | None) -> Iterator[str]:
    for name, value in script.entries(node).items():
        inner = script.entries(value) if isinstance(value, ast.Dict) else {}
        yield from [f"{name}.{key}" for key in inner] or [name]
    if isinstance(mapping := script.resolve(node), ast.Dict):
        yield from (
            x for key in mapping.keys if isinstance(key, ast.JoinedStr) for x in script.texts(key)
        )


def _printed(script: Script) -> Iterator[tuple[str, str]]:
    on_errors = {x for handler in script.all(ast.ExceptHandler) for x in ast.walk(handler)}
    for call in script.calls("print", "info", "warning", "echo", "write"):
        if last_name(call.func) == "write" and not re.search("std|tqdm", dotted(call.func)):
            continue
        for argument in call.args[:1]:
            is_json = isinstance(argument, ast.Call) and last_name(argument.func) == "dumps"
            shown = argument.args if isinstance(argument, ast.Call) and is_json else [argument]
            yield from ((name, "") for each in shown for name in _keys(script, each))
        line = " ".join(map(_template, call.args))
        for name, sign in _PRINTED.findall(line):
            # With no sign, only its name tells a score from a word of a sentence.
            if sign or (goal_of(name) and not is_timed(name) and call not in on_errors):
                yield name, line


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
