"""Reads `config`, and checks that each parameter has its place in that file."""

import os
import re
from collections.abc import Sequence

from msgspec.structs import replace

from hpctl.studyfile.near_misses import near_miss
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameters import possible_values
from hpd.protocol.command import ARGS_MACROS, escape, macros_in
from hpd.protocol.config_file import ConfigFile, dotted
from hpd.protocol.config_file.yaml_text import KeyPath
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Config, Parameter, StudySpec
from hpd.trial.parameter_receipts import value_given


def with_config(spec: StudySpec, keys: dict[str, Node]) -> StudySpec:
    """The command gets `${config}` wherever it names the file."""
    node = keys["config"]
    what = "the path of a YAML, JSON or TOML file. What is to be searched goes under `parameters`"
    path = os.path.expanduser(node.text(what).strip())
    try:
        file = ConfigFile.read(path)
    except Refusal as error:
        raise node.refusal(str(error)) from None
    if spec.parameters:
        _check_parameters(keys["parameters"], file, spec)
    for name in (parameter.name for parameter in spec.parameters):
        value = value_given(name, spec.command)
        if value is not None and not macros_in([value]):
            raise keys.get("command", node).refusal(
                f"this gives {name} a fixed value, which would overrule the one in {path}. "
                f"Remove it, or write ${{{name}}} for the value."
            )
    command = [_with_macro(word, path) for word in spec.command]
    wants_copy = "config" in macros_in(spec.command) and not _names_neighbours(file)
    return replace(spec, command=command, config=Config(path, keeps_path=not wants_copy))


def _check_parameters(node: Node, file: ConfigFile, spec: StudySpec) -> None:
    entries = node.entries("")
    places: dict[KeyPath, Parameter] = {}
    for parameter in spec.parameters:
        entry = entries[parameter.path[0]]
        try:
            keys = file.locate(parameter.path)
            file.with_values({parameter.path: possible_values(parameter.domain)})  # all at once
        except Refusal as error:
            raise entry.refusal(str(error)) from None
        if keys in places:
            raise entry.refusal(f"{places[keys].name} sets the same value. Remove one.")
        places[keys] = parameter
    others = {keys: value for keys, value in file.places().items() if keys not in places}
    added = [keys for keys in places if keys not in file.places()]
    defaults = x if isinstance(x := others.get(("defaults",)), list) else []
    # An entry may be `optimizer: adam`, or `override /optimizer@model.optimizer: adam`.
    choices = [key for x in defaults if isinstance(x, dict) for key in x]
    groups = {re.sub(r"^(\w+ )*/?|@.*", "", key) for key in choices}
    for keys, parameter in places.items():
        entry, name = entries[parameter.path[0]], parameter.name
        is_mapping = any(isinstance(x, dict) for x in possible_values(parameter.domain))
        alike = [x for x, value in others.items() if is_mapping or not isinstance(value, dict)]
        meant = keys in added and not _is_passed(name, spec.command) and near_miss(keys, alike)
        group = re.sub(r"^\+*|@.*", "", str(keys[0]))
        if keys in added and group in groups and (meant or not keys[1:]):
            raise entry.refusal(
                f"{group} is a Hydra config group in {file.name}. Leave `config` out: a Hydra "
                "script needs none, as its parameters become overrides."
            )
        if meant:
            raise entry.refusal(
                f"{file.name} has no {name}. Did you mean `{dotted(meant)}`? "
                "If it is a new key, add it to that file, with any value."
            )
        if keys in added and "_self_" in defaults[:-1]:
            raise entry.refusal(
                f"{file.name} has no {name}, and the Hydra defaults after its `_self_` could "
                "overrule one that is added. Remove `config`, and parameters become overrides."
            )
        if behind := [dotted(x) for x in file.left_behind(keys) if x in others]:
            entry.note(
                f"{shorten(', '.join(behind))} will keep the value in {file.name}, though an alias "
                f"takes it from {name}. To vary it too, add `{behind[0]}: {{formula: {name}}}`."
            )
    if added:
        names = shorten(", ".join(map(dotted, added)))
        node.note(f"{file.name} has no {names}, so hpd adds that to each trial's copy.")


def _is_passed(name: str, command: Sequence[str]) -> bool:
    """Whether the command hands it over as a value, and not just inside a name like runs/${lr}."""
    values = {word.rpartition("=")[2] for word in command}
    return f"${{{name}}}" in values or not ARGS_MACROS.isdisjoint(macros_in(command))


def _with_macro(word: str, path: str) -> str:
    start, equals, value = word.rpartition("=")
    is_the_file = "\0" not in value and os.path.realpath(value) == os.path.realpath(path)
    return f"{start}{equals}${{config}}" if is_the_file or value == escape(path) else word


def _names_neighbours(file: ConfigFile) -> bool:
    """Whether a value may be a path from the file's folder, as `_base_: ../base.yaml` is."""
    folder, suffix = os.path.dirname(file.name), os.path.splitext(file.name)[1]
    texts = [x for x in file.leaves().values() if isinstance(x, str)]
    paths = [x for text in texts if (x := re.sub(r"^!\w+[ :]", "", text).strip())]
    relative = [os.path.join(folder, x) for x in paths if not os.path.isabs(x)]
    return any(os.path.exists(x) or os.path.exists(x + suffix) for x in relative)
