"""Decides what a call to a search means in this process."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

from hpd.trial import channel, intercept
from hpd.trial.intercept import fork_point, rng_state, search_record, serialization, trial_files
from hpd.trial.randomness import seeding

#: How many searches the script has been through.
count = 0
_has_claimed = False
_TAKEN = "another process of the job has already run a search"
#: Called once the script is past all that its record holds, if it is being run again.
on_caught_up: list[Callable[[], None]] = []


def meaning(obstacle: str | None) -> Literal["plain", "replay", "trial", "drive", "follow"]:
    """`obstacle` is whatever rules out that hpd follows this search at all."""
    role = intercept.current_role()
    if role == "node":
        fork_point.serve_node()
    if role in ("node", "trial"):
        return "trial"
    if role is None:
        return "plain"
    if not is_ours():
        obstacle = _TAKEN
    elif search_record.has(f"done-{count}"):
        return "replay"
    if not obstacle and intercept.rank() == 0 and not _claim():
        obstacle = _TAKEN
    if obstacle:
        catch_up()
        intercept.role = None
        channel.note("in place", f"The script's search runs without hpd, because {obstacle}.")
        return "plain"
    return "follow" if intercept.rank() else "drive"


def is_replaying() -> bool:
    """Whether the search that comes next has been begun by a run of the driver."""
    return intercept.role in ("node", "trial") or (search_record.has(f"log-{count}") and is_ours())


def is_ours() -> bool:
    """Whether this process may go by the record."""
    if intercept.role in ("node", "trial") or _has_claimed:
        return True
    is_free = intercept.may_own_the_record()
    return is_free and (bool(intercept.rank()) or not search_record.has("owner") or _claim())


def catch_up() -> None:
    while on_caught_up:
        on_caught_up.pop(0)()


def forget_the_rest() -> None:
    """What an earlier run has on record of later searches followed from other results."""
    for name in os.listdir(intercept.folder):
        kind, _, number = name.partition("-")
        if kind in ("log", "done", "files") and int(number) >= count:
            search_record.remove(name)


def note_in_place(trials_left: int | None) -> None:
    """Its state lives only in this process, so a later run starts it over."""
    search_record.write(_in_place_record(), trials_left)
    forget_the_rest()


def wait_for_driver() -> tuple[bool, int | None]:
    """For the other ranks. Says whether the search goes on in place, and for how many trials."""
    global count
    while not search_record.has(_in_place_record()):
        if search_record.has(f"done-{count}"):
            return False, None
        time.sleep(0.1)
    (left,) = search_record.read(_in_place_record())
    count += 1
    return True, left


def _in_place_record() -> str:
    return f"in-place-{count}-{os.environ.get('HPD_ATTEMPT')}"


def replay(objective: object, take: Callable[[Any], Any]) -> Any:
    """Gives what `take` makes of the result that is on record."""
    global count
    (done,) = search_record.read(f"done-{count}")
    if not intercept.rank():
        trial_files.put_back(count, objective)
    result = take(done["result"])
    count += 1
    rng_state.restore(serialization.decode(done["states"]), objective)
    if not is_replaying():
        catch_up()
    if done["error"]:
        raise serialization.decode_error(done["error"])
    return result


@contextlib.contextmanager
def driving(objective: object, result: Callable[[], Any]) -> Iterator[None]:
    """Inside, nothing is intercepted. On the way out the result is recorded."""
    global count

    def done(error: Exception | None) -> dict[str, Any]:
        return {
            "result": result(),
            "states": serialization.encode(rng_state.states(objective)),
            "error": error and serialization.encode_error(error),
        }

    if not search_record.has("seed"):
        search_record.write_bytes("seed", seeding.current)
    while search_record.pending:
        name, entry = search_record.pending.popitem()
        search_record.write(name, entry() if callable(entry) else entry)
    intercept.role = None
    seeding.is_fixed = False
    try:
        yield
    except Exception as error:
        # If the script ends of it, `hpctl retry` is to go on with this search.
        if search_record.has(f"log-{count}"):
            search_record.pending[f"done-{count}"] = done(error)
        raise
    else:
        if search_record.has(f"log-{count}"):
            search_record.write(f"done-{count}", done(None))
    finally:
        count += 1
        intercept.role = "job"
        seeding.is_fixed = True


def leave(status: int) -> NoReturn:
    """Ends this process at the call. An exception would set off the script's `finally` blocks,
    which are meant for the end of the whole search."""
    from hpd.trial.forkserver.fast_exit import flush_files_and_find_finalisers

    with contextlib.suppress(Exception):
        if threads := sys.modules.get("threading"):
            threads._shutdown()  # which also ends pools of workers
        atexit._run_exitfuncs()
        if fork_point.inherited:
            fork_point.inherited.flush()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        flush_files_and_find_finalisers(set())
    os._exit(status)


def _claim() -> bool:
    global _has_claimed
    if not _has_claimed:
        os.makedirs(intercept.folder, 0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            open(intercept.claim(), "x").close()
            search_record.write_bytes("owner", intercept.identity())
            _has_claimed = True
            os.environ.pop("HPD_SEARCH", None)
    return _has_claimed
