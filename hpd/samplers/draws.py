"""The draws that need no Optuna, and what the numbers of Optuna's samplers stand for."""

import json
import random
from typing import Any

from msgspec.structs import replace

from hpd.protocol import space
from hpd.protocol.spec import Choice, Constant, Domain, FloatRange, IntRange, StudySpec
from hpd.samplers.messages import Suggestion

#: TPE draws at random until so many trials have ended, which the first so many needn't wait for.
TPE_STARTUP = 10


def varies(spec: StudySpec) -> bool:
    return bool(searched(spec))


def searched(spec: StudySpec) -> dict[str, Domain]:
    """The domains of all but the constants. A sampler knows parameters by their positions."""
    domains = enumerate(parameter.domain for parameter in spec.parameters)
    return {str(at): domain for at, domain in domains if not isinstance(domain, Constant)}


def draw(spec: StudySpec, number: int) -> Suggestion | None:
    """None if it takes Optuna, whose own grid would repeat points that are still running."""
    if spec.method == "pbt":
        return Suggestion(founder(spec, number))
    if spec.method == "random":
        return Suggestion(at_random(spec, number))
    if spec.method == "grid" or not varies(spec):
        return Suggestion(space.grid_point(spec.parameters, number))
    return for_startup(spec, number) if spec.method == "bayes" and number < TPE_STARTUP else None


def founder(spec: StudySpec, number: int) -> dict[str, Any]:
    """One of a population's first members."""
    assert spec.pbt is not None
    generator = random.Random(f"{spec.seed} founder {number}")
    given = spec.pbt.initial[number] if number < len(spec.pbt.initial) else {}
    drawn = [space.value_at(x.domain, generator.random()) for x in spec.parameters]
    values = [given.get(x.name, value) for x, value in zip(spec.parameters, drawn, strict=True)]
    return space.nest(spec.parameters, values)


def at_random(spec: StudySpec, number: int) -> dict[str, Any]:
    generator = _generator(spec, number)
    values = [space.value_at(x.domain, generator.random()) for x in spec.parameters]
    return space.nest(spec.parameters, values)


def for_startup(spec: StudySpec, number: int) -> Suggestion:
    """A random draw, with the memo from which a sampler learns of it."""
    generator = _generator(spec, number)
    drawn = {at: _draw(domain, generator.random()) for at, domain in searched(spec).items()}
    return Suggestion(params_of(spec, drawn), memo_of(drawn, {}))


def params_of(spec: StudySpec, drawn: dict[str, Any]) -> dict[str, Any]:
    values = [_value(x.domain, drawn.get(str(at))) for at, x in enumerate(spec.parameters)]
    return space.nest(spec.parameters, values)


def memo_of(drawn: dict[str, Any], notes: dict[str, Any]) -> bytes:
    return json.dumps({"params": drawn, "attrs": notes}).encode()


def _generator(spec: StudySpec, number: int) -> random.Random:
    return random.Random(f"{spec.seed} trial {number}")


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
        case Constant():  # for which nothing is drawn
            return domain.value
        case Choice(weights=None):
            return domain.values[drawn]
        case IntRange():
            return min(max(int(drawn), domain.low), domain.high)
        case FloatRange():
            return space.snap(domain, float(drawn))
    return space.value_at(domain, drawn)
