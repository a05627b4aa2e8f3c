"""Tells whether two machines see the same folder of studies, by a marker file that lies in it.

The marker holds two ids: the folder's own, and that of the daemon's folder. They are equal in the
daemon's folder, and any other folder holds only copies.
"""

import contextlib
import glob
import os
import secrets
import tempfile

from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.store.folders import Folders
from hpd.trial import fsync


def daemon_folder_id(home: Home) -> str:
    token = secrets.token_hex(8)
    return _ensure_marker(home, token, token)[0]


def new_proof(home: Home, node: str) -> str:
    """Makes a file that only the daemon's own folder has, since a copy has the marker too."""
    with contextlib.suppress(OSError):
        for old in glob.glob(f"{glob.escape(home.studies)}/.proof.{node}.*"):
            os.unlink(old)
        with open(f"{home.studies}/.proof.{node}.{secrets.token_hex(8)}", "x") as file:
            return file.name
    return ""


def has_id(home: Home, folder_id: str) -> bool:
    """False once another disk has been mounted there, or unmounted."""
    marker = _read(home)
    return marker is not None and marker[0] == folder_id


def node_folder_id(home: Home, owner: str, proof: str = "") -> str:
    """Raises Refusal, since study 1 of one daemon must never be taken for that of another."""
    if _read(home) or not (os.path.exists(home.database) or Folders(home).has_studies()):
        own, found = _ensure_marker(home, secrets.token_hex(8), owner)
        if own == owner and proof and not os.path.exists(proof):
            raise Refusal(f"its {home.studies} is a copy of the daemon's. Move that away")
        if found == owner:
            return own
    raise Refusal(
        f"its {home.path} belongs to another daemon. Move that away, or give this daemon an "
        "HPD_HOME that the node doesn't use"
    )


def check_not_a_copy(home: Home) -> None:
    if (marker := _read(home)) and marker[0] != marker[1]:
        raise Refusal(
            f"{home.path} holds copies for a daemon on another machine, as a node of its "
            "cluster. Use hpctl there, or set another HPD_HOME."
        )


def _read(home: Home) -> tuple[str, str] | None:
    with contextlib.suppress(OSError), open(f"{home.studies}/.place") as file:
        own, _, owner = file.read(100).strip().partition(" ")
        return own, owner
    return None


def _ensure_marker(home: Home, own: str, owner: str) -> tuple[str, str]:
    """Makes the marker if there is none, and returns it. Another node may have been first."""
    if not _read(home):
        os.makedirs(home.studies, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=home.studies, prefix=".place-") as file:
            print(own, owner, file=file, flush=True)
            fsync.sync(file.name)
            with contextlib.suppress(FileExistsError):
                os.link(file.name, f"{home.studies}/.place")
        fsync.sync_way(home.studies)
    return _read(home) or (own, owner)
