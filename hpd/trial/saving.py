"""Tells hpd of a checkpoint that is complete and synced."""

from __future__ import annotations

import contextlib
import os

from hpd.trial import channel


def announce(
    path: str,
    step: int,
    *,
    resumable: bool = True,
    is_ours: bool = False,
    twin: str | None = None,
    needed: str | None = None,
) -> None:
    """`is_ours`: hpd made the folder. `twin`: the script's own, which shares its files. `needed`:
    an earlier one that the script will read again."""
    is_inside = is_in_trial_folder(path) and is_in_trial_folder(twin or path)
    channel.send(
        "checkpoint",
        path=path,
        step=step,
        size=max(_size(path), 1) if is_inside else 0,
        resumable=resumable,
        is_ours=is_ours,
        twin=twin,
        needed=needed,
        origin=(channel.training()[0] if channel.training else channel.Origin()).plain(),
        waits=True,  # so that the shim can tell what was printed before it from what follows
        siblings=[] if is_ours and not twin else os.listdir(os.path.dirname(twin or path))[:5000],
    )


def is_in_trial_folder(path: str) -> bool:
    folder = os.environ.get("HPD_TRIAL_DIR")
    return bool(folder) and os.path.realpath(path).startswith(os.path.realpath(str(folder)) + "/")


def place_for(step: int) -> str:
    return os.path.join(os.environ["HPD_TRIAL_DIR"], "checkpoints", f"step-{step}")


def _size(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
