"""`hpctl why` explains what a study waits for, or why it failed."""

import click

from hpctl import queries
from hpctl.terminal.output import json_option, print_json, say
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetWhy, Why
from hpd.protocol.terminal_text import one_line


@click.command()
@click.argument("study")
@json_option
def why(study: str, as_json: bool) -> None:
    """Say what a study waits for, or why it failed.

    \b
    Examples:
      hpctl why spam
    """
    named = queries.study(study)
    view = ask(GetWhy(str(named.id)), Why).why
    if as_json:
        print_json(view)
        return
    head = f"study {view.id} ({one_line(view.name)}) is {view.state}"
    if view.reason and not view.waiting:
        say(f"{head}: {view.reason}")
    else:
        say(head + ("." if view.waiting or view.failures else ", and waits for nothing."))
    for waiting in view.waiting:
        reason = one_line(waiting.reason).replace(". node ", "\nnode ").replace("; GPU", "\n  GPU")
        between = "\n" if reason.startswith("node ") else " "
        say(f"trial {waiting.trial}:{between}{reason}")
    if view.reserved:
        say("Room is reserved for it as running trials end.")
    for failure in view.failures:
        alike = f" and {failure.count - 1} more" if failure.count > 1 else ""
        say(f"trial {failure.trial}{alike} failed: {failure.reason}")
