"""`hpctl top` opens the live view, or prints one snapshot of it."""

import contextlib
import os
import shutil
import sys

import click

from hpctl import queries
from hpctl.terminal.output import print_json
from hpd.protocol.connection import answers
from hpd.protocol.messages import Watch, Watched
from hpd.protocol.views import Focus


@click.command()
@click.argument("study", required=False)
@click.option("--once", is_flag=True, help="Print one snapshot, as without a terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one snapshot as JSON.")
def top(study: str | None, once: bool, as_json: bool) -> None:
    """Watch the cards, studies and trials, and steer them.

    Press ? for the keys, and q to quit.

    \b
    Examples:
      hpctl top
      hpctl top spam       # with that study's trials in sight
      hpctl top > now.txt  # one snapshot
    """
    focus = Focus(queries.study(study).id if study else None)
    with contextlib.closing(answers(Watch(focus), Watched)) as updates:
        first = next(updates).update
    is_terminal = os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"
    # The imports are here, since the help and shell completion load every command's module.
    if as_json:
        print_json(first)
    elif once or not is_terminal:
        from hpctl.top import layout, styled_text
        from hpctl.top.ui_state import UiState

        for line in layout.snapshot(UiState(first), shutil.get_terminal_size((140, 0)).columns):
            click.echo(styled_text.text(line).rstrip())
    else:
        from hpctl.top.main_screen import Top

        os.dup2(1, 2)  # Textual draws on standard error.
        app = Top(first, follows_work=not study)
        if error := app.run():
            raise error
        sys.exit(app.return_code)
