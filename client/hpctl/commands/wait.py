"""`hpctl wait` follows a study to its end."""

from hpctl import queries
from hpctl.terminal import progress
from hpctl.terminal.output import study_command


@study_command
def wait(study: str, as_json: bool) -> None:
    """Follow a study to its end. Ctrl-C detaches.

    \b
    Examples:
      hpctl wait spam
      hpctl wait spam && hpctl best spam
    """
    view = queries.study(study)
    with progress.detachable(view, as_json):
        progress.conclude(progress.follow(view.id, []), as_json)
