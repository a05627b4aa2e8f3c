"""Reads a mapping that gives parameters some of their own values, as `when` and `initial` do."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hpctl.studyfile.node import MAX_INTEGER, MAX_ITEMS, Node, add_entry, shorten
from hpctl.studyfile.parameter_values import read_constant
from hpctl.studyfile.spelling import no_such_parameter
from hpd.protocol.formula import is_number
from hpd.protocol.space import snap
from hpd.protocol.spec import Beta, Choice, Constant, Domain, FloatRange, Formula, IntRange, Normal

_REMEDY = "or change the parameter under `parameters`"


class GivenValues:
    def __init__(self, domains: Mapping[str, Domain | Formula]) -> None:
        self.domains = domains
        self._choices: dict[str, dict[str, Any]] = {}  # a long list may be asked many times
        self._count = 0

    def entries(self, node: Node, example: str) -> dict[str, Node]:
        """By dotted name, whether they were written so or nested."""
        given: dict[str, Node] = {}
        what = f"parameters with their values, such as {example}"
        for name, child in _walk(node, "", self.domains, what):
            add_entry(given, name, child)
        return given

    def read(self, name: str, node: Node) -> Any:
        """The value, with the type that the parameter's own values have."""
        self._count += 1
        if self._count > MAX_ITEMS:
            raise node.refusal(
                f"more than {MAX_ITEMS:,} values are given, counting those of a group for each of "
                "its members. List fewer."
            )
        if not isinstance(domain := self.domains[name], Choice | Constant):
            return _number(node, domain)
        if name not in self._choices:
            values = domain.values if isinstance(domain, Choice) else [domain.value]
            self._choices[name] = {_json(x): x for x in values}
        return _choice(node, self._choices[name])


def _walk(
    group: Node, prefix: str, names: Collection[str], what: str
) -> Iterator[tuple[str, Node]]:
    for key, node in group.entries(what).items():
        name = prefix + key
        if name in names:
            yield name, node
        elif isinstance(node.value, dict) and any(x.startswith(f"{name}.") for x in names):
            yield from _walk(node, f"{name}.", names, what)
        else:
            raise no_such_parameter(node, name, names)


def _number(node: Node, domain: IntRange | FloatRange | Beta | Normal | Formula) -> int | float:
    match domain:
        case Formula():
            return node.number()
        case IntRange(low=low, high=high):
            return node.integer(low, high, f"a whole number from {low} to {high}, {_REMEDY}")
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


def _in_range(node: Node, domain: FloatRange, bounds: str) -> int | float:
    value = float(node.number())
    # Bounds that were written as exponents are a rounding away from the values that they mean.
    is_at_a_bound = math.isclose(value, domain.low) or math.isclose(value, domain.high)
    is_inside = is_at_a_bound or domain.low <= value <= domain.high
    if is_inside and math.isclose(snapped := snap(domain, value), value):
        return snapped
    what = f"a multiple of {domain.q:g}" if domain.q else "a number"
    raise node.expected(f"{what} {bounds}, {_REMEDY}")


def _choice(node: Node, by_json: dict[str, Any]) -> Any:
    if isinstance(node.value, bool) and node.spelling and _json(node.spelling) in by_json:
        return node.spelling  # the word `no`, in a list of words
    value = read_constant(node).value
    is_whole = is_number(value) and value % 1 == 0
    for spelling in [value, int(value), float(value)] if is_whole else [value]:
        if (key := _json(spelling)) in by_json and spelling == value:
            return by_json[key]
    raise node.expected(f"one of {shorten(', '.join(by_json))}, {_REMEDY}")


def _json(value: Any) -> str:
    """Python holds True and 1 equal, and programs do not."""
    return json.dumps(value, sort_keys=True)
