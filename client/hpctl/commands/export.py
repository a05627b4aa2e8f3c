"""`hpctl export` writes a study as CSV or as an Optuna database."""

import shlex

import click

from hpctl.export.formats import write
from hpctl.terminal.output import print_result, study_command
from hpctl.terminal.phrases import title
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import counted


@study_command
@click.option("-o", "--output", metavar="FILE", required=True, help="A .csv or a .db.")
@click.option("-f", "--force", is_flag=True, help="Replace FILE, whatever it holds.")
def export(study: str, output: str, force: bool, as_json: bool) -> None:
    """Write a study's trials as CSV, or as an Optuna database.

    FILE is replaced only if it is an untouched export of the same study, or with --force.

    \b
    Examples:
      hpctl export spam -o spam.csv
      hpctl export spam -o spam.db && optuna-dashboard sqlite:///spam.db
    """
    written = write(study, output, force)
    text = f"Wrote {counted(written.trials, 'trial')} of {title(written)} to {one_line(output)}."
    if written.storage:
        text += f"\nOpen it with: optuna-dashboard {shlex.quote(written.storage)}"
    print_result(written, as_json, text, written.notes)
