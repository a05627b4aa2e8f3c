"""`hpctl pause` pauses a study."""

import click

from hpctl import queries
from hpctl.terminal import phrases, progress
from hpctl.terminal.output import print_json, remark, say, study_command
from hpd.protocol.messages import Pause


@study_command
@click.option("--wait", is_flag=True, help="Return once none of its trials runs.")
def pause(study: str, wait: bool, as_json: bool) -> None:
    """Pause a study, and free what it holds.

    Running trials end at their next checkpoint. Those that can't save one are left to finish.

    \b
    Examples:
      hpctl pause spam
      hpctl pause spam --wait && python other_work.py
    """
    view = queries.change(Pause(study))
    pausing = (
        f"Pausing {phrases.title(view)}. Running trials end at their next checkpoint, "
        "or finish if they can't save one."
    )
    if wait and view.state != "paused":
        with progress.detachable(view, as_json):
            remark(pausing)
            view = progress.until_paused(view)
    if view.is_over:
        progress.conclude(view, as_json)
    elif as_json:
        print_json(view)
    elif view.state == "paused":
        say(f"Paused {phrases.title(view)}. Go on with: hpctl resume {view.id}")
    elif wait:
        say(f"Meanwhile, {phrases.title(view)} was resumed.")
    else:
        say(f"{pausing} Wait for that with: hpctl pause {view.id} --wait")
