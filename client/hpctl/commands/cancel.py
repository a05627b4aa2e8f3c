"""`hpctl cancel` ends a study or one of its trials."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_result, study_command
from hpd.protocol.messages import Cancel


@study_command
@click.argument("trial", type=int, required=False)
def cancel(study: str, trial: int | None, as_json: bool) -> None:
    """End a study or a trial, with all its processes.

    Results so far are kept, and `hpctl retry` takes it up again.

    \b
    Examples:
      hpctl cancel spam
      hpctl cancel spam 7    # only trial 7; the search goes on
    """
    view = queries.change(Cancel(study, trial))
    if trial is not None:
        text = f"Cancelled trial {trial} of {phrases.title(view)}."
    elif view.state == "cancelled":
        text = f"Cancelled {phrases.title(view)}."
    else:
        text = f"Nothing to cancel: {phrases.title(view)} is {view.state}."
    print_result(view, as_json, text)
