"""Makes a trial's Python processes run the user's code as it was when the study was submitted.

Files keep their real paths, and only their content comes from the study's copy. All of this loads
before the script, so it imports nothing that the user's own modules could be named after.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.snapshot.reader import Snapshot

#: None if the study has no frozen code.
current: Snapshot | None = None


def install() -> None:
    global current
    place = os.environ.get("HPD_CODE")
    if not place:
        return
    try:
        current = Snapshot(place)
    except (OSError, EOFError, ValueError) as error:
        print(f"hpd: the frozen code is lost, so files run as they are: {error}", file=sys.stderr)
        return
    from hpd.trial.snapshot import importing, inputs, main_script, source_lines

    if current.uses_numba:  # its cache goes by the time of the file on disk, which may be edited
        os.environ["NUMBA_CACHE_DIR"] = f"{place}/numba"
    if ledger := os.environ.get("HPD_INPUTS"):
        inputs.install(current, ledger)
    importing.install(current)
    if current.folders:
        source_lines.install(current)
        main_script.install(current)


def enter_trial() -> None:
    """Is called once the process has the attempt's variables, which a template must not read."""
    if current:
        current.attempt = ".".join(os.environ.get(x, "") for x in ("HPD_TRIAL", "HPD_ATTEMPT"))


def source(path: str) -> bytes | None:
    """Returns None if the file is not frozen. A notebook's source is its cells, joined."""
    file = current.find(path) if current else None
    return file.read() if file else None


def locate(path: str, line: int) -> str:
    """Names a line of `source` as the user knows it."""
    file = current.find(path) if current else None
    for suffix, length in file.cells if file else ():
        if line <= length:
            return f"{path}{suffix}:{line}"
        line -= length
    return f"{path}:{line}"
