"""`hpctl resume` lets a paused study go on."""

import click

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_result, study_command
from hpd.protocol.messages import Resume
from hpd.protocol.units import parse_size


@study_command
@click.option("--max-size", type=parse_size, metavar="SIZE", help="A new budget for checkpoints.")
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
