"""Lists the policies, and chooses a study's."""

from hpd.model.study import Policy
from hpd.policies.pbt import PopulationBasedTraining
from hpd.policies.pruners import PRUNERS
from hpd.policies.pruning import Pruning
from hpd.protocol.errors import Refusal
from hpd.protocol.spec import StudySpec


class RunToEnd(Policy, tag="run to end"):
    pass


AnyPolicy = RunToEnd | Pruning | PopulationBasedTraining


def policy_for(spec: StudySpec) -> Policy:
    """Raises Refusal."""
    if spec.early_terminate and spec.early_terminate.type not in PRUNERS:
        raise Refusal(
            f"This daemon has no stopping rule {spec.early_terminate.type!r}, only "
            f"{', '.join(PRUNERS)}. If hpd has been upgraded, restart the daemon."
        )
    if spec.pbt:
        return PopulationBasedTraining()
    return Pruning() if spec.early_terminate else RunToEnd()
