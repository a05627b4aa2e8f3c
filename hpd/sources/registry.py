"""Lists the sources, and makes a new study with the right one."""

from hpd.model.study import Study
from hpd.model.study_record import StudyRecord
from hpd.policies.registry import policy_for
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import StudySpec
from hpd.sources.job import Job
from hpd.sources.sampler import Sampler, planned_trials
from hpd.sources.script import Script

AnySource = Sampler | Job | Script


def new_study(id: int, spec: StudySpec, may_search: bool = False) -> Study:
    """For a spec that `admission.accept` has returned. Raises Refusal."""
    if (spec.method == "pbt") != (spec.pbt is not None) or (spec.pbt and not spec.objectives):
        raise Refusal(
            "`method: pbt` needs a `pbt` key and a metric, and the other methods take none."
        )
    planned = planned_trials(spec)
    is_job = may_search and not spec.objectives and planned == 1
    return Study(id, spec, StudyRecord(planned), Job() if is_job else Sampler(), policy_for(spec))
