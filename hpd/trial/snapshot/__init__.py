"""Makes a trial's Python processes run the user's code as it was when the study was submitted.

Files keep their real paths, and only their content comes from the study's copy. All of this loads
before the script, so it imports nothing that the user's own modules could be named after.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.snapshot import config_copy, reader


def install() -> None:
    place = os.environ.get("HPD_CODE")
    if not place:
        return
    try:
        reader.current = reader.Snapshot(place)
    except (OSError, EOFError, ValueError) as error:
        print(f"hpd: the frozen code is lost, so files run as they are: {error}", file=sys.stderr)
        return
    from hpd.trial.snapshot import importing, inputs, main_script

    if reader.current.uses_numba:  # its cache goes by the time of the file, which may be edited
        os.environ["NUMBA_CACHE_DIR"] = f"{place}/numba"
    if ledger := os.environ.get("HPD_INPUTS"):
        inputs.install(ledger)
    importing.install()
    if reader.current.folders:
        main_script.install()


def enter_trial() -> None:
    """Is called once the process has the attempt's variables, which a template must not read."""
    reader.current.attempt = ".".join(os.environ.get(x, "") for x in ("HPD_TRIAL", "HPD_ATTEMPT"))
    config_copy.enter_trial()
