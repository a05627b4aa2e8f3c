"""`hpctl rm`."""

import click

from hpctl import phrases
from hpctl.output import json_option, print_json, say
from hpd.protocol.connection import ask
from hpd.protocol.messages import Remove, Studies


@click.command()
@click.argument("study")
@json_option
def rm(study: str, as_json: bool) -> None:
    """Delete a finished study and its files.

    \b
    Examples:
      hpctl rm spam
      hpctl rm 4    # by id, to reach an older study of that name
    """
    (view,) = ask(Remove(study), Studies).studies
    if as_json:
        print_json(view)
    else:
        say(f"Removed {phrases.title(view)}, with its logs and checkpoints.")
