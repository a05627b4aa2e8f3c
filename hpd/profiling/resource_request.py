"""What a trial must be leased: from what was asked, what was measured, and how it has failed."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hpd.model.records import JOB, Setbacks, Trial
from hpd.profiling.memory_model import Estimator
from hpd.scheduler.state import Study
from hpd.scheduler.timed_studies import timed_metric

MIB = 2**20
#: With less than this, a card cannot even hold a CUDA context.
LEAST_USEFUL = 512 * MIB
ALL_RAM = 2**62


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
    study: int = -1  # only if it has a driver, whose memory is then its own
    finishes: bool = False  # it is for a search whose driver is running, which a drain lets end
    pins: tuple[str, ...] | None = None  # for a driver that returns: the cards that it has open
    near: str | None = None  # the node that has the checkpoint which it goes on from
    shuns: tuple[tuple[str, str], ...] = ()  # nodes that lack something, and what
    tried: int = 0  # the memory on a card that it last ran out with
    is_timed: bool = False  # it is leased every core of its node, so no trial runs beside it
    least: int = 0  # on each card. The user named it, so no retry is leased less
    least_ram: int = 0
    only: tuple[int, ...] = ()  # the indices of the cards that it will take, whatever it is leased


def padded(peak: float, evidence: int = 0) -> int:
    """The lease for a peak. The margin narrows as trials are observed, since a prediction then has
    their own scatter in it."""
    return round(peak * (1.01 + 0.04 / (1 + evidence / 2))) + 64 * MIB


def need_of(study: Study, trial: Trial | None) -> Need:
    """With no trial, the least that the study's next one could need."""
    spec = study.spec_of(trial)
    ask, is_timed = spec.resources, timed_metric(spec) is not None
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
        is_alone = is_timed or ask.gpu_memory == "exclusive"
        mode = "alone" if is_alone else "share" if peak else "measure"
    firm = isinstance(ask.gpu_memory, int) and not setbacks.ooms

    ram = ask.memory if isinstance(ask.memory, int) else None
    if ram is None and (peak := _predict(study, "ram", trial)) is not None:
        ram = padded(peak)
    if setbacks.ram_floor:
        ram = ALL_RAM if setbacks.needs_all_ram else max(ram or 0, setbacks.ram_floor)
    return Need(
        gpus=ask.gpus or 0,
        cpus=ask.cpus,
        memory=memory if firm else max(memory, 2 * setbacks.ran_out_with, LEAST_USEFUL),
        mode=mode,
        firm=firm,
        ram=ram,
        firm_ram=ram == ask.memory,
        busy=study.progress.footprint.busy,
        study=study.id if study.progress.driver else -1,
        finishes=study.waiting_driver is not None,
        near=trial.resume.node if trial and trial.resume else None,
        shuns=tuple(study.unfit.items()),
        tried=setbacks.ran_out_with,
        is_timed=is_timed,
        least=ask.gpu_memory if isinstance(ask.gpu_memory, int) else 0,
        least_ram=ask.memory if isinstance(ask.memory, int) else 0,
        only=tuple(only) if len(only := study.progress.footprint.cards) == ask.gpus else (),
    )


def need_to_return(study: Study, held: int) -> Need:
    """For a driver, beyond what it already holds on each card."""
    assert study.progress.driver is not None
    need = need_of(study, study.running[JOB])
    shares = study.progress.driver.lease.cards
    memory = max(min([need.memory, *(share.memory for share in shares)]) - held, 1)
    pins = tuple(share.uuid for share in shares)
    return replace(
        need, memory=memory, firm_ram=False, pins=pins, shuns=(), least=0, least_ram=0, only=()
    )


def _predict(study: Study, kind: Literal["gpu", "ram"], trial: Trial | None) -> int | None:
    observations = getattr(study.progress.footprint, kind)
    if not observations or study.is_driver(trial):
        return None
    if study.progress.driver:  # a trial's parameters are not known before it starts
        return int(max(observation.peak for observation in observations.values()))
    if trial is None:
        return int(min([observation.peak for observation in observations.values()]))
    if kind not in study.estimators:
        study.estimators[kind] = Estimator(observations.values())
    return study.estimators[kind].predict_once(trial.number, trial.params)
