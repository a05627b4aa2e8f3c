"""Trials whose parameters hpd chooses from the study file's search space."""

import math
from typing import Any

from hpd.model.actions import StartSampler, Suggest
from hpd.model.study import Source, Study
from hpd.model.study_record import Halt
from hpd.model.trial import Trial
from hpd.protocol.errors import Refusal
from hpd.protocol.grid import grid_size
from hpd.protocol.spec import StudySpec
from hpd.protocol.units import counted
from hpd.samplers import draws
from hpd.scheduler import commands, transitions


class Sampler(Source, tag="sampler"):
    memo: bytes = b""  # what Optuna's sampler keeps for the whole study

    def next_trial(self, study: Study) -> Trial | None:
        spec, number = study.spec, study.record.created
        if (drawn := draws.draw(spec, number, study.id)) is None:
            transitions.emit(study, Suggest(study.id, spec, number, self.memo))
            return None
        will_need_optuna = (study.record.planned or math.inf) > draws.TPE_STARTUP
        if drawn.trial_memo and will_need_optuna:  # it is imported while these trials run
            transitions.emit(study, StartSampler(study.id, spec))
        return Trial(study.id, number, drawn.params, drawn.trial_memo)

    def on_suggested(self, study: Study, params: dict[str, Any], *memos: bytes) -> Trial:
        trial_memo, self.memo = memos
        return Trial(study.id, study.record.created, params, trial_memo)

    def abort(self, study: Study, why: str) -> None:
        study.record.halt = study.record.halt or Halt("failed", why)
        commands.cancel_trials(study, list(study.live.values()))

    def check_extension(self, study: Study, planned: int, more: int) -> None:
        if study.spec.method != "grid":
            return
        if planned + more > (size := grid_size(study.spec.parameters)):
            remedy = f"Add at most {size - planned}" if planned < size else "Submit a wider grid"
            raise Refusal(
                f"The grid has {counted(size, 'point')}, of which {planned} are already covered, "
                f"and each runs once. {remedy}."
            )


def planned_trials(spec: StudySpec) -> int | None:
    if spec.pbt:
        return spec.pbt.population  # and one more for each clone
    if spec.method == "grid":
        return min(grid_size(spec.parameters), spec.run_cap or commands.MOST_TRIALS)
    return spec.run_cap or (None if draws.searched(spec) else 1)
