"""Reads the `parameters` of a study file, with their groups and shorthands."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any

from msgspec import Struct

from hpctl.studyfile.dependencies import MAX_DEPENDENT, checked, read_when
from hpctl.studyfile.distributions import read_domain
from hpctl.studyfile.formula import read_formula
from hpctl.studyfile.given_values import GivenValues
from hpctl.studyfile.keys import fields_of, read_keys
from hpctl.studyfile.node import MAX_ARGUMENT, MAX_INTEGER, Node
from hpctl.studyfile.parameter_values import (
    check_seed,
    read_choice,
    read_shorthand,
)
from hpd.protocol.errors import Refusal
from hpd.protocol.formula import operands
from hpd.protocol.grid import CONTINUOUS, grid_size, listing
from hpd.protocol.space import value_at
from hpd.protocol.spec import Choice, Constant, Domain, Formula, Key, Parameter

# As a parameter's name, one of these more likely comes from indenting a line too far.
_STUDY_KEYS = ("run_cap", "max_concurrent", "early_terminate")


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
    formula: Annotated[str, Key(
        "Arithmetic on other parameters, such as 2 * lora.r.",
        synonyms="expr expression eval equation derived compute",
    )]
    when: Annotated[Any, Key(
        "It exists only if each of these parameters has the value, or one of those listed.",
        syntax="mapping", synonyms="if only_if condition conditions depends_on requires parent",
    )]
    parameters: Annotated[Any, Key(
        "A group, which trials get as one dict.", syntax="parameters", synonyms="params",
    )]
# fmt: on


class _Entry(Struct):
    """A parameter as it was written. It can be read once the names of all are known."""

    node: Node
    path: tuple[str, ...]
    keys: dict[str, Node]  # of a mapping, without `when`
    conditions: list[Node]  # the `when` of its groups, and its own


def read_parameters(node: Node, *, grid: bool) -> list[Parameter]:
    entries: dict[str, _Entry] = {}
    for entry in _walk(node, (), []):
        if entries.setdefault(".".join(entry.path), entry) is not entry:
            raise entry.node.refusal(
                "a dotted name and a nested group both give this name. Rename or remove one."
            )
    if sum(bool(x.conditions) or "formula" in x.keys for x in entries.values()) > MAX_DEPENDENT:
        raise node.refusal(
            f"more than {MAX_DEPENDENT} parameters have a `when` or a `formula`. Use fewer."
        )
    domains = {}
    size = 0
    for name, entry in entries.items():
        domains[name] = domain = _domain(entry, entries)
        examples = possible_values(domain)
        check_seed(entry.node, name, examples)
        size += max(len(json.dumps([entry.path, each])) for each in examples)
        if size > MAX_ARGUMENT:
            raise entry.node.refusal(
                f"one trial's parameters would take more than {MAX_ARGUMENT:,} bytes, too much "
                "to pass to a program. Keep large values in a file and pass its path."
            )
        if grid and not isinstance(domain, Formula) and not listing(domain):
            raise entry.node.refusal(CONTINUOUS)
    given = GivenValues(domains)
    parameters = [
        Parameter(x.path, domains[name], read_when(x.conditions, given))
        for name, x in entries.items()
    ]
    parameters = checked(parameters, {name: entry.node for name, entry in entries.items()})
    if grid:
        _check_grid(node, parameters)
    return parameters


def varying(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those whose values are chosen."""
    return [each for each in parameters if not isinstance(each.domain, Constant | Formula)]


def possible_values(domain: Domain | Formula) -> list[Any]:
    """Every value of a list, or one that stands for a range or a formula."""
    if isinstance(domain, Formula):
        return [2]
    return domain.values if isinstance(domain, Choice) else [value_at(domain, 0.5)]


def _check_grid(node: Node, parameters: list[Parameter]) -> None:
    try:
        size = grid_size(parameters)
    except Refusal as error:
        raise node.refusal(str(error)) from None
    if size > MAX_INTEGER:
        raise node.refusal(
            f"the grid has more than {MAX_INTEGER:.0e} points. Use method random or bayes."
        )


def _walk(group: Node, prefix: tuple[str, ...], outer: list[Node]) -> Iterator[_Entry]:
    for name, node in group.entries("names with their values, such as `lr: [0.1, 0.01]`").items():
        path = (*prefix, name)
        if not name.strip():
            raise node.refusal("a parameter needs a name. Give it one.")
        if name in _STUDY_KEYS:
            node.note(f"this is passed to trials. To set the study's `{name}`, unindent it.")
        keys = _keys(node) if isinstance(node.value, dict) else {}
        conditions = [*outer, keys.pop("when")] if "when" in keys else outer
        if "parameters" not in keys:
            yield _Entry(node, path, keys, conditions)
        elif _alone(keys, "parameters").value:
            yield from _walk(keys["parameters"], path, conditions)
        else:
            raise keys["parameters"].refusal(
                "this group is empty. Add a parameter, or remove the group."
            )


def _keys(node: Node) -> dict[str, Node]:
    """An unknown one is refused, as the search would not be the one that was meant."""
    formula = node.entries("").get("formula")
    text = (formula and formula.spelling) or ""
    if formula and len(node.entries("")) > 1 and text.count("(") > text.count(")"):
        raise formula.refusal("inside {...}, YAML ends this at its comma. Put it in quotes.")
    ignored = node.place.source.ignored
    before = len(ignored)
    keys = read_keys(ParameterKeys, node, "a mapping", keep_empty=["value", "when"])
    for _, unknown in ignored[before:]:
        raise unknown.refusal(
            f"unknown key. A parameter takes {', '.join(fields_of(ParameterKeys))}. For a group "
            "of parameters, put them under an inner `parameters` key, and for a constant mapping "
            "under `value`. A remark goes after a #."
        )
    return keys


def _alone(keys: dict[str, Node], name: str) -> Node:
    for key, node in keys.items():
        if key != name:
            raise node.refusal(f"this does not go with `{name}`. Remove one of them.")
    return keys[name]


def _domain(entry: _Entry, names: Collection[str]) -> Domain | Formula:
    node = entry.node
    if "formula" in entry.keys:
        return read_formula(_alone(entry.keys, "formula"), names)
    if isinstance(node.value, dict):
        return read_domain(node, entry.keys)
    if isinstance(node.value, list):
        return read_choice(node)
    if node.spelling == "":
        raise node.refusal(
            "this gives no values. Indent its keys under it, or write null to pass None."
        )
    if _looks_like_a_formula(node, names):
        raise node.refusal(
            f"every trial would get the text {node.shown()}. To compute it, write "
            "{formula: ...}, and for this very text {value: ...}."
        )
    return read_shorthand(node)


def _looks_like_a_formula(node: Node, names: Collection[str]) -> bool:
    """`lr-5` and `data/2` are more likely names."""
    if isinstance(node.value, str) and not node.is_tagged and re.search(r"[ *(]", node.value):
        with contextlib.suppress(Refusal):
            formula = read_formula(node, names)
            return len(formula.steps) > 1 and bool(operands(formula))
    return False
