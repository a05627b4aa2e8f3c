"""Reads a study's keys, and checks that they make sense together."""

import json
import re
from collections.abc import Mapping

from msgspec.structs import replace

from hpctl.studyfile.boolean_flags import check_boolean_flags
from hpctl.studyfile.command import read_command, read_on_end
from hpctl.studyfile.config import with_config
from hpctl.studyfile.early_terminate import read_early_terminate
from hpctl.studyfile.keys import build, fields_of, read_keys, read_value
from hpctl.studyfile.node import MAX_NAME, Node, Source
from hpctl.studyfile.parameters import read_parameters, varying
from hpctl.studyfile.pbt import read_pbt
from hpctl.studyfile.spelling import squash
from hpd.protocol.metric_name_heuristics import goal_of, is_loss
from hpd.protocol.spec import Goal, Method, Objective, StudySpec

_METHODS_THAT_NEED_A_METRIC = ("bayes", "gp", "cmaes", "nsga2")
_SEARCH_KEY = re.compile(
    r"(search|param(eter)?|config|feasible)space|hyperparam|sweeper|^(tuner|searcher|gridsearch)$"
    r"|^(min|max|low|high|lower|upper|minval|maxval|bounds|range|values|vals|choices|distribution)$"
)
#: As Hydra, Ray Tune, Hyperopt and Guild write them.
_SEARCH_TEXT = re.compile(
    r"\b(choice|range|interval|q?(log_?)?uniform|q?(log)?randint|grid_search)[(\[]"
    r"|^[-+\d.e]+(, ?[-+\d.e]+)+$"
)
_METADATA_KEY = re.compile(r"tags|labels|keywords|notes?|comments?|authors?|owners?")


def read_study(root: Node, default_name: str) -> StudySpec:
    keys = read_keys(StudySpec, root, "a study's keys, such as `command: python train.py`")
    objectives = _objectives(keys["metric"]) if "metric" in keys else []
    method = _method(keys, objectives)
    parameters = []
    if "parameters" in keys:
        parameters = read_parameters(keys["parameters"], grid=method == "grid")
    if not varying(parameters):
        _check_no_search_is_ignored(root.place.source)
    early_terminate = None
    if "early_terminate" in keys:
        early_terminate = read_early_terminate(keys["early_terminate"], objectives)
    if early_terminate and method == "pbt":
        raise keys["early_terminate"].refusal(
            "this does not go with PBT, whose rounds already replace the members that trail. "
            "Remove it, or use another method."
        )
    # Keys that are not named here are read by their declarations alone.
    spec = build(
        StudySpec,
        keys,
        name=_name(keys["name"]) if "name" in keys else default_name[:MAX_NAME],
        command=read_command(root, keys, parameters),
        method=method,
        objectives=objectives,
        parameters=parameters,
        early_terminate=early_terminate,
        pbt=read_pbt(keys, parameters) if method == "pbt" else None,
        on_end=read_on_end(keys["on_end"]) if "on_end" in keys else [],
        config=None,
    )
    if "config" in keys:
        spec = with_config(spec, keys)
    if spec.resources.gpus == 0 and spec.resources.gpu_memory != "auto":
        raise keys["resources"].refusal("`gpu_memory` does not go with `gpus: 0`. Remove one.")
    if parameters:
        check_boolean_flags(keys["parameters"], spec.command, parameters)
    has_target = any(objective.target is not None for objective in objectives)
    has_end = method in ("grid", "pbt") or spec.run_cap is not None or has_target
    if varying(parameters) and not has_end:
        root.note("this study runs until it is cancelled. To end it sooner, set `run_cap`.")
    return replace(spec, run_cap=None) if method == "pbt" else spec


def _name(node: Node) -> str:
    what = f"a name of 1 to {MAX_NAME} characters, on one line"
    name = node.text(what).strip()
    if not 0 < len(name) <= MAX_NAME or re.search(r"[\0-\x1f\x7f-\x9f]", name):
        raise node.expected(what)
    return name


def _method(keys: Mapping[str, Node], objectives: list[Objective]) -> Method:
    node = keys.get("method") or keys.get("pbt")
    if node is None:
        return "bayes" if objectives else "random"
    method: Method = read_value(fields_of(StudySpec)["method"], node) if "method" in keys else "pbt"
    if method != "pbt" and "pbt" in keys:
        raise keys["pbt"].refusal(
            f"this does not go with `method: {method}`. Write `method: pbt`, or remove it."
        )
    if method == "pbt" and len(objectives) != 1:
        raise node.refusal(
            "PBT ranks its members on one metric. Name exactly one, "
            "such as `metric: {name: loss, goal: minimize}`."
        )
    if method in _METHODS_THAT_NEED_A_METRIC and not objectives:
        raise node.refusal(
            f"{method} needs a metric to learn from. "
            "Add one, such as `metric: {name: loss, goal: minimize}`, or use method random."
        )
    if method == "cmaes" and len(objectives) > 1:
        raise node.refusal("cmaes takes one metric. Keep one, or use method bayes or nsga2.")
    return method


def _objectives(node: Node) -> list[Objective]:
    items = node.value if isinstance(node.value, list) else [node]
    found: dict[str, Objective] = {}
    for item in items:
        objective = _objective(item)
        if objective.name in found:
            raise item.refusal(f"{objective.name!r} is listed twice. Remove one.")
        if objective.target is not None and len(items) > 1:
            raise item.refusal("`target` works with one metric only. Remove it and set `run_cap`.")
        found[objective.name] = objective
    return list(found.values())


def _objective(node: Node) -> Objective:
    is_bare_name = not isinstance(node.value, dict)
    keys = {"name": node} if is_bare_name else read_keys(Objective, node, "a metric")
    if "name" not in keys:
        raise node.refusal("this has no `name`. Add the name that trials report, such as loss.")
    name = _name(keys["name"])
    if re.match(r"(?i)(name|goal):", name):
        raise node.expected("`name: ` and `goal: ` with a space after the colon")
    objective = build(Objective, keys, name=name)
    return objective if "goal" in keys else replace(objective, goal=_goal_by_name(node, name))


def _goal_by_name(node: Node, name: str) -> Goal:
    goal = goal_of(name)
    if goal is None:
        shown = name if re.fullmatch(r"[\w./-]+", name) else json.dumps(name, ensure_ascii=False)
        raise node.refusal(
            f"the name {name} does not say whether higher or lower is better. Add the goal: write "
            f"`{{name: {shown}, goal: maximize}}` or `{{name: {shown}, goal: minimize}}`."
        )
    if not is_loss(name):
        other = "minimize" if goal == "maximize" else "maximize"
        node.note(f"{name} is {goal}d, going by its name. If that is wrong, add `goal: {other}`.")
    return goal


def _check_no_search_is_ignored(source: Source) -> None:
    """Where nothing varies, the search may lie under unknown keys, as in another tuner's file."""
    for key, node in source.ignored:
        if _holds_a_search(key, node):
            raise node.refusal(
                "this looks like a search, but hpd does not know the key, so nothing would vary. "
                "Put what is to be searched under `parameters`, such as "
                "`parameters: {lr: {min: 1e-5, max: 1e-3, log: true}, batch_size: [16, 32]}`. "
                "If it is no search, remove the key."
            )


def _holds_a_search(key: str, node: Node) -> bool:
    if _METADATA_KEY.fullmatch(squash(key)):
        return False
    if _SEARCH_KEY.search(squash(key)):
        return True
    match node.value:
        case dict(entries):
            return any(_holds_a_search(name, child) for name, child in entries.items())
        case list(items):
            choices = sum(not isinstance(item.value, dict) for item in items)
            return choices > 1 or any(_holds_a_search("", item) for item in items)
        case str(text):
            return bool(_SEARCH_TEXT.search(text[:200]))
    return False
