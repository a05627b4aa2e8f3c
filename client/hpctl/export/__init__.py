"""Writes a study to a file that other tools read: CSV, or an Optuna database."""

from msgspec import Struct

from hpctl.api import frames
from hpctl.export import csv_file, snapshot
from hpctl.export.output_file import Path, Target


class Written(Struct):
    """A report or an export that is on disk. This is also the shape of `--json`."""

    id: int
    name: str
    path: str
    format: str
    trials: int
    notes: list[str]  # what was left out or changed on the way
    storage: str | None = None  # for Optuna


def write(study: str, path: Path, force: bool) -> Written:
    formats = {".csv": "csv", ".db": "optuna", ".sqlite": "optuna", ".sqlite3": "optuna"}
    remedy = (
        "Give a name that ends in .csv, or in .db for an Optuna database. "
        "`hpctl report` writes .html, and `hpctl trials --json` prints JSON."
    )
    target = Target(path, formats, remedy, force)
    taken = snapshot.take(study)
    kind, notes, storage = formats[target.suffix], [], None
    if kind == "csv":
        _write_csv(taken, target)
    else:
        from hpctl.export import optuna_database

        notes, storage = optuna_database.write(taken, target), optuna_database.url(target.path)
    return Written(
        taken.study.id, taken.study.name, target.path, kind, len(taken.trials), notes, storage
    )


def _write_csv(taken: snapshot.Snapshot, target: Target) -> None:
    columns = {"trial": [trial.number for trial in taken.trials]}
    for name, (cells, _) in frames.columns(taken.study.metrics, taken.trials).items():
        columns[name] = cells

    def is_earlier_export(start: bytes) -> bool:
        # A spreadsheet that saves the file drops these quotes.
        header, _, rows = start.partition(b',"dir"\r\n')
        is_this_study = not rows or f'"{taken.study.dir}/'.encode(errors="replace") in rows
        return header.startswith(b'"trial","state",') and header != start and is_this_study

    with target.draft(is_earlier_export) as draft, csv_file.create(draft) as file:
        csv_file.write(file, list(columns), zip(*columns.values(), strict=True))
