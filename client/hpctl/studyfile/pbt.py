"""Reads `pbt`, and works out which parameters its rounds may change."""

from collections.abc import Mapping, Sequence

from hpctl.studyfile.initial import read_initial
from hpctl.studyfile.keys import Keys
from hpctl.studyfile.node import Node, shorten
from hpctl.studyfile.parameters import no_such_parameter
from hpd.protocol.pbt_mutable import looks_fixed
from hpd.protocol.spec import Constant, Parameter, Pbt
from hpd.trial.constants import POSITIONING

SYNONYMS = {
    "population": "population_size pop_size n_population num_members members",
    "interval": "perturbation_interval perturb_interval exploit_interval length_per_round",
    "rounds": "max_rounds num_rounds generations",
    "quantile": "quantile_fraction truncate_fraction truncation_threshold",
    "resample": "resample_probability resample_prob",
    "factors": "perturbation_factors perturb_factors perturb_factor",
    "mutate": "hyperparam_mutations mutations",
    "initial": "points_to_evaluate initial_points",
}
KEYS = Keys(
    " ".join(SYNONYMS),
    synonyms={
        **SYNONYMS,
        "population": SYNONYMS["population"] + " size num_samples workers",
        "interval": SYNONYMS["interval"] + " every steps ready",
    },
    elsewhere={
        "at the top level": "run_cap metric parameters command program checkpoints",
        "under `checkpoints`": "keep_best max_size",
    },
)
_EXAMPLE = "{population: 8, interval: 100}"
_POPULATION = 8
_LARGEST_POPULATION = 10_000
_LARGEST_FACTOR = 1000


def read_pbt(study: Mapping[str, Node], parameters: Sequence[Parameter]) -> Pbt:
    """`study` holds the study's own keys, and `method` if not `pbt`."""
    node = study.get("pbt") or study["method"]
    keys = KEYS.read(node, f"its settings, such as {_EXAMPLE}") if "pbt" in study else {}
    if "interval" not in keys:
        raise node.refusal(
            "PBT needs an `interval`: the steps from one round to the next, in the numbers that "
            f"trials report, such as a Trainer's global_step. Write `pbt: {_EXAMPLE}`."
        )
    usual = Pbt(_population(keys.get("population"), study.get("run_cap")), 1)
    if "mutate" in keys:
        mutations = _listed(keys["mutate"], parameters)
    else:
        mutations = _mutable(node, parameters)
    initial = []
    if "initial" in keys:
        initial = read_initial(keys["initial"], parameters, usual.population)
    return Pbt(
        usual.population,
        keys["interval"].whole(1),
        mutations,
        rounds=keys["rounds"].whole(1) if "rounds" in keys else usual.rounds,
        quantile=_quantile(keys["quantile"]) if "quantile" in keys else usual.quantile,
        resample=_chance(keys["resample"]) if "resample" in keys else usual.resample,
        factors=_factors(keys["factors"]) if "factors" in keys else usual.factors,
        initial=initial,
    )


def _population(node: Node | None, run_cap: Node | None) -> int:
    if node and run_cap:
        run_cap.note("this has no effect: `pbt.population` says how many members train.")
    if (node := node or run_cap) is None:
        return _POPULATION
    if not 2 <= node.whole() <= _LARGEST_POPULATION:
        raise node.expected(
            f"a population of 2 to {_LARGEST_POPULATION:,} members, which copy from each other"
        )
    return node.whole()


def _quantile(node: Node) -> float:
    what = "a share from 0 to 0.5: this much of the bottom copies from as much of the top"
    if not 0 <= (share := node.number(what)) <= 0.5:
        raise node.expected(what)
    if share == 0:
        node.note("with 0, no member ever copies another, and no parameter changes.")
    return float(share)


def _chance(node: Node) -> float:
    what = "a chance from 0 to 1"
    if not 0 <= (chance := node.number(what)) <= 1:
        raise node.expected(what)
    return float(chance)


def _factors(node: Node) -> tuple[float, ...]:
    items = node.items("a list of what a value may be multiplied by, such as [0.8, 1.2]")
    for item in items:
        if item.positive() > _LARGEST_FACTOR:
            raise item.expected(f"a factor of at most {_LARGEST_FACTOR}")
    return tuple(float(item.number()) for item in items)


def _varying(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [each for each in parameters if not isinstance(each.domain, Constant)]


def _is_never_mutable(parameter: Parameter) -> bool:
    return parameter.name.rpartition(".")[2] in POSITIONING


def _mutable(node: Node, parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those whose names don't say that a checkpoint depends on them."""
    held = [each for each in _varying(parameters) if looks_fixed(each.name)]
    mutations = [each for each in _varying(parameters) if not looks_fixed(each.name)]
    names = ", ".join(shorten(each.name) for each in held)
    overrule = ""
    if not all(map(_is_never_mutable, held)):
        overrule = " To overrule that, list all that may change in `pbt.mutate`."
    if not mutations:
        cause = f"{names} must stay fixed during a run" if held else "no parameter varies"
        raise node.refusal(
            f"there is nothing to mutate, as {cause}.{overrule} Add a parameter that can change, "
            "such as `learning_rate: {min: 1e-5, max: 1e-3, log: true}`, or use another method."
        )
    if held:
        node.note(
            f"{names} {'is' if len(held) == 1 else 'are'} held fixed, as a checkpoint may not "
            f"suit another value: a clone keeps its donor's.{overrule}"
        )
    return mutations


def _listed(node: Node, parameters: Sequence[Parameter]) -> list[Parameter]:
    what = "a list of parameters' names, such as [learning_rate]"
    if isinstance(node.value, dict):
        raise node.expected(f"{what}. Their ranges go under `parameters`")
    chosen: set[str] = set()
    for item in [node] if isinstance(node.value, str) else node.items(what):
        name = item.text("a parameter's name")
        named = [each for each in parameters if f"{each.name}.".startswith(f"{name}.")]
        if not named:
            raise no_such_parameter(item, name, parameters)
        if not _varying(named):
            raise item.refusal(
                f"{shorten(name)} is a constant. Give it a range or a list under `parameters`, "
                "or remove it here."
            )
        for parameter in _varying(named):
            if _is_never_mutable(parameter):
                raise item.refusal(
                    f"{shorten(parameter.name)} can't change during a run, as a Trainer works out "
                    "its place in the data from it. Leave it out: a clone then keeps its donor's."
                )
            chosen.add(parameter.name)
    return [each for each in parameters if each.name in chosen]
