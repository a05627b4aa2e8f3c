"""`hpctl export` writes a study as CSV or as an Optuna database."""

import shlex

import click

from hpctl.export.formats import write
from hpctl.terminal.output import json_option, print_json, remark, say
from hpctl.terminal.phrases import title
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import counted


@click.command()
@click.argument("study")
@click.option(
    "-o", "--output", metavar="FILE", type=click.Path(), required=True, help="A .csv or a .db."
)
@click.option("-f", "--force", is_flag=True, help="Replace FILE, whatever it holds.")
@json_option
def export(study: str, output: str, force: bool, as_json: bool) -> None:
    """Write a study's trials as CSV, or as an Optuna database.

    FILE is replaced only if it is an untouched export of the same study, or with --force.

    \b
    Examples:
      hpctl export spam -o spam.csv
      hpctl export spam -o spam.db && optuna-dashboard sqlite:///spam.db
    """
    written = write(study, output, force)
    if as_json:
        print_json(written)
        return
    for note in written.notes:
        remark(f"note: {note}")
    say(f"Wrote {counted(written.trials, 'trial')} of {title(written)} to {one_line(output)}.")
    if written.storage:
        say(f"Open it with: optuna-dashboard {shlex.quote(written.storage)}")
