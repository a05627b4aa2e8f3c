"""The draws that need no Optuna, and what the numbers of Optuna's samplers stand for."""

import json
import random
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hpd.model.events import Suggested
from hpd.protocol import space
from hpd.protocol.dependencies import params_from
from hpd.protocol.grid import grid_point
from hpd.protocol.spec import Choice, Constant, Domain, FloatRange, Formula, IntRange, StudySpec

#: TPE draws at random until so many trials have ended, which the first so many needn't wait for.
TPE_STARTUP = 10


def searched(spec: StudySpec) -> dict[str, Domain]:
    """The domains of all but constants and formulas, by position, as a sampler knows them."""
    domains = enumerate(parameter.domain for parameter in spec.parameters)
    return {str(at): x for at, x in domains if not isinstance(x, Constant | Formula)}


def draw(spec: StudySpec, number: int, study: int) -> Suggested | None:
    """None if it takes Optuna, whose own grid would repeat points that are still running."""
    if spec.method in ("random", "pbt"):
        return Suggested(study, at_random(spec, number))
    if spec.method == "grid" or not searched(spec):
        return Suggested(study, grid_point(spec.parameters, number))
    is_starting = spec.method == "bayes" and number < TPE_STARTUP
    return for_startup(spec, number, study) if is_starting else None


def at_random(spec: StudySpec, number: int) -> dict[str, Any]:
    """The study may give some of the values of a population's first members."""
    generator = random.Random(f"{spec.seed} {'founder' if spec.pbt else 'trial'} {number}")
    given = spec.pbt.initial[number] if spec.pbt and number < len(spec.pbt.initial) else {}
    return space.at_random(spec.parameters, generator, given)


def for_startup(spec: StudySpec, number: int, study: int = 0) -> Suggested:
    """A random draw, with the memo from which a sampler learns of it."""
    generator = random.Random(f"{spec.seed} trial {number}")
    drawn = {at: _draw(domain, generator.random()) for at, domain in searched(spec).items()}
    params, used = params_of(spec, drawn.__getitem__)
    return Suggested(study, params, memo_of(used, {}))


def params_of(spec: StudySpec, draw: Callable[[str], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A trial's parameters, and the sampler's numbers for them. None is drawn for an absent one."""
    positions = {x.name: str(at) for at, x in enumerate(spec.parameters)}
    drawn = {}

    def pick(name: str, domain: Domain) -> Any:
        if isinstance(domain, Constant):
            return domain.value
        drawn[positions[name]] = number = draw(positions[name])
        return _value(domain, number)

    return params_from(spec.parameters, pick), drawn


def memo_of(drawn: dict[str, Any], notes: dict[str, Any]) -> bytes:
    return json.dumps({"params": drawn, "attrs": notes}).encode()


def _draw(domain: Domain, position: float) -> float:
    match domain:
        case Choice(weights=None):
            return int(position * len(domain.values))
        case IntRange():
            return int(space.value_at(domain, position))
        case FloatRange():
            return float(space.value_at(replace(domain, q=None), position))
    return position


def _value(domain: Domain, drawn: Any) -> Any:
    match domain:
        case Choice(weights=None):
            return domain.values[drawn]
        case IntRange():
            return min(max(int(drawn), domain.low), domain.high)
        case FloatRange():
            return space.snap(domain, float(drawn))
    return space.value_at(domain, drawn)
