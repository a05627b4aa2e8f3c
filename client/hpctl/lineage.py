"""Two names that a test imports from here."""

from hpctl.export.schedule_csv import write as write_csv
from hpctl.pbt_ancestry import Stage

__all__ = ["Stage", "write_csv"]
