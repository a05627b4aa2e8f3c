"""Builds the JSON Schema of study files from the keys' declarations.

It is for editors: it wants each key's proper spelling, and leaves it to the loader to check that
keys make sense together. It does not ask for a command, which a sweep file may lack.
"""

from typing import Any, TypeAlias

from hpctl.studyfile.distributions import DISTRIBUTIONS
from hpctl.studyfile.keys import IGNORED, Field, default_text, fields_of, plain_text
from hpctl.studyfile.node import BOOLEAN_WORDS
from hpctl.studyfile.parameters import ParameterKeys
from hpd.policies.pruners import PRUNERS
from hpd.protocol.spec import EarlyTerminate, StudySpec
from hpd.protocol.units import DURATION_PATTERN, SIZE_PATTERN

Schema: TypeAlias = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number"]}
_SCALAR: Schema = {"type": ["string", "number", "boolean"]}
# Numbers may be strings, because some YAML readers take 1e-5 for text.
_INTEGER: Schema = {"type": ["integer", "string"], "pattern": r"^[-+]?[0-9_]+([eE][0-9]+)?$"}
_NUMBER: Schema = {
    "type": ["number", "string"],
    "pattern": r"^[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?$",
}


def study_schema() -> Schema:
    study = _mapping(StudySpec)
    study["properties"] |= {name: {"description": "hpd ignores this."} for name in IGNORED}
    parameter = _either(_mapping(ParameterKeys), _list({}), _SCALAR, {"type": "null"})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "hpd study file",
        **study,
        "definitions": {"parameter": parameter},
    }


def _mapping(block: type) -> Schema:
    properties = {name: _property(block, field) for name, field in fields_of(block).items()}
    required = [name for name, x in fields_of(block).items() if x.key.default == "required"]
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def _property(block: type, field: Field) -> Schema:
    words: list[str | bool] = [*field.literals, *field.key.words]
    words += [False] if "false" in words else []
    default = default_text(block, field)
    text = field.key.doc if default in ("", "required") else f"{field.key.doc} Default: {default}."
    value = _either(_value(field), {"enum": words}, {"type": "null"})
    return {"description": plain_text(text), **value}


def _value(field: Field) -> Schema:
    """What each syntax looks like, apart from the words that the key also takes."""
    limits = {"minimum": field.key.least, "exclusiveMinimum": field.key.above}
    limits["maximum"] = field.key.most
    bounds = {name: limit for name, limit in limits.items() if limit is not None}
    block = _mapping(field.block) if field.block else {}
    rules = [*PRUNERS, *fields_of(EarlyTerminate)["type"].key.words]
    schemas: dict[str, Schema] = {
        "word": {"enum": []},
        "text": _TEXT,
        "boolean": {"enum": [True, False, *BOOLEAN_WORDS]},
        "integer": _INTEGER | bounds,
        "number": _NUMBER | bounds,
        "numbers": _list(_NUMBER | bounds),
        "size": {"type": "string", "pattern": SIZE_PATTERN},
        "duration": _TEXT | {"exclusiveMinimum": 0, "pattern": DURATION_PATTERN},
        "block": block,
        # Each of the rest has a reader of its own.
        "anything": {},
        "list": _list({}),
        "mapping": {"type": "object"},
        "mappings": _list({"type": "object"}),
        "names": _either(_TEXT, _list(_TEXT)),
        "command": _either({"type": "string"}, _list(_SCALAR)),
        "metrics": _either(_TEXT, block, _list(_either(_TEXT, block))),
        "parameters": {
            "type": "object",
            "additionalProperties": {"$ref": "#/definitions/parameter"},
        },
        "distribution": {"enum": list(DISTRIBUTIONS)},
        "rule": {"enum": list(PRUNERS)},
        "stopping": _either(block, {"enum": [*rules, False]}),
    }
    return schemas[field.syntax]


def _either(*schemas: Schema) -> Schema:
    choices = [each for schema in schemas for each in schema.get("anyOf", [schema])]
    return {"anyOf": [each for each in choices if each != {"enum": []}]}


def _list(item: Schema) -> Schema:
    return {"type": "array", "minItems": 1, "items": item}
