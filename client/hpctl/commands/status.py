"""`hpctl status` sums up a study."""

import time

from hpctl import queries
from hpctl.terminal import phrases, progress
from hpctl.terminal.output import print_fields, print_json, study_command
from hpd.protocol.terminal_text import one_line
from hpd.protocol.units import format_duration


@study_command
def status(study: str, as_json: bool) -> None:
    """Sum up a study.

    \b
    Examples:
      hpctl status spam
      hpctl status spam --json | jq -r .state
    """
    view = queries.study(study)
    if as_json:
        print_json(view)
        return
    goals = ", ".join(f"{metric.goal} {one_line(metric.name)}" for metric in view.metrics)
    print_fields(
        ("study", f"{view.id} ({one_line(view.name)})"),
        ("state", view.state),
        ("reason", view.reason),
        ("search", goals and f"{view.method}, to {goals}"),
        ("trials", f"{phrases.progress(view)} ({phrases.counts(view) or 'none yet'})"),
        ("priority", view.priority or None),
        ("pbt", phrases.rounds(view)),
        ("disk", phrases.disk(view)),
        ("best", phrases.best(view)),
        ("tie", progress.tie_in(view)),
        ("params", view.best and phrases.pairs(view.best.params)),
        ("time", format_duration((view.ended or time.time()) - view.submitted)),
        ("commit", view.git_commit and view.git_commit + ", dirty" * bool(view.git_dirty)),
        ("folder", view.dir),
        *(("note", note) for note in view.notes),
    )
