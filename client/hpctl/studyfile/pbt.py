"""Reads `pbt`: which parameters its rounds may change, and the values of its first members."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpctl.studyfile.given_values import GivenValues
from hpctl.studyfile.keys import build, fields_of, read_keys, read_value
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameter_values import as_yaml
from hpctl.studyfile.parameters import possible_values, varying
from hpctl.studyfile.spelling import no_such_parameter
from hpd.protocol.dependencies import Values, in_order, resolve_with, with_ancestors
from hpd.protocol.errors import Refusal
from hpd.protocol.parameter_name_heuristics import looks_fixed
from hpd.protocol.spec import Formula, Parameter, Pbt
from hpd.trial.constants import POSITIONING

_EXAMPLE = "{population: 8, interval: 100}"
_DEFAULT_POPULATION = 8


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


def _looks_fixed(parameter: Parameter) -> bool:
    return looks_fixed(parameter.name, possible_values(parameter.domain)[0])


def _deciding(parameters: Sequence[Parameter], test: Callable[[Parameter], bool]) -> set[str]:
    """The names of those that pass the test, and of all by which they would change."""
    return {x.name for x in with_ancestors(filter(test, parameters), in_order(parameters))}


def _guessed_mutations(node: Node, parameters: Sequence[Parameter]) -> list[Parameter]:
    """The varying parameters whose names don't suggest that a checkpoint depends on them."""
    fixed = _deciding(parameters, _looks_fixed)
    held = [each for each in varying(parameters) if each.name in fixed]
    mutations = [each for each in varying(parameters) if each not in held]
    names = ", ".join(shorten(each.name) for each in held)
    remedy = ""
    if {each.name for each in held} - _deciding(parameters, _is_never_mutable):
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
    never = _deciding(parameters, _is_never_mutable)
    for item in [node] if isinstance(node.value, str) else node.items(what):
        name = item.text("a parameter's name")
        named = [each for each in parameters if f"{each.name}.".startswith(f"{name}.")]
        if not named:
            raise no_such_parameter(item, name, [each.name for each in parameters])
        if not varying(named) and isinstance(named[0].domain, Formula):
            raise _is_a_formula(item, named[0])
        if not varying(named):
            raise item.refusal(
                f"{shorten(name)} is a constant. Give it a range or a list under `parameters`, "
                "or remove it here."
            )
        for parameter in varying(named):
            if parameter.name in never:
                source = "it" if _is_never_mutable(parameter) else "a parameter that depends on it"
                raise item.refusal(
                    f"{shorten(parameter.name)} can't change during a run, as a Trainer works out "
                    f"its place in the data from {source}. "
                    "Leave it out: a clone then keeps its donor's."
                )
            chosen.add(parameter.name)
    return [each for each in parameters if each.name in chosen]


def _initial(node: Node, parameters: Sequence[Parameter], population: int) -> list[dict[str, Any]]:
    items = node.items("a list with a mapping for each member, such as [{lr: 0.1}, {lr: 0.01}]")
    if len(items) > population:
        raise node.refusal(
            f"this lists {len(items)} members, and the population is {population}. "
            "Raise `population`, or list fewer."
        )
    ordered = in_order(parameters)
    reader = GivenValues({each.name: each.domain for each in parameters})
    return [_member(item, ordered, reader) for item in items]


def _member(node: Node, ordered: list[Parameter], reader: GivenValues) -> dict[str, Any]:
    named = {each.name: each for each in ordered}
    given = reader.entries(node, "{lr: 0.1}")
    values = {name: reader.read(name, child) for name, child in given.items()}
    for name, child in given.items():
        if isinstance(named[name].domain, Formula):
            raise _is_a_formula(child, named[name])
        if named[name].when and not _is_sure_to_exist(named[name], ordered, values):
            raise child.refusal(
                f"this exists only with {as_yaml(named[name].when)}. "
                "Give the member the values that it depends on, or leave it out."
            )
    return values


def _is_sure_to_exist(parameter: Parameter, ordered: list[Parameter], given: Values) -> bool:
    family = with_ancestors([parameter], ordered)
    is_decided = all(each.name in given for each in varying(family))
    return is_decided and parameter.name in resolve_with(family, given)


def _is_a_formula(node: Node, parameter: Parameter) -> Refusal:
    return node.refusal(
        f"{shorten(parameter.name)} follows from its formula. Name what that depends on instead."
    )
