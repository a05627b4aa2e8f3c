"""Writes a study's trials, or a PBT trial's schedule, as CSV in which no cell is a formula."""

import csv
import json
from collections.abc import Callable, Mapping, Sequence

from hpctl.export import trial_columns
from hpctl.export.output_file import OutputFile
from hpctl.export.study_data import StudyData
from hpctl.pbt_ancestry import Stage

_Columns = Mapping[str, Sequence[object]]
_STAGE_COLUMNS = ("trial", "member", "from_step", "to_step")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # the last four are the full-width forms


def write_trials(data: StudyData, target: OutputFile) -> None:
    columns = {"trial": [trial.number for trial in data.trials]}
    for name, (cells, _) in trial_columns.columns(data.study.metrics, data.trials).items():
        columns[name] = cells

    def is_earlier_export(start: bytes) -> bool:
        # A spreadsheet that saves the file drops these quotes, so an edited export doesn't count.
        header, header_end, rows = start.partition(b',"dir"\r\n')
        has_our_header = bool(header_end) and header.startswith(b'"trial","state",')
        is_this_study = not rows or f'"{data.study.dir}/'.encode(errors="replace") in rows
        return has_our_header and is_this_study

    _write(columns, target, is_earlier_export)


def write_schedule(stages: Sequence[Stage], target: OutputFile) -> None:
    columns = {name: [getattr(stage, name) for stage in stages] for name in _STAGE_COLUMNS}
    header_start = ",".join(f'"{name}"' for name in columns).encode()
    for name, cells in trial_columns.of_params([stage.params for stage in stages]):
        columns[trial_columns.unused_name(name, "params", columns)] = cells
    _write(columns, target, lambda start: start.startswith(header_start))


def _write(columns: _Columns, target: OutputFile, is_earlier: Callable[[bytes], bool]) -> None:
    with (
        target.replacing(is_earlier) as path,
        open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # Text is always quoted, or a spreadsheet that splits at `;` would find new cells inside it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    may_run = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if may_run else value
