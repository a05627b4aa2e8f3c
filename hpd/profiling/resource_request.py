"""What a trial must be leased: from what was asked, what was measured, and how it has failed."""

from typing import Literal

from msgspec.structs import replace

from hpd.model.footprint import Observation
from hpd.model.need import ALL_RAM, MIB, MIN_GPU_MEMORY, Mode, Need
from hpd.model.study import Study
from hpd.model.trial import JOB, Retries, Trial
from hpd.profiling.memory_model import MemoryModel
from hpd.profiling.timed_metrics import timed_metric


def padded(peak: float, evidence: int = 0) -> int:
    """The lease for a peak. The margin narrows as trials are observed, since a prediction then has
    their own scatter in it."""
    return round(peak * (1.01 + 0.04 / (1 + evidence / 2))) + 64 * MIB


def need_of(study: Study, trial: Trial | None) -> Need:
    """With no trial, the least that the study's next one could need."""
    spec, footprint = study.spec_of(trial), study.record.footprint
    ask, is_timed = spec.resources, timed_metric(spec) is not None
    retries = trial.retries if trial else Retries()
    named_gpu_memory = ask.gpu_memory if isinstance(ask.gpu_memory, int) else None
    named_ram = ask.memory if isinstance(ask.memory, int) else None

    mode: Mode = "share"
    gpu_memory = 0
    if retries.needs_largest:
        mode = "largest"
    elif named_gpu_memory is not None:
        gpu_memory = named_gpu_memory
    elif ask.gpus:
        peak = _predict(study, "gpu", trial)
        gpu_memory = padded(peak, len(footprint.gpu)) if peak else 0
        is_alone = is_timed or ask.gpu_memory == "exclusive"
        mode = "alone" if is_alone else "share" if peak else "measure"
    is_fixed = named_gpu_memory is not None and not retries.ooms
    if not is_fixed:
        gpu_memory = max(gpu_memory, 2 * retries.ran_out_with, MIN_GPU_MEMORY)

    ram = named_ram
    if ram is None and (peak := _predict(study, "ram", trial)) is not None:
        ram = padded(peak)
    if retries.ram_floor:
        ram = ALL_RAM if retries.needs_all_ram else max(ram or 0, retries.ram_floor)
    return Need(
        gpus=ask.gpus or 0,
        cpus=ask.cpus,
        gpu_memory=gpu_memory,
        mode=mode,
        is_gpu_memory_fixed=is_fixed,
        ram=ram,
        is_ram_fixed=ram == ask.memory,
        load=footprint.load,
        min_gpu_memory=named_gpu_memory or 0,
        min_ram=named_ram or 0,
        ran_out_with=retries.ran_out_with,
        is_timed=is_timed,
        card_indices=tuple(footprint.cards) if len(footprint.cards) == ask.gpus else (),
        preferred_node=trial.resume.node if trial and trial.resume else None,
        excluded_nodes=tuple(study.unfit_nodes.items()),
        only_node=_only_node(study),
        study=study.id if study.controller else -1,
        ignores_drain=study.idle_controller is not None,
    )


def need_to_return(study: Study, held: int) -> Need:
    """For a controller, beyond what it already holds on each card."""
    assert study.controller is not None
    need, shares = need_of(study, study.running[JOB]), study.controller.lease.cards
    return replace(
        need,
        gpu_memory=max(min([need.gpu_memory, *(share.memory for share in shares)]) - held, 1),
        pinned_cards=tuple(share.uuid for share in shares),
        is_ram_fixed=False,
        min_gpu_memory=0,
        min_ram=0,
        card_indices=(),
        excluded_nodes=(),
    )


def _only_node(study: Study) -> tuple[str, str] | None:
    script = study.controller
    if not (script and script.why_local and study.idle_controller):
        return None
    return script.lease.node, f"cannot run the script up to its search, as {script.why_local}"


def _predict(study: Study, kind: Literal["gpu", "ram"], trial: Trial | None) -> int | None:
    footprint = study.record.footprint
    observations: dict[int, Observation] = getattr(footprint, kind)
    if not observations or study.is_controller(trial):
        return None
    if trial is None or not study.source.chooses_params:
        peaks = [observation.peak for observation in observations.values()]
        return min(peaks) if study.source.chooses_params else max(peaks)
    if kind not in footprint.models:
        switches = {name for parameter in study.spec.parameters for name in parameter.when}
        footprint.models[kind] = MemoryModel(observations.values(), switches)
    model: MemoryModel = footprint.models[kind]
    return model.predict_once(trial.number, trial.params)
