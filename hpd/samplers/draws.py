"""Independent draws, and what a sampler's numbers stand for. None of this needs Optuna."""

import json
import random
from typing import Any

from msgspec.structs import replace

from hpd.protocol import space
from hpd.protocol.spec import Choice, Constant, Domain, FloatRange, IntRange, StudySpec
from hpd.samplers.messages import Suggestion

#: TPE draws at random until so many trials have ended, which the first so many needn't wait for.
TPE_STARTUP = 10


def at_random(spec: StudySpec, number: int) -> dict[str, Any]:
    chance = _chance(spec, number)
    values = [space.value_at(x.domain, chance.random()) for x in spec.parameters]
    return space.nest(spec.parameters, values)


def for_startup(spec: StudySpec, number: int) -> Suggestion:
    """A random draw, with the memo from which a sampler learns of it."""
    chance = _chance(spec, number)
    drawn = {
        str(position): _draw(parameter.domain, chance.random())
        for position, parameter in enumerate(spec.parameters)
        if not isinstance(parameter.domain, Constant)
    }
    return Suggestion(params_of(spec, drawn), memo_of(drawn, {}), b"")


def params_of(spec: StudySpec, drawn: dict[str, Any]) -> dict[str, Any]:
    """A sampler knows parameters by their positions."""
    values = [_value(x.domain, drawn.get(str(at))) for at, x in enumerate(spec.parameters)]
    return space.nest(spec.parameters, values)


def memo_of(drawn: dict[str, Any], notes: dict[str, Any]) -> bytes:
    return json.dumps({"params": drawn, "attrs": notes}).encode()


def _chance(spec: StudySpec, number: int) -> random.Random:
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
        case Choice(weights=None):
            return domain.values[drawn]
        case IntRange():
            return min(max(int(drawn), domain.low), domain.high)
        case FloatRange():
            return space.snap(domain, float(drawn))
    return space.value_at(domain, drawn)
