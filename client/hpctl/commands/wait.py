"""`hpctl wait`."""

import click

from hpctl import waiting
from hpctl.output import json_option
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
    with waiting.detachable(view, as_json):
        waiting.conclude(waiting.follow(view), as_json)
