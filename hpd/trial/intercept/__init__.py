"""Scripts that run their own search.

The submitted script runs once, and is the driver. At its call it waits while trials fork from it,
and answers them. Where a fork would be unsafe or lose something, the search runs in place.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: "job" in a process that may become the driver, "node" in one that runs the script's set-up on
#: another node, and "trial" in a fork of either. None in any other, and inside a search.
role: str | None = None
folder = ""
pid = 0
cwd = ""
#: On another node, the socket to its agent.
control: Any = None
on_fork: Callable[[], None]
has_trained = False
#: False once Hydra has begun a single run.
may_sweep = True


def current_role() -> str | None:
    """Only the main thread of the process itself can be forked."""
    threads, processes = sys.modules.get("threading"), sys.modules.get("multiprocessing")
    if os.getpid() != pid or (processes and processes.parent_process()):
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

    return hashlib.sha256(ascii([cwd, arguments()]).encode()).hexdigest().encode()


def claim() -> str:
    return f"{folder}/claimed-{os.environ.get('HPD_ATTEMPT')}"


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
