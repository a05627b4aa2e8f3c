"""Changes a donor's parameters for its clone, in population-based training."""

import copy
import random
from typing import Any

from hpd.protocol import space
from hpd.protocol.dependencies import flatten, needs
from hpd.protocol.formula import is_number
from hpd.protocol.spec import Beta, Choice, Domain, FloatRange, Formula, IntRange, Normal, StudySpec


def perturb(domain: Domain, value: Any, factor: float, generator: random.Random) -> Any:
    """A whole number or a multiple moves by at least one place, so that small ones move at all."""
    up = 1 if factor > 1 else -1
    match domain:
        case Choice(values=values) if value in values and all(map(is_number, values)):
            ordered = sorted(values)
            return ordered[min(max(ordered.index(value) + up, 0), len(ordered) - 1)]
        case IntRange() if is_number(value):
            new = round(value * factor)
            return min(max(new + up * (new == value), domain.low), domain.high)
        case FloatRange() if is_number(value):
            new = space.snap(domain, value * factor)
            return space.snap(domain, value + up * domain.q) if domain.q and new == value else new
        case Normal() | Beta() if is_number(value):
            low, high = (0.0, 1.0) if isinstance(domain, Beta) else (-1e300, 1e300)
            return perturb(FloatRange(low, high, q=domain.q), value, factor, generator)
    return space.value_at(domain, generator.random())


def explore(spec: StudySpec, donors: dict[str, Any], generator: random.Random) -> dict[str, Any]:
    """Formulas follow the new values. A parameter that the donor lacks is drawn, if it appears."""
    assert spec.pbt is not None
    pbt, params = spec.pbt, copy.deepcopy(donors)
    present = flatten(spec.parameters, donors)
    for parameter in pbt.mutations:
        name, domain = parameter.path[-1], parameter.domain
        if isinstance(domain, Formula) or (parameter.when and parameter.name not in present):
            continue
        group = params
        for part in parameter.path[:-1]:
            group = group.setdefault(part, {})
        if generator.random() < pbt.resample:
            group[name] = space.value_at(domain, generator.random())
        else:
            group[name] = perturb(domain, group.get(name), generator.choice(pbt.factors), generator)
    if not any(map(needs, spec.parameters)):
        return params  # a script's search has parameters that its spec lacks
    return space.at_random(spec.parameters, generator, flatten(spec.parameters, params))
