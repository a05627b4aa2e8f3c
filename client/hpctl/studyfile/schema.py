"""The JSON Schema of study files. Its keys and words are the loader's, so the two can't drift.

It is for editors: it wants each key's proper spelling, and leaves it to the loader to check that
keys make sense together. It does not ask for a command, which a sweep file may lack.
"""

from typing import Any, TypeAlias, get_args

from hpctl.studyfile import checkpoints, distributions, early_terminate, parameters, pbt, study
from hpctl.studyfile.keys import Keys
from hpctl.studyfile.node import SWITCH_WORDS
from hpd.protocol.spec import Method, StoppingRule

Schema: TypeAlias = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number"]}
_AMOUNT = r"([0-9]+\.?[0-9]*|\.[0-9]+) *"
_SIZE: Schema = {"type": "string", "pattern": rf"^{_AMOUNT}([bB]|[kKmMgGtT][iI]?[bB]?)$"}
_DURATION: Schema = {
    "type": ["number", "string"],
    "exclusiveMinimum": 0,
    "pattern": rf"^{_AMOUNT}([a-zA-Z]+ *({_AMOUNT}[a-zA-Z]+ *)*)?$",
}
_SWITCH: Schema = {"enum": [True, False, *SWITCH_WORDS]}
_COMMAND: Schema = {
    "type": ["string", "array"],
    "minItems": 1,
    "items": {"type": ["string", "number", "boolean"]},
}


def study_schema() -> Schema:
    metric = _either(_TEXT, {"$ref": "#/definitions/metric"})
    group = {"type": "object", "additionalProperties": {"$ref": "#/definitions/parameter"}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hpd study file",
        **_mapping(
            study.STUDY_KEYS,
            name=(_TEXT, "What to call the study. The default is the file's name."),
            description=({}, "For readers of the file."),
            command=(_COMMAND, "What a trial runs, with no shell. A string gets --name=value."),
            program=(_TEXT, "A Python script, to run with the parameters as --name=value."),
            method=(
                _words(*get_args(Method), *study.METHOD_ALIASES),
                "How to search. The default is bayes (TPE) with a metric, else random.",
            ),
            metric=(_either(metric, _list(metric)), "What to optimize; a list for several."),
            parameters=(group, "Each a constant, a list of choices, or a range with min and max."),
            run_cap=(_whole(1), "The number of trials."),
            seed=(_whole(0), "Makes the search repeatable."),
            resources=(_resources(), "What one trial needs."),
            max_concurrent=(_whole(1), "The most trials that run at once."),
            priority=(_whole(), "Higher goes first. The default is 0."),
            timeout=(_DURATION, "The longest that one attempt may take, such as 90m."),
            stall_timeout=(
                _either(_DURATION, _words("off", "no", "none", "never", False)),
                "How long a trial may be idle and silent, or off. The default is 10m.",
            ),
            warm_start=(_SWITCH, "With false, every trial starts in a fresh interpreter."),
            early_terminate=(_early_terminate(), "Stops trials that trail the others."),
            checkpoints=(_checkpoints(), "The disk budget."),
            pbt=(_pbt(), "Population-based training."),
            on_end=(_COMMAND, "A command to run when the study ends, with no shell."),
        ),
        "definitions": {"metric": _metric(), "parameter": _parameter(group)},
    }


def _metric() -> Schema:
    return {"required": ["name"]} | _mapping(
        study.METRIC_KEYS,
        name=(_TEXT, "The name that trials report, such as eval_accuracy."),
        goal=(
            _words("minimize", "maximize", *study.GOAL_ALIASES),
            "Required unless the name makes it plain, as eval_loss and val/acc do.",
        ),
        summary=(_words("last", "best"), "Which report is a trial's value. The default is last."),
        target=(_number(), "Once it is reached, no more trials start."),
    )


def _parameter(group: Schema) -> Schema:
    positive = _number(exclusiveMinimum=0)
    keys = _mapping(
        parameters.KEYS,
        distribution=(_words(*distributions.KEYS), "By default, what the other keys imply."),
        value=({}, "A constant."),
        values=(_list({}), "The choices."),
        probabilities=(_list(_number(minimum=0)), "A weight for each of the values."),
        min=(
            _number(),
            "The lowest value. Whole bounds give whole numbers: for floats, write 0.0.",
        ),
        max=(_number(), "The highest value, which is included."),
        log=(_SWITCH, "Draws on a log scale."),
        q=(positive, "Values are multiples of this."),
        step=(positive, "The same as q. min must be a multiple of it."),
        mu=(_number(), "The mean of a normal distribution."),
        sigma=(positive, "The deviation of a normal distribution."),
        a=(positive, "The first shape of a beta distribution."),
        b=(positive, "The second shape of a beta distribution."),
        parameters=(group, "A group, which trials get as one dict."),
    )
    return _either(keys, _list({}), {"type": ["string", "number", "boolean", "null"]})


def _resources() -> Schema:
    return _mapping(
        study.RESOURCE_KEYS,
        gpus=(_whole(0), "Cards for each trial. Trials share cards by their measured memory."),
        gpu_memory=(
            _either(_words("auto", "exclusive"), _SIZE),
            "On each card: auto (measured), exclusive, or a size such as 6GiB.",
        ),
        cpus=(_number(exclusiveMinimum=0), "Cores for each trial. The default is 1."),
        memory=(_either(_words("auto"), _SIZE), "RAM: auto (measured), or a size such as 8GiB."),
        ranks=(_whole(1), "Copies of the command. For Python, one for each GPU by default."),
    )


def _early_terminate() -> Schema:
    rules = (*get_args(StoppingRule), *early_terminate.ALIASES)
    keys = _mapping(
        early_terminate.KEYS,
        type=(_words(*rules), "The rule by which trials are compared."),
        min_iter=(_whole(1), "The first report of the metric that is judged."),
        max_iter=(_whole(1), "Rungs lie below this many reports."),
        s=(_whole(1), "The number of rungs, counted down from max_iter."),
        eta=(_number(exclusiveMinimum=1), "At each rung, 1 in eta goes on. The default is 3."),
        strict=(_SWITCH, "With false, hyperband judges by the best value so far, and stops fewer."),
    )
    return _either(keys | {"required": ["type"]}, _words(*rules, False))


def _checkpoints() -> Schema:
    return _mapping(
        checkpoints.KEYS,
        keep_best=(
            _either(_whole(1), _words("all")),
            "How many of the best trials keep their checkpoint. The default is 3.",
        ),
        max_size=(
            _either(_words("auto"), _SIZE),
            "Such as 50GiB. auto shares half of what is free.",
        ),
    )


def _pbt() -> Schema:
    return {"required": ["interval"]} | _mapping(
        pbt.KEYS,
        population=(_whole(2), "How many members train."),
        interval=(_whole(1), "Steps from one round to the next."),
        rounds=(_whole(1), "The most rounds that there are."),
        quantile=(_number(minimum=0, maximum=0.5), "The share of the bottom that copies the top."),
        resample=(_number(minimum=0, maximum=1), "The chance that a value is drawn afresh."),
        factors=(_list(_number(exclusiveMinimum=0)), "What a number may be multiplied by."),
        mutate=(_either(_TEXT, _list(_TEXT)), "The parameters that may change."),
        initial=(_list({"type": "object"}), "Values for each of the first members."),
    )


def _mapping(keys: Keys, /, **described: tuple[Schema, str]) -> Schema:
    assert described.keys() == set(keys.known), "the schema and the loader know other keys"
    properties = {
        key: {"description": text, **_either(schema, {"type": "null"})}
        for key, (schema, text) in described.items()
    }
    ignored = {key: {"description": "hpd ignores this."} for key in keys.silent}
    return {"type": "object", "properties": properties | ignored, "additionalProperties": False}


def _either(*schemas: Schema) -> Schema:
    return {"anyOf": [each for schema in schemas for each in schema.get("anyOf", [schema])]}


def _words(*words: str | bool) -> Schema:
    return {"enum": list(words)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "minItems": 1, "items": item}


def _number(**bounds: float) -> Schema:
    """Some readers of YAML take 1e-5 for text."""
    pattern = r"^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
    return {"type": ["number", "string"], "pattern": pattern, **bounds}


def _whole(least: int | None = None) -> Schema:
    bounds = {} if least is None else {"minimum": least}
    return {"type": ["integer", "string"], "pattern": r"^[-+]?[0-9_]+([eE][0-9]+)?$", **bounds}
