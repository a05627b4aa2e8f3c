"""Describes a study's parameters as Optuna distributions: as declared, or else as tried."""

import json
import math
import statistics
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from hpctl.export.study_data import StudyData
from hpctl.export.trial_columns import unused_name
from hpd.protocol.params import leaves
from hpd.protocol.space import snap
from hpd.protocol.spec import Beta, Choice, Constant, Domain, FloatRange, Formula, IntRange, Normal

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution
_Path = tuple[str, ...]
_MAX_EXACT_INT = 2**53  # Optuna holds whole numbers as floats


class Dimension(Struct):
    """One parameter, with the value that each trial had."""

    name: str
    distribution: Distribution
    values: dict[int, Any]  # by trial, as the distribution takes them; a trial may have none
    is_chosen: bool = True  # False if it follows from the others
    is_partial: bool = False  # its `when` left it out of some trials

    @property
    def varies(self) -> bool:
        return self.is_partial or len(set(map(repr, self.values.values()))) > 1


def dimensions(data: StudyData) -> list[Dimension]:
    mutations = data.spec.pbt.mutations if data.spec.pbt else []
    parameters = (*mutations, *data.spec.parameters)
    declared = {x.path: None if isinstance(x.domain, Formula) else x.domain for x in parameters}
    conditional = {x.path for x in parameters if x.when}
    derived = {x.path for x in parameters if isinstance(x.domain, Constant | Formula)}
    seen: dict[_Path, dict[int, Any]] = {}
    for trial in data.trials:
        for path, value in leaves(trial.params, whole=declared):
            seen.setdefault(path, {})[trial.number] = value
    found: dict[str, Dimension] = {}
    for path, values in seen.items():
        name = unused_name(".".join(path), "params", found)
        domain = declared.get(path)
        if isinstance(domain, Choice) or not _are_a_range(list(values.values()), domain):
            found[name] = _choice(name, values, domain.values if isinstance(domain, Choice) else [])
        else:
            found[name] = Dimension(name, _range(list(values.values()), domain), values)
        found[name].is_chosen = path not in derived
        found[name].is_partial = path in conditional and len(values) < len(data.trials)
    return list(found.values())


def is_number(value: object) -> bool:
    """Whether it is a finite number that is small enough for arithmetic and for an axis."""
    if type(value) is int:
        return abs(value) <= _MAX_EXACT_INT
    return type(value) is float and abs(value) < 1e300


def looks_logarithmic(values: Sequence[float]) -> bool:
    """Whether they span powers of ten, and would crowd at one end of a linear axis."""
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
    """The range is widened to every value, as PBT may have gone beyond what was declared."""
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
    if step and not all(_is_multiple(x, step) for x in ends):
        step = None
    if all(type(x) is int for x in ends):
        return IntDistribution(low, high, log=log, step=int(step or 1) or 1)
    return FloatDistribution(low, high, log=log, step=step)


def _is_multiple(value: float, step: float) -> bool:
    return math.isclose(value / step, round(value / step), abs_tol=1e-9, rel_tol=0)


def _choice(name: str, values: dict[int, Any], declared: list[Any]) -> Dimension:
    """Optuna takes only scalars, and can't tell 1 from True, so some choices become JSON text."""
    given = {_json(x): x for x in (*declared, *values.values())}
    choices = {text: x if _is_scalar(x) else text for text, x in given.items()}
    if len(set(choices.values())) < len(choices):
        choices = {text: text for text in given}
    chosen = {number: choices[_json(value)] for number, value in values.items()}
    return Dimension(name, CategoricalDistribution(list(choices.values())), chosen)


def _is_scalar(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else not isinstance(value, list | dict)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
