"""Reads `pbt.initial`: the first members' values, each checked against its parameter's domain."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpctl.studyfile.node import MAX_INTEGER, Node, add_entry, shorten
from hpctl.studyfile.parameter_values import read_constant
from hpctl.studyfile.parameters import no_such_parameter, possible_values
from hpd.protocol.space import snap
from hpd.protocol.spec import Beta, Domain, FloatRange, IntRange, Normal, Parameter

_REMEDY = "or change the parameter under `parameters`"


def read_initial(
    node: Node, parameters: Sequence[Parameter], population: int
) -> list[dict[str, Any]]:
    items = node.items("a list with a mapping for each member, such as [{lr: 0.1}, {lr: 0.01}]")
    if len(items) > population:
        raise node.refusal(
            f"this lists {len(items)} members, and the population is {population}. "
            "Raise `population`, or list fewer."
        )
    by_name = {each.name: each for each in parameters}
    members = []
    for item in items:
        given: dict[str, Node] = {}
        for name, child in _walk(item, "", by_name):
            add_entry(given, name, child)
        members.append({name: _checked(x, by_name[name].domain) for name, x in given.items()})
    return members


def _walk(group: Node, prefix: str, by_name: Mapping[str, Parameter]) -> Iterator[tuple[str, Node]]:
    for key, node in group.entries("parameters with their values, such as {lr: 0.1}").items():
        name = prefix + key
        if name in by_name:
            yield name, node
        elif any(other.startswith(f"{name}.") for other in by_name):
            yield from _walk(node, f"{name}.", by_name)
        else:
            raise no_such_parameter(node, name, list(by_name.values()))


def _checked(node: Node, domain: Domain) -> Any:
    """The value, with the type that the domain's own values have."""
    match domain:
        case IntRange(low=low, high=high):
            if not low <= node.integer() <= high:
                raise node.expected(f"a whole number from {low} to {high}, {_REMEDY}")
            return node.integer()
        case FloatRange(low=low, high=high):
            return _in_range(node, domain, f"from {low:g} to {high:g}")
        case Beta():
            return _in_range(node, FloatRange(0.0, 1.0, q=domain.q), "from 0 to 1")
        case Normal():
            largest = float(MAX_INTEGER * domain.q) if domain.q else 1e300
            largest = min(largest, 2.0**62 if isinstance(domain.q, int) else 1e300)
            low = math.ulp(0) if domain.log else -largest
            bounds = "above 0" if domain.log else "of a usual size"
            return _in_range(node, FloatRange(low, largest, q=domain.q), bounds)
    return _choice(node, possible_values(domain))


def _in_range(node: Node, domain: FloatRange, bounds: str) -> int | float:
    value = float(node.number())
    # Bounds that were written as exponents are a rounding away from the values that they mean.
    is_inside = domain.low <= value <= domain.high or any(
        math.isclose(value, bound) for bound in (domain.low, domain.high)
    )
    if is_inside and math.isclose(nearest := snap(domain, value), value):
        return nearest
    what = f"a multiple of {domain.q:g}" if domain.q else "a number"
    raise node.expected(f"{what} {bounds}, {_REMEDY}")


def _choice(node: Node, values: list[Any]) -> Any:
    # As JSON, because Python holds True and 1 equal and programs do not.
    by_json = {json.dumps(value, sort_keys=True): value for value in values}
    if isinstance(node.value, bool) and node.spelling and node.spelling in values:
        return node.spelling  # the word `no`, in a list of words
    value = read_constant(node).value
    if (key := json.dumps(value, sort_keys=True)) in by_json:
        return by_json[key]
    for each in values:
        if {type(each), type(value)} == {int, float} and each == value:
            return each
    raise node.expected(f"one of {shorten(', '.join(by_json))}, {_REMEDY}")
