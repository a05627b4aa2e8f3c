"""`hpctl extend` adds trials to a study."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_result, study_command
from hpd.protocol.messages import Extend


@study_command
@click.option("--trials", type=int, required=True, metavar="N", help="How many more.")
def extend(study: str, trials: int, as_json: bool) -> None:
    """Add trials to a study, also a finished one.

    \b
    Examples:
      hpctl extend spam --trials 20
    """
    view = queries.change(Extend(study, trials))
    print_result(view, as_json, f"Extended {phrases.title(view)} to {view.planned} trials.")
