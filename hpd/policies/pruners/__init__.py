"""The stopping rules of `early_terminate`. The study-file loader reads their names from here."""

from hpd.policies.pruners.asha import Asha
from hpd.policies.pruners.base import Pruner
from hpd.policies.pruners.hyperband import Hyperband
from hpd.policies.pruners.median import Median

PRUNERS: dict[str, type[Pruner]] = {
    "hyperband": Hyperband,
    "asha": Asha,
    "median": Median,
}
