"""Reads a study's own keys, and checks that they make sense together."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, cast, get_args

from msgspec import Struct

from hpctl.studyfile import pbt
from hpctl.studyfile.boolean_flags import check_switches
from hpctl.studyfile.checkpoints import read_checkpoints
from hpctl.studyfile.command import read_command
from hpctl.studyfile.document import read_document
from hpctl.studyfile.early_terminate import read_early_terminate
from hpctl.studyfile.keys import Keys, one_of, squash
from hpctl.studyfile.node import Node, Place, Source
from hpctl.studyfile.objects import read_object
from hpctl.studyfile.on_end import read_on_end
from hpctl.studyfile.other_tuners import check_no_search_is_ignored
from hpctl.studyfile.parameters import read_parameters
from hpd.protocol.metric_names import goal_of, is_loss
from hpd.protocol.spec import (
    STALL_TIMEOUT,
    Checkpoints,
    Constant,
    Method,
    Objective,
    Resources,
    StudySpec,
)
from hpd.protocol.units import parse_duration, parse_size

_STUDY_NAMES = (
    "name description command program method metric parameters run_cap seed resources "
    "max_concurrent priority timeout stall_timeout warm_start early_terminate checkpoints pbt "
    "on_end"
)
_RESOURCE_NAMES = "gpus gpu_memory cpus memory ranks"

STUDY_KEYS = Keys(
    _STUDY_NAMES,
    synonyms={
        "name": "study_name",
        "command": "cmd entrypoint",
        "program": "script",
        "method": "sampler algorithm algo search_alg searcher strategy",
        "metric": "objective objectives",
        "metric.goal": "direction directions mode",
        "parameters": "params hyperparameters hparams search_space param_space space",
        "run_cap": "n_trials num_trials max_trials trials num_samples max_runs runs count "
        "max_evals n_iter",
        "seed": "random_seed random_state",
        "resources": "resources_per_trial",
        "resources.gpus": "num_gpus n_gpus gpus_per_trial",
        "resources.cpus": "num_cpus n_cpus cpus_per_trial",
        "max_concurrent": "n_jobs parallel parallelism concurrency max_parallel "
        "max_concurrent_trials",
        "timeout": "time_limit trial_timeout",
        "early_terminate": "early_stopping early_stop pruner",
        "on_end": "on_finish on_complete on_done on_exit notify",
        "checkpoints": "checkpoint_config",
        "checkpoints.keep_best": "keep_checkpoints_num num_to_keep",
        **{f"pbt.{key}": names for key, names in pbt.SYNONYMS.items()},
    },
    elsewhere={
        "under `resources`": _RESOURCE_NAMES,
        "under `metric`": "goal target",
        "under `pbt`": "population interval quantile resample mutate",
        "under `checkpoints`": "keep_best max_size",
    },
    silent="entity project controller job image_uri apiVersion kind $schema",
)
METRIC_KEYS = Keys(
    "name goal summary target",
    synonyms={"name": "key metric", "goal": "direction mode objective", "target": "threshold"},
    elsewhere={"at the top level": _STUDY_NAMES},
)
RESOURCE_KEYS = Keys(
    _RESOURCE_NAMES,
    synonyms={
        "gpus": "num_gpus n_gpus gpus_per_trial",
        "gpu_memory": "vram gpu_mem gpu_ram",
        "cpus": "num_cpus n_cpus cpus_per_trial cores threads",
        "memory": "ram mem",
    },
    elsewhere={"at the top level": _STUDY_NAMES},
)

METHOD_ALIASES = {
    "tpe": "bayes",
    "bayesian": "bayes",
    "nsgaii": "nsga2",
    "population_based_training": "pbt",
}
_NEED_METRIC = ("bayes", "gp", "cmaes", "nsga2")
GOAL_ALIASES = {
    "min": "minimize",
    "minimise": "minimize",
    "max": "maximize",
    "maximise": "maximize",
}
_MAX_NAME = 200
_MAX_COUNT = 10**9


class Loaded(Struct, frozen=True):
    spec: StudySpec
    notes: list[str]  # for the user, in the order of the file's lines


def load(path: Path) -> Loaded:
    """The study in the file at `path`. Raises `Refusal` for anything wrong with the file."""
    source = Source(_printable(str(path)))
    spec = _study(read_document(path, source), _printable(path.stem)[:_MAX_NAME])
    return Loaded(spec, sorted(source.notes, key=source.notes.__getitem__))


def load_mapping(keys: Mapping[str, Any]) -> Loaded:
    """The same for a dict. Its name is empty unless it gives one."""
    source = Source("study")
    spec = _study(read_object(keys, Place(source)), "")
    return Loaded(spec, list(source.notes))


def load_on_end(command: object) -> tuple[list[str], list[str]]:
    """The words of an `on_end` that is given as an option, and the notes on them."""
    source = Source("on_end")
    return read_on_end(read_object(command, Place(source))), list(source.notes)


def _printable(text: str) -> str:
    """A file's name may hold bytes that are not text."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _study(root: Node, default_name: str) -> StudySpec:
    keys = STUDY_KEYS.read(root, "a study's keys, such as `command: python train.py`")
    objectives = _objectives(keys["metric"]) if "metric" in keys else []
    method = _method(keys, objectives)
    parameters = []
    if "parameters" in keys:
        parameters = read_parameters(keys["parameters"], grid=method == "grid")
    if all(isinstance(parameter.domain, Constant) for parameter in parameters):
        check_no_search_is_ignored(root.place.source)
    early_terminate = None
    if "early_terminate" in keys:
        early_terminate = read_early_terminate(keys["early_terminate"], objectives)
    if early_terminate and method == "pbt":
        raise keys["early_terminate"].refusal(
            "this does not go with PBT, whose rounds already replace the members that trail. "
            "Remove it, or use another method."
        )
    run_cap = _whole(keys.get("run_cap"), 1, _MAX_COUNT)
    spec = StudySpec(
        name=_name(keys["name"]) if "name" in keys else default_name,
        command=read_command(root, keys, parameters),
        method=method,
        objectives=objectives,
        parameters=parameters,
        run_cap=None if method == "pbt" else run_cap,
        seed=_whole(keys.get("seed"), 0, 2**32 - 1),  # what NumPy takes
        resources=_resources(keys["resources"]) if "resources" in keys else Resources(),
        max_concurrent=_whole(keys.get("max_concurrent"), 1, _MAX_COUNT),
        priority=_whole(keys.get("priority"), -_MAX_COUNT, _MAX_COUNT) or 0,
        timeout=_timeout(keys["timeout"]) if "timeout" in keys else None,
        stall_timeout=_stall_timeout(keys.get("stall_timeout")),
        warm_start=keys["warm_start"].switch() if "warm_start" in keys else True,
        early_terminate=early_terminate,
        pbt=pbt.read_pbt(keys, parameters) if method == "pbt" else None,
        checkpoints=read_checkpoints(keys["checkpoints"])
        if "checkpoints" in keys
        else Checkpoints(),
        on_end=read_on_end(keys["on_end"]) if "on_end" in keys else [],
    )
    if parameters:
        check_switches(keys["parameters"], spec.command, parameters)
    if _is_endless(spec):
        root.note("this study runs until it is cancelled. To end it sooner, set `run_cap`.")
    return spec


def _is_endless(spec: StudySpec) -> bool:
    return (
        spec.method not in ("grid", "pbt")
        and spec.run_cap is None
        and all(objective.target is None for objective in spec.objectives)
        and not all(isinstance(parameter.domain, Constant) for parameter in spec.parameters)
    )


def _whole(node: Node | None, low: int, high: int) -> int | None:
    return None if node is None else node.whole(low, high)


def _name(node: Node) -> str:
    what = f"a name of 1 to {_MAX_NAME} characters, on one line"
    name = node.text(what).strip()
    if not 0 < len(name) <= _MAX_NAME or re.search(r"[\0-\x1f\x7f-\x9f]", name):
        raise node.expected(what)
    return name


def _method(keys: dict[str, Node], objectives: list[Objective]) -> Method:
    node = keys.get("method") or keys.get("pbt")
    if node is None:
        return "bayes" if objectives else "random"
    method: Method = "pbt"
    if "method" in keys:
        method = cast(Method, one_of(node, get_args(Method), METHOD_ALIASES))
    if method != "pbt" and "pbt" in keys:
        raise keys["pbt"].refusal(
            f"this does not go with `method: {method}`. Write `method: pbt`, or remove it."
        )
    if method == "pbt" and len(objectives) != 1:
        raise node.refusal(
            "PBT ranks its members on one metric. Name exactly one, "
            "such as `metric: {name: loss, goal: minimize}`."
        )
    if method in _NEED_METRIC and not objectives:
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
    keys = METRIC_KEYS.read(node, "a metric") if isinstance(node.value, dict) else {"name": node}
    if "name" not in keys:
        raise node.refusal("this has no `name`. Add the name that trials report, such as loss.")
    name = _name(keys["name"])
    if re.match(r"(?i)(name|goal):", name):
        raise node.expected("`name: ` and `goal: ` with a space after the colon")
    summary = None
    if "goal" in keys:
        goal = one_of(keys["goal"], ("minimize", "maximize"), GOAL_ALIASES)
    else:
        goal = _goal_by_name(node, name)
    if "summary" in keys:
        summary = one_of(keys["summary"], ("last", "best"))
    return Objective(
        name,
        goal="maximize" if goal == "maximize" else "minimize",
        summary="best" if summary == "best" else "last",
        target=float(keys["target"].number()) if "target" in keys else None,
    )


def _goal_by_name(node: Node, name: str) -> str:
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


def _resources(node: Node) -> Resources:
    keys = RESOURCE_KEYS.read(node, "what one trial needs, such as {gpus: 1, cpus: 4}")
    if "gpus" in keys and 0 < keys["gpus"].number("a whole number") < 1:
        raise keys["gpus"].refusal("write 1: trials share a card by their measured memory.")
    gpus = _whole(keys.get("gpus"), 0, _MAX_COUNT)
    cpus = float(keys["cpus"].positive()) if "cpus" in keys else 1.0
    if cpus > _MAX_COUNT:
        raise keys["cpus"].expected("the number of cores that one trial uses")
    gpu_memory = _size(keys.get("gpu_memory"), "auto", "exclusive")
    if gpus == 0 and gpu_memory != "auto":
        raise keys["gpu_memory"].refusal("this does not go with `gpus: 0`. Remove one of them.")
    return Resources(
        gpus=gpus,
        gpu_memory=cast(int | Literal["auto", "exclusive"], gpu_memory),
        cpus=cpus,
        memory=cast(int | Literal["auto"], _size(keys.get("memory"), "auto")),
        ranks=_whole(keys.get("ranks"), 1, 1024),
    )


def _size(node: Node | None, *words: str) -> int | str:
    if node is None:
        return "auto"
    if isinstance(node.value, str) and squash(node.value) in words:
        return squash(node.value)
    return node.quantity(parse_size, f"{', '.join(words)} or a size with its unit, such as 6GiB")


def _stall_timeout(node: Node | None) -> float | None:
    if node is None:
        return STALL_TIMEOUT
    if node.value is False or squash(str(node.value)) in ("off", "no", "none", "never"):
        return None
    return _timeout(node, "`off`")


def _timeout(node: Node, otherwise: str = "leave it out") -> float:
    what = "a duration, such as 45s, 90m or 1h30m"
    if isinstance(node.value, int | float):
        seconds = float(node.number(what))
    else:
        seconds = node.quantity(parse_duration, what)
    if not 0 < seconds <= _MAX_COUNT:
        raise node.expected(f"{what}, or {otherwise} for no limit")
    return seconds
