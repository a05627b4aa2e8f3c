"""`hpctl report` writes a study's charts as an HTML file."""

import pathlib
import sys

import click

from hpctl.terminal.output import print_result, study_command
from hpctl.terminal.phrases import title


@study_command
@click.option("-o", "--output", metavar="FILE.html", required=True, help="Where to write.")
@click.option("-f", "--force", is_flag=True, help="Replace the file, whatever it holds.")
def report(study: str, output: str, force: bool, as_json: bool) -> None:
    """Draw a study's charts in one HTML file that opens offline.

    It has the best so far, learning curves, parameter importance, parallel coordinates, the Pareto
    front, PBT ancestry, and which trial sat on which card. The study may still be running.

    The file is replaced only if it is a report of the same study, or with --force.

    \b
    Examples:
      hpctl report spam -o spam.html
      hpctl wait spam && hpctl report spam -o spam.html && xdg-open spam.html
    """
    # Optuna would take seconds to import scikit-learn, for evaluators that a report doesn't use.
    is_hidden = sys.modules.setdefault("sklearn", None) is None  # type: ignore[arg-type]
    from hpctl.charts.report import write

    if is_hidden:
        del sys.modules["sklearn"]
    written = write(study, output, force)
    text = f"Wrote the report of {title(written)}: {pathlib.Path(written.path).as_uri()}"
    print_result(written, as_json, text, written.notes)
