"""`hpctl priority` sets a study's priority."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import json_option, print_result
from hpd.protocol.messages import Prioritize


# Otherwise -1 would be taken for an option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("study")
@click.argument("number", type=click.IntRange(-(2**31), 2**31), metavar="N")
@json_option
def priority(study: str, number: int, as_json: bool) -> None:
    """Move a study up or down the queue.

    Higher goes first, and studies start at 0. A study that is blocked pauses the trials of lower
    ones, if those can resume.

    \b
    Examples:
      hpctl priority spam 10
      hpctl priority spam -1    # use only what other studies leave
    """
    view = queries.change(Prioritize(study, number))
    print_result(view, as_json, f"Set the priority of {phrases.title(view)} to {view.priority}.")
