"""Two names that a test imports from here."""

from hpctl.export.csv_file import write_schedule as write_csv
from hpctl.pbt_ancestry import Stage

__all__ = ["Stage", "write_csv"]
