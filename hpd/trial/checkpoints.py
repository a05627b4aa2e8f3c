"""Places and measures what a trial saves, and tells hpd of each checkpoint that is complete."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from typing import Any

from hpd.trial import channel, early_exit, fsync, training_progress, wire
from hpd.trial.files.path_classification import MARK

#: The training, the step and the fold of the last `hpd.checkpoint`.
_last: tuple[int, int, int] | None = None


def announce(
    path: str,
    step: int,
    resumable: bool = True,
    *,
    is_ours: bool = False,
    twin: str | None = None,
    needed: str | None = None,
    scores: dict[str, float] | None = None,
    needs: list[str] | None = None,
) -> None:
    """The arguments are fields of `wire.Checkpoint`."""
    is_inside = is_in_trial_folder(path) and is_in_trial_folder(twin or path)
    siblings = [] if is_ours and not twin else os.listdir(os.path.dirname(twin or path))[:5000]
    size = max(_size(path), 1) if is_inside else 0
    origin = channel.trainer_origin()[0] if channel.trainer_origin else channel.SCRIPT
    found = wire.Checkpoint(
        path, step, size, resumable, is_ours, twin, needed, siblings, origin, scores, needs or []
    )
    channel.ask(found)  # which waits, so that the shim can tell what was printed before it


def is_synced(path: str) -> bool:
    try:
        fsync.sync_tree(path)
    except OSError as error:
        channel.note("sync", f"{path} is not safely on disk: {error}")
        return False
    return True


def write_mark(folder: str, mark: dict[str, Any]) -> None:
    """Says that a trainer can resume from the folder, once all else in it is synced."""
    with open(os.path.join(folder, MARK), "w") as file:
        json.dump(mark, file, default=channel.as_number)
    fsync.sync(file.name)
    fsync.sync(folder)


def read_mark(folder: str) -> dict[str, Any]:
    with open(os.path.join(folder, MARK)) as file:
        return dict(json.load(file))


def unmark(parent: str) -> None:
    """A later training, as for the next fold, may write over what the first one has saved."""
    for mark in _marks_in(parent) if "HPD_CHANNEL" in os.environ else ():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(mark)
        fsync.sync(os.path.dirname(mark))


def _marks_in(parent: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(parent), "checkpoint-*", MARK))


def offered() -> str | None:
    """The marked folder that a trainer is to resume from."""
    path = os.environ.get("HPD_RESUME")
    if not path or os.path.isdir(path):
        return path if path and os.path.exists(os.path.join(path, MARK)) else None
    # It may have been deleted for a newer one, of which the news was lost with the machine.
    folders = map(os.path.dirname, _marks_in(os.path.dirname(path)))
    if (newest := max(folders, key=lambda x: (len(x), x), default=None)) is None:
        offered_is_missing(path)
    return newest


def start_afresh(changed: str) -> None:
    text = f"A trial started afresh, as its {changed} is not that of its checkpoint."
    channel.note("afresh", text)


def offered_is_missing(path: str) -> None:
    """The checkpoint that this attempt was to resume from is not there."""
    if early_exit.interval():
        raise FileNotFoundError(f"{path}, from which this member goes on, has been deleted")
    text = f"A trial started afresh, as {path} has been deleted, or is on another node."
    channel.note("lost", text)


def is_in_trial_folder(path: str) -> bool:
    folder = os.environ.get("HPD_TRIAL_DIR")
    return bool(folder) and os.path.realpath(path).startswith(os.path.realpath(str(folder)) + "/")


def place_for(step: int, training: int = 1) -> str:
    folder = f"training-{training}" if training > 1 else ""
    return os.path.join(os.environ["HPD_TRIAL_DIR"], "checkpoints", folder, f"step-{step}")


def next_place(step: int) -> str:
    """A new fold, or a step that goes back, begins another training, with a folder of its own."""
    global _last
    if _last is None:
        resumed = re.search(r"/training-(\d+)/step-\d+$", os.environ.get("HPD_RESUME", ""))
        training = int(resumed[1]) if resumed else 1
    else:
        training = _last[0] + (step < _last[1] or training_progress.folds_begun != _last[2])
    _last = training, step, training_progress.folds_begun
    return place_for(step, training)


def size_of_files(trial_dir: str) -> int:
    """Leaves out a Trainer's checkpoints, which are counted by themselves."""
    return _size(os.path.join(trial_dir, "files"), with_checkpoints=False)


def _size(folder: str, with_checkpoints: bool = True) -> int:
    total = os.path.getsize(folder) if os.path.isfile(folder) else 0
    for parent, folders, names in os.walk(folder):
        is_named_so = os.path.basename(parent).startswith("checkpoint-")
        if is_named_so and "trainer_state.json" in names and not with_checkpoints:
            folders.clear()
            continue
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
