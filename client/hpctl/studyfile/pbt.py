"""Reads `pbt`: which parameters its rounds may change, and the values of its first members."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpctl.studyfile.keys import build, fields_of, read_keys, read_value
from hpctl.studyfile.node import MAX_INTEGER, Node, add_entry, shorten
from hpctl.studyfile.parameter_values import read_constant
from hpctl.studyfile.parameters import possible_values, varying
from hpctl.studyfile.spelling import nearest
from hpd.protocol.errors import Refusal
from hpd.protocol.parameter_name_heuristics import looks_fixed
from hpd.protocol.space import snap
from hpd.protocol.spec import Beta, Domain, FloatRange, IntRange, Normal, Parameter, Pbt
from hpd.trial.constants import POSITIONING

_EXAMPLE = "{population: 8, interval: 100}"
_DEFAULT_POPULATION = 8
_REMEDY = "or change the parameter under `parameters`"


def read_pbt(study: Mapping[str, Node], parameters: Sequence[Parameter]) -> Pbt:
    """`study` holds the top-level keys, among which is `pbt` or else `method: pbt`."""
    node = study.get("pbt") or study["method"]
    keys = read_keys(Pbt, node, f"its settings, such as {_EXAMPLE}") if "pbt" in study else {}
    if "interval" not in keys:
        raise node.refusal(
            "PBT needs an `interval`: the steps from one round to the next, in the numbers that "
            f"trials report, such as a Trainer's global_step. Write `pbt: {_EXAMPLE}`."
        )
    if "population" in keys and "run_cap" in study:
        study["run_cap"].note("this has no effect: `pbt.population` says how many members train.")
    size = keys.get("population") or study.get("run_cap")
    population = read_value(fields_of(Pbt)["population"], size) if size else _DEFAULT_POPULATION
    if "mutate" in keys:
        mutations = _listed_mutations(keys["mutate"], parameters)
    else:
        mutations = _guessed_mutations(node, parameters)
    initial = _initial(keys["initial"], parameters, population) if "initial" in keys else []
    pbt = build(Pbt, keys, population=population, mutations=mutations, initial=initial)
    if pbt.quantile == 0:
        keys["quantile"].note("with 0, no member ever copies another, and no parameter changes.")
    return pbt


def _is_never_mutable(parameter: Parameter) -> bool:
    return parameter.name.rpartition(".")[2] in POSITIONING


def _guessed_mutations(node: Node, parameters: Sequence[Parameter]) -> list[Parameter]:
    """The varying parameters whose names don't suggest that a checkpoint depends on them."""
    held = [x for x in varying(parameters) if looks_fixed(x.name, possible_values(x.domain)[0])]
    mutations = [each for each in varying(parameters) if each not in held]
    names = ", ".join(shorten(each.name) for each in held)
    remedy = ""
    if not all(map(_is_never_mutable, held)):
        remedy = " To override that, list all that may change in `pbt.mutate`."
    if not mutations:
        cause = f"{names} must stay fixed during a run" if held else "no parameter varies"
        raise node.refusal(
            f"there is nothing to mutate, as {cause}.{remedy} Add a parameter that can change, "
            "such as `learning_rate: {min: 1e-5, max: 1e-3, log: true}`, or use another method."
        )
    if held:
        node.note(
            f"{names} {'is' if len(held) == 1 else 'are'} held fixed, as a checkpoint may not "
            f"suit another value: a clone keeps its donor's.{remedy}"
        )
    return mutations


def _listed_mutations(node: Node, parameters: Sequence[Parameter]) -> list[Parameter]:
    what = "a list of parameters' names, such as [learning_rate]"
    if isinstance(node.value, dict):
        raise node.expected(f"{what}. Their ranges go under `parameters`")
    chosen: set[str] = set()
    for item in [node] if isinstance(node.value, str) else node.items(what):
        name = item.text("a parameter's name")
        named = [each for each in parameters if f"{each.name}.".startswith(f"{name}.")]
        if not named:
            raise _no_such_parameter(item, name, parameters)
        if not varying(named):
            raise item.refusal(
                f"{shorten(name)} is a constant. Give it a range or a list under `parameters`, "
                "or remove it here."
            )
        for parameter in varying(named):
            if _is_never_mutable(parameter):
                raise item.refusal(
                    f"{shorten(parameter.name)} can't change during a run, as a Trainer works out "
                    "its place in the data from it. Leave it out: a clone then keeps its donor's."
                )
            chosen.add(parameter.name)
    return [each for each in parameters if each.name in chosen]


def _no_such_parameter(node: Node, name: str, parameters: Sequence[Parameter]) -> Refusal:
    names = [each.name for each in parameters]
    in_a_group = (each for each in names if each.endswith(f".{name}"))
    guess = next(in_a_group, None) or nearest(name, names)
    hint = f"Did you mean `{shorten(guess)}`?" if guess else "Add it under `parameters`."
    return node.refusal(f"there is no parameter {shorten(repr(name))}. {hint}")


def _initial(node: Node, parameters: Sequence[Parameter], population: int) -> list[dict[str, Any]]:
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
            raise _no_such_parameter(node, name, list(by_name.values()))


def _checked(node: Node, domain: Domain) -> Any:
    """The value, with the type that the domain's own values have."""
    match domain:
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
    return _choice(node, possible_values(domain))


def _in_range(node: Node, domain: FloatRange, bounds: str) -> int | float:
    value = float(node.number())
    # Bounds that were written as exponents are a rounding away from the values that they mean.
    is_at_a_bound = math.isclose(value, domain.low) or math.isclose(value, domain.high)
    is_inside = is_at_a_bound or domain.low <= value <= domain.high
    if is_inside and math.isclose(snapped := snap(domain, value), value):
        return snapped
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
