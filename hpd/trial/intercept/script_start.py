"""Follows a job from its first line, in case it comes to a search. It loads little until then."""

from __future__ import annotations

import os
import sys

from hpd.trial import intercept
from hpd.trial.files.path_classification import is_users
from hpd.trial.snapshot import reader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_speaks_of_a_search = _speaks_of_hydra = False
_looked_at: object = None


def enter(on_fork: Callable[[], None]) -> None:
    """`on_fork` is called in each trial that forks from this process."""
    from hpd.trial.intercept import rng_state, side_effects

    words, _, intercept.folder = os.environ["HPD_SEARCH"].partition(":")
    role, _, fd = words.partition(" ")
    try:
        intercept.pid, intercept.cwd = os.getpid(), os.getcwd()
    except OSError:
        return
    intercept.role, intercept.on_fork = role, on_fork
    is_again = role == "node" or intercept.may_own_the_record()
    rng_state.fix(f"{intercept.folder}/seed" if is_again else None)
    if role == "node":
        import socket

        from hpd.trial.intercept import fork_point

        del os.environ["HPD_SEARCH"]  # what the script starts is no template
        intercept.control = socket.socket(fileno=int(fd))
        intercept.control.set_inheritable(False)
        side_effects.watch(fork_point.refuse)
        return
    if is_again and not intercept.rank() and os.path.exists(f"{intercept.folder}/files-0"):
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
    global _looked_at, _speaks_of_a_search, _speaks_of_hydra
    if intercept.current_role() not in ("job", "node"):
        return False
    if not _speaks_of_a_search and _looked_at != (now := (len(sys.modules), _main_file())):
        modules, _looked_at = [x for x in list(sys.modules.values()) if type(x) is type(sys)], now
        for file in {_main_file(), *(vars(x).get("__file__") for x in modules)}:
            try:
                source = reader.current.source(file) if file and is_users(file) else b""
            except OSError:
                continue
            _speaks_of_a_search |= b"optuna" in source or b"hyperparameter_search" in source
            _speaks_of_hydra |= b"hydra" in source
    return _speaks_of_a_search or (_speaks_of_hydra and intercept.may_sweep)


def _main_file() -> str:
    """A warm script has yet to start when its libraries are first looked at."""
    return str(vars(sys.modules["__main__"]).get("__file__") or sys.argv[0])
