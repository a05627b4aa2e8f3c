"""Exports a study in the format that the file's suffix asks for."""

from hpctl.export import csv_file, study_data, trial_columns
from hpctl.export.output_file import OutputFile, Path, Written

_FORMATS = {".csv": "csv", ".db": "optuna", ".sqlite": "optuna", ".sqlite3": "optuna"}


def write(study: str, path: Path, force: bool) -> Written:
    remedy = (
        "Give a name that ends in .csv, or in .db for an Optuna database. "
        "`hpctl report` writes .html, and `hpctl trials --json` prints JSON."
    )
    target = OutputFile(path, _FORMATS, remedy, force)
    data = study_data.read(study)
    kind, notes, storage = _FORMATS[target.suffix], [], None
    if kind == "csv":
        _write_csv(data, target)
    else:
        from hpctl.export import optuna_database

        notes, storage = optuna_database.write(data, target), optuna_database.url(target.path)
    view = data.study
    return Written(view.id, view.name, target.path, kind, len(data.trials), notes, storage)


def _write_csv(data: study_data.StudyData, target: OutputFile) -> None:
    columns = {"trial": [trial.number for trial in data.trials]}
    for name, (cells, _) in trial_columns.columns(data.study.metrics, data.trials).items():
        columns[name] = cells

    def is_earlier_export(start: bytes) -> bool:
        # A spreadsheet that saves the file drops these quotes, so an edited export doesn't count.
        header, header_end, rows = start.partition(b',"dir"\r\n')
        has_our_header = bool(header_end) and header.startswith(b'"trial","state",')
        is_this_study = not rows or f'"{data.study.dir}/'.encode(errors="replace") in rows
        return has_our_header and is_this_study

    with target.replacing(is_earlier_export) as path, csv_file.create(path) as file:
        csv_file.write(file, list(columns), zip(*columns.values(), strict=True))
