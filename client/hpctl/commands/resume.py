"""`hpctl resume` lets a paused study go on."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import json_option, print_result
from hpd.protocol.messages import Resume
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
    view = queries.change(Resume(study, max_size))
    resumed = f"Resumed {phrases.title(view)}. Follow it with: hpctl wait {view.id}"
    print_result(view, as_json, phrases.paused(view) if view.state == "paused" else resumed)
