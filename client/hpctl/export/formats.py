"""Exports a study in the format that the file's suffix asks for."""

from hpctl.export import csv_file, study_data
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
        csv_file.write_trials(data, target)
    else:
        from hpctl.export import optuna_database

        notes, storage = optuna_database.write(data, target), optuna_database.url(target.path)
    view = data.study
    return Written(view.id, view.name, target.path, kind, len(data.trials), notes, storage)
