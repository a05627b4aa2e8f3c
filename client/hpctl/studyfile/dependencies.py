"""Reads `when`, and checks that every parameter can exist and every formula has a value."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError
from typing import Any

from msgspec.structs import replace

from hpctl.studyfile.given_values import GivenValues
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameter_values import as_yaml, check_seed
from hpd.protocol.dependencies import (
    Values,
    effort,
    holds,
    identity,
    in_order,
    resolve_with,
    with_ancestors,
)
from hpd.protocol.formula import FormulaError, evaluate, operands
from hpd.protocol.grid import Axis, Product, listing
from hpd.protocol.space import value_at
from hpd.protocol.spec import Beta, Domain, FloatRange, Formula, Normal, Parameter

MAX_DEPENDENT = 500
#: For all checks together: the values that may be worked out.
_MOST_WORK = 100_000
#: Of a longer range, only the values that are most likely to cause trouble are tried.
_MOST_LISTED = 1024


def read_when(nodes: list[Node], given: GivenValues) -> dict[str, list[Any]]:
    """`nodes` are the `when` of a parameter's groups and its own, all of which must hold."""
    when: dict[str, list[Any]] = {}
    for node in nodes:
        for name, child in given.entries(node, "{optimizer: sgd}").items():
            wanted = _wanted(child, name, given)
            if name in when and not (wanted := _common(wanted, when[name])):
                raise child.refusal("the `when` of its group rules this out. Change either.")
            when[name] = wanted
    return when


def _wanted(node: Node, name: str, given: GivenValues) -> list[Any]:
    domain = given.domains[name]
    if isinstance(domain, FloatRange | Normal | Beta) and domain.q is None:
        raise node.refusal(
            f"{shorten(name)} is continuous, so it would never have just this value. "
            "List its `values`, or give it a `q`."
        )
    is_list = isinstance(node.value, list)
    items = node.items("a value, or a list of those that will do") if is_list else [node]
    return [given.read(name, item) for item in items]


def checked(parameters: Sequence[Parameter], nodes: Mapping[str, Node]) -> list[Parameter]:
    """A formula exists only where its operands do, so it is given their conditions too."""
    try:
        ordered = in_order(parameters)
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = shorten(", which needs ".join(cycle[1:]))
        raise nodes[cycle[0]].refusal(
            f"this is a cycle: {shorten(cycle[0])} needs {chain}. "
            "Take one of them out of a `when` or a `formula`."
        ) from None
    done: dict[str, Parameter] = {}
    for parameter in ordered:
        when = dict(parameter.when)
        for operand in operands(parameter.domain) if isinstance(parameter.domain, Formula) else ():
            for name, wanted in done[operand].when.items():
                when[name] = _common(when.get(name, wanted), wanted)
        done[parameter.name] = replace(parameter, when=when)
    ordered = list(done.values())
    dependent = [x for x in ordered if x.when or isinstance(x.domain, Formula)]
    for parameter in dependent:
        family = with_ancestors([parameter], ordered)
        _try_out(nodes[parameter.name], family, _MOST_WORK // len(dependent))
    return [done[x.name] for x in parameters]


def _common(some: list[Any], others: list[Any]) -> list[Any]:
    known = set(map(identity, others))
    return [x for x in some if identity(x) in known]


def _try_out(node: Node, family: list[Parameter], work: int) -> None:
    """The last of `family` is tried with the combinations of the others, or with many of them."""
    *ancestors, parameter = family
    drawn = [(x.name, x.domain) for x in ancestors if not isinstance(x.domain, Formula)]
    axes = [_trial_values(name, domain, family) for name, domain in drawn]
    grid = Product([axis for axis, _ in axes])
    count = min(grid.size, 1 + work // sum(map(effort, family)))
    unmet = {(name, identity(x)): x for name, wanted in parameter.when.items() for x in wanted}
    exists = False
    for number in range(count):
        values = resolve_with(ancestors, grid.point(number))
        for name in parameter.when.keys() & values.keys():
            unmet.pop((name, identity(values[name])), None)
        if holds(parameter.when, values):
            exists = True
            _check_formula(node, family, values)
    if count < grid.size or not all(is_whole for _, is_whole in axes):
        return
    for (name, _), value in unmet.items():
        raise node.refusal(f"{shorten(name)} is never {as_yaml(value)}. Change the `when`.")
    if not exists:
        raise node.refusal(
            "the conditions of this `when` never hold together, so no trial would get the "
            "parameter. All of its keys must hold, and so must the `when` of all that it names."
        )


def _trial_values(name: str, domain: Domain, family: list[Parameter]) -> tuple[Axis, bool]:
    """And whether they are all of its values."""
    listed = listing(domain)
    if listed and listed[0] <= _MOST_LISTED:
        return Axis(name, *listed), True
    tail = 0.001 if isinstance(domain, Normal | Beta) else 0
    low, middle, high = (value_at(domain, x) for x in (tail, 0.5, 1 - tail))
    values = [low, high, middle, *(x for each in family for x in each.when.get(name, ()))]
    return Axis(name, len(values), values.__getitem__), False


def _check_formula(node: Node, family: list[Parameter], values: Values) -> None:
    parameter = family[-1]
    if not isinstance(formula := parameter.domain, Formula):
        return
    try:
        check_seed(node, parameter.name, [evaluate(formula, values)])
    except FormulaError as error:
        raise node.refusal(
            f"{error}. Change the formula, or leave that case out of the search or with `when`."
        ) from None
