"""Lets a test kill the daemon at a named step: `HPD_FAIL_AT="recorded Launch" hpd start`."""

import os
import signal

_CHOSEN = os.environ.get("HPD_FAIL_AT")


def is_chosen(step: str, *subjects: object) -> bool:
    return bool(_CHOSEN) and any(f"{step} {type(x).__name__}" == _CHOSEN for x in subjects)


def reach(step: str, *subjects: object) -> None:
    if is_chosen(step, *subjects):
        os.kill(os.getpid(), signal.SIGKILL)
