"""`hpctl wait`."""

import click

from hpctl.terminal import progress
from hpctl.terminal.output import json_option
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetStudy, Studies


@click.command()
@click.argument("study")
@json_option
def wait(study: str, as_json: bool) -> None:
    """Follow a study to its end. Ctrl-C detaches.

    \b
    Examples:
      hpctl wait spam
      hpctl wait spam && hpctl best spam
    """
    (view,) = ask(GetStudy(study), Studies).studies
    with progress.detachable(view, as_json):
        progress.conclude(progress.follow(view), as_json)
