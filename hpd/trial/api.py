"""The functions that scripts call as `hpd.NAME`. Outside a trial they do no harm."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

from hpd.trial import channel, checkpoints, early_exit, fsync, parameter_receipts, wire
from hpd.trial.randomness import resume

_began_at: int | None = None  # the step, once the script has asked what to resume from
_latest: Path | None = None


def params() -> dict[str, Any]:
    """This trial's parameters. Empty outside hpd."""
    parameter_receipts.arrive(parameter_receipts.parameters())
    found: dict[str, Any] = json.loads(os.environ.get("HPD_PARAMS", "{}"))
    return found


def report(
    metrics: Mapping[str, SupportsFloat] | None = None,
    /,
    *,
    step: int | None = None,
    **named: SupportsFloat,
) -> None:
    """Records metrics: `report(step=3, loss=0.2)`, or `report({"eval/loss": 0.2})`.

    Where the trial is pruned or paused, this raises SystemExit.
    """
    if not isinstance(metrics, (Mapping, type(None))):
        raise TypeError("hpd.report needs a name for each value, as in hpd.report(loss=0.2)")
    given: dict[str, Any] = {**(metrics or {}), **named}
    step = given.pop("step", step)
    values = {}
    for name, value in given.items():
        number = channel.as_number(value)
        if number is None:
            raise TypeError(
                f"hpd.report got a {type(value).__name__} for {name!r}. Pass a single number."
            )
        values[str(name)] = number
    step = None if step is None else _whole(step)
    early_exit.report(step, values)


@contextmanager
def checkpoint(step: int) -> Iterator[Path]:
    """An empty folder to save into. It counts only once the block ends without an error."""
    global _latest
    step = _whole(step)
    root = Path(own, "checkpoints") if (own := os.environ.get("HPD_TRIAL_DIR")) else None
    early_exit.before_saving()
    resume.stop_waiting()
    if root is not None:
        root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=root) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        yield folder
        if root is None:
            return
        if not channel.is_first_rank():
            if any(folder.iterdir()):
                raise RuntimeError("hpd.checkpoint keeps only what rank 0 saves. Save from there.")
            return
        fsync.sync(resume.save(str(folder)))
        fsync.sync_tree(str(folder))
        final = Path(checkpoints.next_place(step))
        final.parent.mkdir(exist_ok=True)
        if final.exists():
            shutil.move(final, Path(scratch, "old"))
        folder.rename(final)
        for parent in {final.parent, root}:
            fsync.sync(str(parent))
    checkpoints.announce(str(final), step, is_ours=True)
    _latest = final
    if _began_at is not None:
        early_exit.after_saving(step, _began_at)


def last_checkpoint() -> Path | None:
    """The folder to resume from: this trial's latest, or for a clone its donor's. Only read it."""
    global _began_at, _latest
    if _began_at is None:
        offered = Path(os.environ.get("HPD_RESUME", ""))
        found = re.fullmatch(r"step-(\d+)", offered.name)
        if found and not offered.is_dir():
            checkpoints.offered_is_missing(str(offered))
            found = None
        _began_at = int(found[1]) if found else 0
        channel.ask(wire.Stage("resumable"))
        if found and _latest is None:
            _latest = offered
            resume.restore_at_loop(str(offered), _began_at)
            if channel.is_first_rank():
                # It waits, or what it prints next could overtake this, and be replaced by it.
                channel.ask(wire.Resumed(_began_at))
    return _latest


def resumes_by_itself() -> bool:
    return _began_at is not None


def _whole(step: object) -> int:
    number = channel.as_number(step)
    if number is None or not number.is_integer() or not 0 <= number < 2**63:
        raise ValueError(f"step must be a whole number from 0 up, not {step!r}")
    return int(number)
