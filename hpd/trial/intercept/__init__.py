"""Scripts that run their own search.

The submitted script runs once, and is the driver. At its call it waits while trials fork from it,
and answers them. Where a fork would be unsafe or lose something, the search runs in place.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.files.path_classification import is_users
from hpd.trial.snapshot import reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: "job" in a process that may become the driver, "node" in one that runs the script's set-up on
#: another node, and "trial" in a fork of either. None in any other, and inside a search.
role: str | None = None
folder = ""
pid = 0
_cwd = ""
#: On another node, the socket to its agent.
control: Any = None
has_trained = _speaks_of_a_search = False
_looked_at: object = None


def enter() -> None:
    """Before the script's first line."""
    global role, folder, pid, _cwd, control
    from hpd.trial.intercept import rng_state, side_effects

    words, _, folder = os.environ["HPD_SEARCH"].partition(":")
    role, _, fd = words.partition(" ")
    try:
        pid, _cwd = os.getpid(), os.getcwd()
    except OSError:
        role = None
        return
    is_again = role == "node" or may_own_the_record()
    rng_state.fix(f"{folder}/seed" if is_again else None)
    if role == "node":
        import socket

        from hpd.trial.intercept import fork_point

        del os.environ["HPD_SEARCH"]  # what the script starts is no template
        control = socket.socket(fileno=int(fd))
        control.set_inheritable(False)
        side_effects.watch(fork_point.refuse)
        return
    if is_again and not rank() and os.path.exists(f"{folder}/files-0"):
        from hpd.trial.intercept import trial_files

        trial_files.keep_safe()
    side_effects.watch()


def mark(before: str, is_final: bool = True, diverges: bool = False) -> None:
    """See `fork_point.mark`."""
    if may_search():
        from hpd.trial.intercept import fork_point

        fork_point.mark(before, is_final, diverges)


def may_search() -> bool:
    """Whether the script's own code speaks of a search. Other jobs pay nothing for a fork point."""
    global _looked_at, _speaks_of_a_search
    if current_role() not in ("job", "node"):
        return False
    if not _speaks_of_a_search and _looked_at != (now := (len(sys.modules), _main_file())):
        modules, _looked_at = [x for x in list(sys.modules.values()) if type(x) is type(sys)], now
        for file in {_main_file(), *(vars(x).get("__file__") for x in modules)}:
            try:
                source = reader.current.source(file) if file and is_users(file) else b""
            except OSError:
                continue
            _speaks_of_a_search |= b"optuna" in source or b"hyperparameter_search" in source
    return _speaks_of_a_search


def _main_file() -> str:
    """A warm script has yet to start when its libraries are first looked at."""
    return str(vars(sys.modules["__main__"]).get("__file__") or sys.argv[0])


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

    return hashlib.sha256(ascii([_cwd, arguments()]).encode()).hexdigest().encode()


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
