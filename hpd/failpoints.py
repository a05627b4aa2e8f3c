"""Places where a test can have the daemon killed: `HPD_FAIL_AT="recorded Launch" hpd start`."""

import os
import signal

_CHOSEN = os.environ.get("HPD_FAIL_AT")


def reach(step: str, *subjects: object) -> None:
    if _CHOSEN and any(f"{step} {type(subject).__name__}" == _CHOSEN for subject in subjects):
        os.kill(os.getpid(), signal.SIGKILL)
