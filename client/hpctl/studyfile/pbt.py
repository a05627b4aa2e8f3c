"""Reads `pbt`, and works out which parameters its rounds may change."""

from collections.abc import Mapping, Sequence

from hpctl.studyfile.key_values import build, read_value
from hpctl.studyfile.keys import fields_of, read_keys
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameters import no_such_parameter, possible_values, varying
from hpctl.studyfile.pbt_initial import read_initial
from hpd.protocol.parameter_names import looks_fixed
from hpd.protocol.spec import Parameter, Pbt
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
    population = _population(keys.get("population"), study.get("run_cap"))
    if "mutate" in keys:
        mutations = _listed_mutations(keys["mutate"], parameters)
    else:
        mutations = _guessed_mutations(node, parameters)
    initial = read_initial(keys["initial"], parameters, population) if "initial" in keys else []
    pbt = build(Pbt, keys, population=population, mutations=mutations, initial=initial)
    if pbt.quantile == 0:
        keys["quantile"].note("with 0, no member ever copies another, and no parameter changes.")
    return pbt


def _population(node: Node | None, run_cap: Node | None) -> int:
    if node and run_cap:
        run_cap.note("this has no effect: `pbt.population` says how many members train.")
    given = node or run_cap
    return read_value(fields_of(Pbt)["population"], given) if given else _DEFAULT_POPULATION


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
            raise no_such_parameter(item, name, parameters)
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
