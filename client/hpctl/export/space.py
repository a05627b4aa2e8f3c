"""A study's parameters as Optuna distributions: as declared, or else as its trials show them."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hpctl.export.snapshot import Snapshot
from hpd.protocol.params import leaves
from hpd.protocol.space import snap
from hpd.protocol.spec import Beta, Choice, Domain, FloatRange, IntRange, Normal

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution
_Path = tuple[str, ...]
_EXACT = 2**53  # Optuna holds whole numbers as floats


class Dimension(Struct):
    name: str
    distribution: Distribution
    values: dict[int, Any]  # by trial, as the distribution takes them; a trial may have none

    @property
    def varies(self) -> bool:
        return len(set(map(repr, self.values.values()))) > 1


def dimensions(taken: Snapshot) -> list[Dimension]:
    mutations = taken.spec.pbt.mutations if taken.spec.pbt else []
    declared = {x.path: x.domain for x in (*mutations, *taken.spec.parameters)}
    seen: dict[_Path, dict[int, Any]] = {}
    for trial in taken.trials:
        for path, value in leaves(trial.params, whole=declared):
            seen.setdefault(path, {})[trial.number] = value
    found: dict[str, Dimension] = {}
    for path, values in seen.items():
        name = ".".join(path)
        while name in found:
            name = f"params.{name}"
        domain = declared.get(path)
        if isinstance(domain, Choice) or not _are_a_range(list(values.values()), domain):
            found[name] = _choice(name, values, domain.values if isinstance(domain, Choice) else [])
        else:
            found[name] = Dimension(name, _range(list(values.values()), domain), values)
    return list(found.values())


def is_number(value: object) -> bool:
    """One that arithmetic and axes can take."""
    if type(value) is int:
        return abs(value) <= _EXACT
    return type(value) is float and abs(value) < 1e300


def looks_logarithmic(values: Sequence[float]) -> bool:
    """They span powers of ten, and would crowd at one end of a linear axis."""
    if not values or (low := min(values)) <= 0:
        return False
    return max(values) >= 30 * low and statistics.median_low(values) < max(values) / 5


def _are_a_range(values: list[Any], domain: Domain | None) -> bool:
    if not all(map(is_number, values)):
        return False
    if isinstance(domain, IntRange | FloatRange):
        return is_number(domain.low) and is_number(domain.high)
    return isinstance(domain, Normal | Beta) or len(set(values)) > 1


def _range(values: list[Any], domain: Domain | None) -> Distribution:
    """Wide enough for every value, as PBT may have gone beyond what was declared."""
    ends, log = list(values), looks_logarithmic(values)
    match domain:
        case FloatRange(q=int() | float()):
            ends, log = [*ends, snap(domain, domain.low), snap(domain, domain.high)], domain.log
        case IntRange() | FloatRange():
            ends, log = [*ends, domain.low, domain.high], domain.log
        case Normal():
            log = domain.log
        case Beta():
            ends, log = [*ends, 0.0, 1.0], False
    low, high = min(ends), max(ends)
    log = log and low > 0
    step = None if log else getattr(domain, "q", None)
    if step and not all(
        math.isclose(x / step, round(x / step), abs_tol=1e-9, rel_tol=0) for x in ends
    ):
        step = None
    if all(type(x) is int for x in ends):
        return IntDistribution(low, high, log=log, step=int(step or 1) or 1)
    return FloatDistribution(low, high, log=log, step=step)


def _choice(name: str, values: dict[int, Any], declared: list[Any]) -> Dimension:
    """Optuna takes only scalars, and can't tell 1 from True, so some choices become JSON text."""
    given = {_json(x): x for x in (*declared, *values.values())}
    choices = dict(_scalars(given))
    if len(set(choices.values())) < len(choices):
        choices = {text: text for text in given}
    chosen = {number: choices[_json(value)] for number, value in values.items()}
    return Dimension(name, CategoricalDistribution(list(choices.values())), chosen)


def _scalars(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for text, value in given.items():
        is_odd = isinstance(value, float) and not math.isfinite(value)
        yield text, text if is_odd or isinstance(value, list | dict) else value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
