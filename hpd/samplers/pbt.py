"""Population-based training: who copies whom, and with which changes.

Every draw follows from the study's seed and the round, so a restart decides the same.
"""

import copy
import math
import random
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from hpd.model.events import Clone, Standing
from hpd.protocol import space
from hpd.protocol.spec import Beta, Choice, Domain, FloatRange, IntRange, Normal, Pbt, StudySpec


def founder(spec: StudySpec, number: int) -> dict[str, Any]:
    assert spec.pbt is not None
    chance = random.Random(f"{spec.seed} founder {number}")
    given = spec.pbt.initial[number] if number < len(spec.pbt.initial) else {}
    drawn = [given.get(x.name, space.value_at(x.domain, chance.random())) for x in spec.parameters]
    return space.nest(spec.parameters, drawn)


def decide(spec: StudySpec, round: int, standings: Sequence[Standing], vacant: int) -> list[Clone]:
    """Members are compared only with those at the same step. Failed ones leave `vacant` places."""
    pbt, clones = spec.pbt, []
    assert pbt is not None
    chance = random.Random(f"{spec.seed} round {round}")
    ranked = sorted(
        (x for x in standings if x.cost is not None), key=lambda x: (-x.step, x.cost, x.trial)
    )
    for _, alike in groupby(ranked, key=lambda x: x.step):
        group = list(alike)
        share = min(math.ceil(len(group) * pbt.quantile), len(group) // 2)
        donors = [x for x in group[: max(share, 1)] if x.cost != math.inf]
        if not donors:
            continue
        worst = group[len(group) - share :]
        for replaces in [*(x.trial for x in worst), *[None] * vacant]:
            donor = chance.choice(donors)
            clones.append(Clone(donor.trial, replaces, _explore(pbt, donor.params, chance)))
        vacant = 0
    return clones


def perturb(domain: Domain, value: Any, factor: float, chance: random.Random) -> Any:
    """A whole number or a multiple moves by at least one place, so that small ones move at all."""
    up = 1 if factor > 1 else -1
    is_number = type(value) in (int, float)
    match domain:
        case Choice(values=values) if value in values and all(
            type(x) in (int, float) for x in values
        ):
            ordered = sorted(values)
            return ordered[min(max(ordered.index(value) + up, 0), len(ordered) - 1)]
        case IntRange() if is_number:
            new = round(value * factor)
            return min(max(new + up * (new == value), domain.low), domain.high)
        case FloatRange() if is_number:
            new = space.snap(domain, value * factor)
            return space.snap(domain, value + up * domain.q) if domain.q and new == value else new
        case Normal() | Beta() if is_number:
            top = 1.0 if isinstance(domain, Beta) else 1e300
            return perturb(FloatRange(-1e300 * (top > 1), top, q=domain.q), value, factor, chance)
    return space.value_at(domain, chance.random())


def _explore(pbt: Pbt, donors: dict[str, Any], chance: random.Random) -> dict[str, Any]:
    params = copy.deepcopy(donors)
    for parameter in pbt.mutations:
        group = params
        for part in parameter.path[:-1]:
            group = group.setdefault(part, {})
        name, domain = parameter.path[-1], parameter.domain
        if chance.random() < pbt.resample:
            group[name] = space.value_at(domain, chance.random())
        else:
            group[name] = perturb(domain, group.get(name), chance.choice(pbt.factors), chance)
    return params
