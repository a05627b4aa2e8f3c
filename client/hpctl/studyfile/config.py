"""Reads `config`, and checks that each parameter has its place in that file."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from hpctl.studyfile.near_misses import near_miss
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameters import possible_values
from hpd.protocol.command import escape, macros_in
from hpd.protocol.config_file import ConfigFile, dotted
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import Config, Parameter, StudySpec


def with_config(spec: StudySpec, keys: dict[str, Node]) -> StudySpec:
    """The command gets `${config}` wherever it names the file."""
    node = keys["config"]
    path = os.path.expanduser(node.text("the path of a YAML, JSON or TOML file").strip())
    try:
        file = ConfigFile.read(path)
    except Refusal as error:
        raise node.refusal(str(error)) from None
    if spec.parameters:
        _check_parameters(keys["parameters"], file, spec.parameters)
    for parameter in spec.parameters:
        _check_not_overruled(keys.get("command", node), spec.command, parameter, path)
    command = [_with_macro(word, path) for word in spec.command]
    wants_copy = "config" in macros_in(spec.command) and not _names_neighbours(file)
    return replace(spec, command=command, config=Config(path, keeps_path=not wants_copy))


def _check_parameters(node: Node, file: ConfigFile, parameters: Sequence[Parameter]) -> None:
    entries, places = node.entries(""), {}
    for parameter in parameters:
        entry = entries[parameter.path[0]]
        try:
            keys = file.locate(parameter.path)
            # Of the scalars, only null can be unfit.
            values = possible_values(parameter.domain)
            file.with_values({parameter.path: values})
        except Refusal as error:
            raise entry.refusal(str(error)) from None
        if keys in places:
            raise entry.refusal(f"{places[keys].name} sets the same value. Remove one.")
        places[keys] = parameter
    others = [x for x in file.places() if x not in places]
    added = [keys for keys in places if not file.has(keys)]
    for keys in added:
        if meant := near_miss(keys, others):
            raise entries[places[keys].path[0]].refusal(
                f"{file.name} has no {dotted(keys)}. Did you mean `{dotted(meant)}`? "
                "If it is a new key, add it to that file, with any value."
            )
    if added:
        names = shorten(", ".join(map(dotted, added)))
        node.note(f"{file.name} has no {names}, which each trial's copy gets added.")


def _check_not_overruled(node: Node, command: list[str], parameter: Parameter, path: str) -> None:
    """Parsers let the command line overrule the file."""
    option = re.sub(r"\\-|_", "[-_]", re.escape(parameter.name))
    for word, following in pairwise([*command[1:], ""]):
        found = re.fullmatch(rf"--{option}|(?:--|\+*){option}=(.*)", word)
        if found and not macros_in([following if found[1] is None else word]):
            raise node.refusal(
                f"`{shorten(word)}` would overrule the parameter {parameter.name} in {path}. "
                f"Remove it, or give it the value ${{{parameter.name}}}."
            )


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
