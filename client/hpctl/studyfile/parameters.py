"""Reads the `parameters` of a study file, with their groups and shorthands."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from hpctl.studyfile.distributions import read_domain
from hpctl.studyfile.keys import read_keys
from hpctl.studyfile.node import MAX_ARGUMENT, MAX_INTEGER, Node
from hpctl.studyfile.parameter_values import read_choice, read_shorthand
from hpd.protocol.errors import Refusal
from hpd.protocol.space import grid_size, value_at
from hpd.protocol.spec import Choice, Constant, Domain, Key, Parameter

# As a parameter's name, one of these more likely comes from indenting a line too far.
_STUDY_KEYS = ("run_cap", "max_concurrent", "early_terminate")
_SEED = re.compile(r"(^|[._-])(seed|random_state)$", re.IGNORECASE)


# fmt: off
class ParameterKeys:
    """The keys of one parameter. Which of them go together is up to its distribution."""

    distribution: Annotated[str, Key(
        "By default, what the other keys imply.", syntax="distribution", synonyms="type dist",
    )]
    value: Annotated[Any, Key("A constant.", syntax="anything")]
    values: Annotated[Any, Key("The choices.", syntax="list", synonyms="choice choices options")]
    probabilities: Annotated[tuple[float, ...], Key(
        "A weight for each of the values.", least=0, synonyms="weights probs",
    )]
    min: Annotated[float, Key(
        "The lowest value. Whole bounds give whole numbers: for floats, write 0.0.",
        synonyms="low lower minimum minval min_value start from",
    )]
    max: Annotated[float, Key(
        "The highest value, included.", synonyms="high upper maximum maxval max_value stop end to",
    )]
    log: Annotated[bool, Key("Draws on a log scale.", synonyms="scale log_scale logarithmic")]
    q: Annotated[float, Key("Values are multiples of this.", above=0)]
    step: Annotated[float, Key("The same as q. min must be a multiple of it.", above=0)]
    mu: Annotated[float, Key("The mean of a normal distribution.", synonyms="mean")]
    sigma: Annotated[float, Key("Its standard deviation.", above=0, synonyms="std sd stddev")]
    a: Annotated[float, Key("The first shape of a beta distribution.", above=0)]
    b: Annotated[float, Key("The second shape of a beta distribution.", above=0)]
    parameters: Annotated[Any, Key(
        "A group, which trials get as one dict.", syntax="parameters", synonyms="params",
    )]
# fmt: on


def read_parameters(node: Node, *, grid: bool) -> list[Parameter]:
    found: dict[str, Parameter] = {}
    size = 0
    for child, parameter in _walk(node, ()):
        if parameter.name in found:
            raise child.refusal(
                "a dotted name and a nested group both give this name. Rename or remove one."
            )
        found[parameter.name] = parameter
        examples = possible_values(parameter.domain)
        if _SEED.search(parameter.name) and any(isinstance(each, float) for each in examples):
            raise child.refusal(
                "a seed must be a whole number, and this gives floats. "
                "List whole `values`, or write `distribution: int_uniform`."
            )
        size += max(len(json.dumps([parameter.path, each])) for each in examples)
        if size > MAX_ARGUMENT:
            raise child.refusal(
                f"one trial's parameters would take more than {MAX_ARGUMENT:,} bytes, too much "
                "to pass to a program. Keep large values in a file and pass its path."
            )
        if grid:
            try:
                grid_size([parameter])
            except Refusal as error:
                cause = str(error).removeprefix(f"parameters.{parameter.name}: ")
                raise child.refusal(cause) from None
    parameters = list(found.values())
    if grid and grid_size(parameters) > MAX_INTEGER:
        raise node.refusal(
            f"the grid has more than {MAX_INTEGER:.0e} points. Use method random or bayes."
        )
    return parameters


def varying(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [each for each in parameters if not isinstance(each.domain, Constant)]


def possible_values(domain: Domain) -> list[Any]:
    """Every value of a list, or one that stands for a range."""
    return domain.values if isinstance(domain, Choice) else [value_at(domain, 0.5)]


def _walk(group: Node, prefix: tuple[str, ...]) -> Iterator[tuple[Node, Parameter]]:
    for name, node in group.entries("names with their values, such as `lr: [0.1, 0.01]`").items():
        path = (*prefix, name)
        if not name.strip():
            raise node.refusal("a parameter needs a name. Give it one.")
        if name in _STUDY_KEYS:
            node.note(f"this is passed to trials. To set the study's `{name}`, unindent it.")
        if isinstance(node.value, list):
            yield node, Parameter(path, read_choice(node))
        elif isinstance(node.value, dict):
            keys = read_keys(ParameterKeys, node, "a mapping", keep_empty=["value"])
            if "parameters" in keys:
                yield from _walk(_inner_group(keys), path)
            else:
                yield node, Parameter(path, read_domain(node, keys))
        elif node.spelling == "":
            raise node.refusal(
                "this gives no values. Indent its keys under it, or write null to pass None."
            )
        else:
            yield node, Parameter(path, read_shorthand(node))


def _inner_group(keys: dict[str, Node]) -> Node:
    group = keys["parameters"]
    for node in keys.values():
        if node is not group:
            raise node.refusal("this does not go with `parameters`. Remove one of them.")
    if not group.value:
        raise group.refusal("this group is empty. Add a parameter, or remove the group.")
    return group
