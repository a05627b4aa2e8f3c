"""What a driver writes down, for other nodes and for its own next run.

| file | holds |
| `owner`, `claimed-ATTEMPT` | which process of the job it follows |
| `seed` | the seed of every run |
| `opened-KEY` | a study, as the script found it on opening it |
| `log-N` | search N as it goes: its start, then each trial's changes |
| `done-N` | how search N came out |
| `in-place-N` | that search N runs in place, and how many trials it has left |
| `files-N`, `kept/` | what its trials did to files; links to those, while the script starts again |
| `fork-point` | where the latest search's trials fork from |
| `began-N` | the trials that search N has put in the script's storage |

Most are a series of frames. Fields may be added, but never changed.
"""

from __future__ import annotations

import contextlib
import os
import struct
from typing import Any

from hpd.trial import codec, fsync, intercept

#: What the script has done since its last search. It counts only if another search follows.
pending: dict[str, Any] = {}


def has(name: str) -> bool:
    return os.path.exists(f"{intercept.folder}/{name}")


def remove(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{intercept.folder}/{name}")


def read(name: str) -> list[Any]:
    """Up to where a power cut may have torn it."""
    with open(f"{intercept.folder}/{name}", "rb") as file:
        data = file.read()
    entries, at = [], 0
    with contextlib.suppress(ValueError, struct.error):
        while True:
            end = at + codec.HEADER.size + codec.HEADER.unpack_from(data, at)[0]
            entries.append(codec.unpack(data[at + codec.HEADER.size : end]))
            at = end
    return entries


def write(name: str, *entries: Any) -> None:
    write_bytes(name, b"".join(map(_frame, entries)))


def write_bytes(name: str, data: bytes) -> None:
    """Whole or not at all."""
    os.makedirs(intercept.folder, 0o700, exist_ok=True)
    with open(f"{intercept.folder}/.{name}", "wb") as file:
        file.write(data)
    fsync.sync(file.name)
    os.replace(file.name, f"{intercept.folder}/{name}")
    fsync.sync_way(intercept.folder)


def append(name: str, entry: Any, sync: bool) -> None:
    with open(f"{intercept.folder}/{name}", "ab") as file:
        file.write(_frame(entry))
    if sync:
        fsync.sync(file.name)


def _frame(entry: Any) -> bytes:
    """A study may be larger than a message."""
    body = codec.pack(entry)
    return codec.HEADER.pack(len(body)) + body
