"""Leases for a controller, which holds none while its trials run."""

from msgspec.structs import replace

from hpd.model.lease import Lease
from hpd.model.reasons import Closed
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.scheduler import results, submit_checks, transitions
from hpd.scheduler.state import State


def give_up_lease(state: State, study: Study, job: Trial, now: float) -> None:
    lease = job.attempt.lease
    # What it keeps on its cards is known only once they have been read again.
    for share in lease.cards:
        transitions.await_freeing(state, study, job, replace(share, unexplained=2**62), now)
    job.attempt.usage.gpu = None
    transitions.set_lease(state, study, job, Lease(lease.node, (), 0.0, 0))
    if why := submit_checks.objection(state, study.spec.resources):
        study.source.abort(study, f"its resources_per_trial can never be met: {why}")


def why_nothing_starts(state: State, study: Study) -> Closed | None:
    """Trials run only while their controller waits for them, and it starts only once they are
    gone."""
    controller, job = study.controller, study.running.get(JOB)
    assert controller is not None
    if job:
        is_searching = controller.stage != "outside" and job.runs_on
        has_work = study.waiting or results.wants_new_trial(study)
        return Closed("its script is being run again") if has_work and not is_searching else None
    ahead = state.studies.get(controller.behind) if controller.behind is not None else None
    if ahead and JOB in ahead.running and JOB in study.waiting:
        return Closed(f"its script has made room for that of {ahead.spec.name}, and runs after it")
    if controller.behind is not None:
        controller.behind = None
        transitions.save(study)
    may_start = JOB in study.waiting and not study.running
    return Closed("its trials are being stopped") if study.waiting and not may_start else None
