"""`hpctl retry` runs failed and cancelled trials again."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_result, study_command
from hpd.protocol.messages import Retry


@study_command
@click.argument("trial", type=int, required=False)
def retry(study: str, trial: int | None, as_json: bool) -> None:
    """Run failed and cancelled trials again.

    They keep their parameters. Without TRIAL, a search that was cut short also goes on.

    \b
    Examples:
      hpctl retry spam      # after mending the script
      hpctl retry spam 7
    """
    view = queries.change(Retry(study, trial))
    what = phrases.title(view) if trial is None else f"trial {trial} of {phrases.title(view)}"
    print_result(view, as_json, f"Retrying {what}. Follow it with: hpctl wait {view.id}")
