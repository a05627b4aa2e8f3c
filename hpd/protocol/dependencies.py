"""Works out a trial's parameters, of which some exist only with others or follow from them."""

import contextlib
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

from hpd.protocol.formula import FormulaError, evaluate, is_number, operands
from hpd.protocol.spec import Constant, Domain, Formula, Parameter

#: By dotted name. A parameter that is absent has no entry.
Values = dict[str, Any]


def needs(parameter: Parameter) -> list[str]:
    """The names in its `when` and its formula."""
    domain = parameter.domain
    return [*parameter.when, *(operands(domain) if isinstance(domain, Formula) else ())]


def effort(parameter: Parameter) -> int:
    """About how many operations it takes to work out."""
    steps = len(parameter.domain.steps) if isinstance(parameter.domain, Formula) else 0
    return 1 + steps + sum(map(len, parameter.when.values()))


def in_order(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Each after those that it needs, and otherwise as given. Raises graphlib.CycleError."""
    by_name = {each.name: each for each in parameters}
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(by_name, ()))
    for name, parameter in by_name.items():
        sorter.add(name, *needs(parameter))
    return [by_name[name] for name in sorter.static_order()]


def with_ancestors(some: Iterable[Parameter], ordered: Sequence[Parameter]) -> list[Parameter]:
    """Those, and all that they need by any chain. `ordered` comes from `in_order`."""
    names = {each.name for each in some}
    found = []
    for parameter in reversed(ordered):
        if parameter.name in names:
            names.update(needs(parameter))
            found.append(parameter)
    return found[::-1]


def identity(value: Any) -> Hashable:
    """Equal for 1 and 1.0, but not for True, which Python alone takes for 1."""
    return value if is_number(value) else json.dumps(value, sort_keys=True)


def holds(when: Mapping[str, list[Any]], values: Mapping[str, Any]) -> bool:
    return all(
        name in values and identity(values[name]) in map(identity, wanted)
        for name, wanted in when.items()
    )


def resolve(parameters: Sequence[Parameter], pick: Callable[[str, Domain], Any]) -> Values:
    """`pick` is asked for each parameter that exists, apart from the formulas.

    A formula that has no value is left out, and its trial fails as it starts: `check_formulas`.
    """
    values: Values = {}
    for parameter in in_order(parameters):
        name, domain = parameter.name, parameter.domain
        if holds(parameter.when, values):
            with contextlib.suppress(FormulaError):
                values[name] = (
                    evaluate(domain, values) if isinstance(domain, Formula) else pick(name, domain)
                )
    return values


def resolve_with(parameters: Sequence[Parameter], chosen: Mapping[str, Any]) -> Values:
    """`chosen` has a value for each that exists, apart from constants and formulas."""
    return resolve(parameters, lambda name, x: x.value if isinstance(x, Constant) else chosen[name])


def check_formulas(parameters: Sequence[Parameter], params: Mapping[str, Any]) -> None:
    """Raises FormulaError for one that has no value in this trial."""
    values = flatten(parameters, params)
    for parameter in in_order(parameters):
        if isinstance(parameter.domain, Formula) and holds(parameter.when, values):
            try:
                evaluate(parameter.domain, values)
            except FormulaError as error:
                raise FormulaError(f"the formula of {parameter.name}, {error}") from None


def nest(parameters: Sequence[Parameter], values: Mapping[str, Any]) -> dict[str, Any]:
    """The dict that a trial is given: in the study file's order, with groups nested."""
    params: dict[str, Any] = {}
    for parameter in parameters:
        if parameter.name in values:
            group = params
            for part in parameter.path[:-1]:
                group = group.setdefault(part, {})
            group[parameter.path[-1]] = values[parameter.name]
    return params


def flatten(parameters: Sequence[Parameter], params: Mapping[str, Any]) -> Values:
    """Undoes `nest`."""
    values = {}
    for parameter in parameters:
        group = params
        for part in parameter.path[:-1]:
            group = group.get(part, {})
        if parameter.path[-1] in group:
            values[parameter.name] = group[parameter.path[-1]]
    return values


def params_from(
    parameters: Sequence[Parameter], pick: Callable[[str, Domain], Any]
) -> dict[str, Any]:
    return nest(parameters, resolve(parameters, pick))
