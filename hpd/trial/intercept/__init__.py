"""Scripts that run their own search.

The submitted script is the driver. At its call it waits, while each trial runs the script again
from the top, replays the searches before its own from the driver's record, and runs one trial.
"""

from __future__ import annotations

import os
import sys

#: "job" in a process that may become the driver, "trial" in one that is to run a trial. None in any
#: other, and once there is nothing more to intercept.
role: str | None = None
folder = ""
#: How this process was started: its pid, directory and variables.
start: tuple[int, str, dict[str, str]] = (0, "", {})
has_trained = False


def enter() -> None:
    """Before the script's first line."""
    global role, folder, start
    if "HPD_SEARCH" not in os.environ:
        return
    from hpd.trial.intercept import rng_state

    role, _, folder = os.environ["HPD_SEARCH"].partition(":")
    if role == "trial":
        del os.environ["HPD_SEARCH"]  # what the script starts is not the trial
    try:
        start = os.getpid(), os.getcwd(), dict(os.environ)
    except OSError:
        role = None
        return
    rng_state.fix(f"{folder}/seed" if role == "trial" or may_own_the_record() else None)
    if role == "trial":
        from hpd.trial.intercept import file_appends

        file_appends.watch()


def current_role() -> str | None:
    """Only the main thread of the process itself can be run again from the top."""
    threads, processes = sys.modules.get("threading"), sys.modules.get("multiprocessing")
    if os.getpid() != start[0] or (processes and processes.parent_process()):
        return None
    return None if threads and threads.current_thread() is not threads.main_thread() else role


def is_the_command() -> bool:
    """Whether the shim, which leads the session, started this process itself."""
    return os.getppid() == os.getsid(0)


def arguments() -> list[str]:
    with open("/proc/self/cmdline", "rb") as file:
        words = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    return [sys.executable, *getattr(sys, "orig_argv", words)[1:]]


def identity() -> bytes:
    """Tells this process from others that the job's command starts."""
    if is_the_command():
        return b""
    import hashlib  # it goes to the disk, and an argument may be a token

    return hashlib.sha256(ascii([start[1], arguments()]).encode()).hexdigest().encode()


def claim() -> str:
    return f"{folder}/claimed-{start[2].get('HPD_ATTEMPT')}"


def may_own_the_record() -> bool:
    """It follows one process of a job from its first line, through every attempt."""
    if os.path.exists(claim()) and not rank():
        return False
    try:
        with open(f"{folder}/owner", "rb") as file:
            return file.read() == identity()
    except OSError:
        return True


def rank() -> int:
    given = os.environ.get("RANK", "") if os.environ.get("HPD_GROUP") else ""
    return int(given) if given.isdigit() else 0
