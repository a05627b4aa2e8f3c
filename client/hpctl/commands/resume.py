"""`hpctl resume`."""

import click

from hpctl.terminal import phrases
from hpctl.terminal.output import json_option, print_json, say
from hpd.protocol.connection import ask
from hpd.protocol.messages import Resume, Studies
from hpd.protocol.units import parse_size


@click.command()
@click.argument("study")
@click.option("--max-size", type=parse_size, metavar="SIZE", help="A new budget for checkpoints.")
@json_option
def resume(study: str, max_size: int | None, as_json: bool) -> None:
    """Let a paused study go on from its checkpoints.

    \b
    Examples:
      hpctl resume spam
      hpctl resume spam --max-size 100GiB
    """
    (view,) = ask(Resume(study, max_size), Studies).studies
    if as_json:
        print_json(view)
    elif view.state == "paused":
        say(phrases.paused(view))
    else:
        say(f"Resumed {phrases.title(view)}. Follow it with: hpctl wait {view.id}")
