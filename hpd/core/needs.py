"""What a trial must be leased: from what was asked, what was measured, and how it has failed."""

from typing import Literal

from msgspec import Struct

from hpd.core.estimates import Estimator
from hpd.core.records import Setbacks, Trial
from hpd.core.state import Study

MIB = 2**20
#: With less than this, a card cannot even hold a CUDA context.
LEAST_USEFUL = 512 * MIB


class Need(Struct, frozen=True):
    gpus: int
    cpus: float
    memory: int  # on each card
    #: `measure` and `alone` take any card to themselves; `largest` takes one of the largest.
    mode: Literal["share", "measure", "alone", "largest"]
    firm: bool  # the user named the size. Else the roomiest card will do, even if it is too small
    ram: int | None  # None if nothing is known
    firm_ram: bool
    busy: float


def padded(peak: float, evidence: int = 0) -> int:
    """The lease for a peak. The margin narrows as trials are observed, since a prediction then has
    their own scatter in it."""
    return round(peak * (1.01 + 0.04 / (1 + evidence / 2))) + 64 * MIB


def need_of(study: Study, trial: Trial | None) -> Need:
    """With no trial, the least that the study's next one could need."""
    ask = study.spec.resources
    setbacks = trial.setbacks if trial else Setbacks()
    mode: Literal["share", "measure", "alone", "largest"] = "share"
    memory = 0
    if setbacks.needs_largest:
        mode = "largest"
    elif isinstance(ask.gpu_memory, int):
        memory = ask.gpu_memory
    elif ask.gpus:
        peak = _predict(study, "gpu", trial)
        memory = padded(peak, len(study.progress.footprint.gpu)) if peak else 0
        mode = "alone" if ask.gpu_memory == "exclusive" else "share" if peak else "measure"
    firm = isinstance(ask.gpu_memory, int) and not setbacks.ooms

    ram = ask.memory if isinstance(ask.memory, int) else None
    if ram is None and (peak := _predict(study, "ram", trial)) is not None:
        ram = padded(peak)
    if setbacks.ram_floor:
        ram = 2**62 if setbacks.needs_all_ram else max(ram or 0, setbacks.ram_floor)
    return Need(
        gpus=ask.gpus or 0,
        cpus=ask.cpus,
        memory=memory if firm else max(memory, 2 * setbacks.ran_out_with, LEAST_USEFUL),
        mode=mode,
        firm=firm,
        ram=ram,
        firm_ram=ram == ask.memory,
        busy=study.progress.footprint.busy,
    )


def _predict(study: Study, kind: Literal["gpu", "ram"], trial: Trial | None) -> int | None:
    observations = getattr(study.progress.footprint, kind)
    if not observations:
        return None
    if kind not in study.estimators:
        study.estimators[kind] = Estimator(observations.values())
    estimator = study.estimators[kind]
    return estimator.predict(trial.params) if trial else estimator.least
