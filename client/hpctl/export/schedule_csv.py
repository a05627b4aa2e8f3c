"""Writes a PBT trial's schedule as CSV, with a row for each stage."""

from collections.abc import Sequence
from typing import TextIO

from hpctl.export import csv_file
from hpctl.export.trial_columns import unused_name
from hpctl.pbt_ancestry import Stage
from hpd.protocol.params import leaves

_COLUMNS = ("trial", "member", "from_step", "to_step")


def is_schedule(start: bytes) -> bool:
    return start.startswith(",".join(f'"{column}"' for column in _COLUMNS).encode())


def write(stages: Sequence[Stage], file: TextIO) -> None:
    rows = [dict(leaves(stage.params)) for stage in stages]
    paths = list(dict.fromkeys(path for row in rows for path in row))
    header = list(_COLUMNS)
    for path in paths:
        header.append(unused_name(".".join(path), "params", header))
    cells = (
        [*(getattr(stage, column) for column in _COLUMNS), *map(row.get, paths)]
        for stage, row in zip(stages, rows, strict=True)
    )
    csv_file.write(file, header, cells)
