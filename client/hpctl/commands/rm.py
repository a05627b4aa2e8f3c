"""`hpctl rm` deletes a finished study."""

import os

from hpctl import queries
from hpctl.terminal import phrases
from hpctl.terminal.output import print_result, remark, study_command
from hpd.protocol.messages import Remove


@study_command
def rm(study: str, as_json: bool) -> None:
    """Delete a finished study and its files.

    A name must mean one study, of the project that you are in. A running on_end is waited for.

    \b
    Examples:
      hpctl rm spam
      hpctl rm 4    # by id, from anywhere
    """
    view = queries.study(study)
    if view.on_end_running and os.environ.get("HPD_STUDY_DIR") != view.dir:
        remark(
            f"Waiting for the on_end of {phrases.title(view)}, and all that it has started. "
            f"Ctrl-C calls it off. See: fuser -v {view.dir}/logs/on-end.log"
        )
    view = queries.change(Remove(study))
    print_result(view, as_json, f"Removed {phrases.title(view)}, with its logs and checkpoints.")
