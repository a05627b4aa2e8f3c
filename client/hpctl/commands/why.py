"""`hpctl why` explains what a study waits for, or why it failed."""

from hpctl import queries
from hpctl.terminal.output import print_json, say, study_command
from hpctl.terminal.phrases import title
from hpd.protocol.connection import ask
from hpd.protocol.messages import GetWhy, Why
from hpd.protocol.terminal_text import one_line


@study_command
def why(study: str, as_json: bool) -> None:
    """Say what a study waits for, or why it failed.

    \b
    Examples:
      hpctl why spam
    """
    view = ask(GetWhy(str(queries.study(study).id)), Why).why
    if as_json:
        print_json(view)
        return
    head = f"{title(view)} is {view.state}"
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
