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

from hpd.trial import channel, durable, leaving, saving


class _Position:
    """How far the script has come. It can pause once a step is both saved and reported."""

    def __init__(self) -> None:
        self.began_at: int | None = None  # None until it has asked what to resume from
        self.saved: tuple[int, Path] | None = None
        self.unreported = 0  # checkpoints since the last report
        self.reported_at: int | None = None
        self.names: set[str] = set()

    def on_report(self, step: int | None, names: set[str]) -> None:
        self.names |= names
        metric = os.environ.get("HPD_METRIC")
        if metric in names or not (metric in self.names or leaving.interval()):
            self.reported_at = step
            if self.unreported:
                self._pause_if_due()
            self.unreported = 0

    def on_checkpoint(self, step: int, path: Path) -> None:
        self.saved, self.unreported = (step, path), self.unreported + 1
        # After two with no report between them, none is to be waited for: it prints its metrics.
        if self.reported_at == step or self.unreported > 1:
            self._pause_if_due()

    def _pause_if_due(self) -> None:
        if self.saved and self.began_at is not None and channel.is_spokesman():
            is_round = leaving.is_at_a_round(self.saved[0], self.began_at)
            if is_round or leaving.is_asked_to_pause():
                leaving.pause(self.saved[0], is_round)


_position = _Position()


def params() -> dict[str, Any]:
    """This trial's parameters. Empty outside hpd."""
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
    leaving.report(step, values)
    _position.on_report(step, set(values))


@contextmanager
def checkpoint(step: int) -> Iterator[Path]:
    """An empty folder to save into. It counts only once the block ends without an error."""
    step = _whole(step)
    root = _checkpoints()
    if root is not None:
        root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=root) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        yield folder
        if root is None:
            return
        if not channel.is_spokesman():
            if any(folder.iterdir()):
                raise RuntimeError("hpd.checkpoint keeps only what rank 0 saves. Save from there.")
            return
        durable.sync_tree(str(folder))
        final = root / f"step-{step}"
        if final.exists():
            shutil.move(final, Path(scratch, "old"))
        folder.rename(final)
        durable.sync(str(root))
    saving.announce(str(final), step, is_ours=True)
    _position.on_checkpoint(step, final)


def last_checkpoint() -> Path | None:
    """The folder to resume from: this trial's latest, or for a clone its donor's. Only read it."""
    offered = Path(os.environ.get("HPD_RESUME") or "/nothing")
    found = re.fullmatch(r"step-(\d+)", offered.name) if offered.is_dir() else None
    if _position.began_at is None:
        _position.began_at = int(found[1]) if found else 0
        channel.send("stage", name="resumable")
        if found and _position.saved is None and channel.is_spokesman():
            channel.send("resumed", step=_position.began_at)
    return _position.saved[1] if _position.saved else offered if found else None


def _checkpoints() -> Path | None:
    folder = os.environ.get("HPD_TRIAL_DIR")
    return Path(folder, "checkpoints") if folder else None


def _whole(step: object) -> int:
    number = channel.as_number(step)
    if number is None or not number.is_integer() or not 0 <= number < 2**63:
        raise ValueError(f"step must be a whole number from 0 up, not {step!r}")
    return int(number)
