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
from hpd.trial.intercept import rng_state, search_record, serialization
from hpd.trial.randomness import seeding

#: How many searches the script has been through.
count = 0
_has_claimed = False
_TAKEN = "another process of the job has already run a search"
#: Called once the script is past all that its record holds, if it is being run again.
on_caught_up: list[Callable[[], None]] = []


def meaning(obstacle: str | None) -> Literal["in place", "replay", "trial", "drive", "follow"]:
    """`obstacle` is whatever the library has against running this search as trials."""
    role = intercept.current_role()
    if role is None:
        return "in place"
    if not is_ours():
        obstacle = _TAKEN
    elif search_record.has(f"done-{count}"):
        return "replay"
    if role == "trial":
        return "trial"
    if intercept.has_trained and not is_replaying():
        obstacle = obstacle or "it has trained before the call, which each trial would repeat"
    if not obstacle and intercept.rank() == 0 and not _claim():
        obstacle = _TAKEN
    if obstacle:
        catch_up()
        intercept.role = None  # for good, or trials of a later search would repeat this one
        text = f"The script's search runs in place, in one process, because {obstacle}."
        channel.note("in place", text)
        return "in place"
    return "follow" if intercept.rank() else "drive"


def is_replaying() -> bool:
    """Whether the search that comes next has been begun by a run of the driver."""
    return intercept.role == "trial" or (search_record.has(f"log-{count}") and is_ours())


def is_ours() -> bool:
    """Whether this process may go by the record."""
    if intercept.role == "trial" or _has_claimed:
        return True
    is_free = intercept.may_own_the_record()
    return is_free and (bool(intercept.rank()) or not search_record.has("owner") or _claim())


def catch_up() -> None:
    while on_caught_up:
        on_caught_up.pop(0)()


def replay(objective: object, take: Callable[[Any], Any]) -> Any:
    """Gives what `take` makes of the search's result, once it has one."""
    global count
    while not search_record.has(f"done-{count}"):
        time.sleep(0.1)
    (done,) = search_record.read(f"done-{count}")
    count += 1
    result = take(done["result"])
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
        search_record.pending[f"done-{count}"] = done(error)
        raise
    else:
        search_record.write(f"done-{count}", done(None))
    finally:
        count += 1
        intercept.role = "job"
        seeding.is_fixed = True


def leave(status: int) -> NoReturn:
    """Ends this run at the call. An exception would set off the script's `finally` blocks, which
    are meant for the end of the whole search."""
    from hpd.trial.forkserver.fast_exit import flush_files_and_find_finalisers

    with contextlib.suppress(Exception):
        atexit._run_exitfuncs()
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
