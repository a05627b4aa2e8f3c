"""Sees whether any of an attempt's programs opens its copy of the config file, and keeps that."""

from __future__ import annotations

import contextlib
import os

from hpd.trial import wire
from hpd.trial.files.unwrapped import read_small, write
from hpd.trial.prctl import libc
from hpd.trial.shim.event_loop import EventLoop

_IN_OPEN, _LARGEST = 0x20, 2**24


class ConfigReceipt:
    """Is made before the attempt's processes. Without inotify, it assumes the best."""

    def __init__(self, order: wire.Order) -> None:
        self._copy = os.fsdecode(order.overlay[b"HPD_CONFIG"])
        self._name = os.path.basename(os.fsdecode(order.overlay[b"HPD_CONFIG_FILE"]))
        self._content = read_small(self._copy, _LARGEST)
        # A later attempt may go on from the settings in its checkpoint.
        is_first = order.overlay[b"HPD_ATTEMPT"] == b"0" or order.is_fresh
        self._loop: EventLoop | None = None
        self._fd: int = libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK) if is_first else -1
        if libc.inotify_add_watch(self._fd, os.fsencode(self._copy), _IN_OPEN) < 0:
            self.close()

    def follow(self, loop: EventLoop) -> None:
        """A user has few inotify instances, so this one is given back at the first event."""
        if self._fd >= 0:
            self._loop = loop
            loop.watch(self._fd, self.close)

    def close(self) -> None:
        if self._fd >= 0:
            if self._loop:
                self._loop.forget(self._fd)
            os.close(self._fd)
        self._fd = -1

    def finish(self) -> str | None:
        """Says why the attempt's result can't count, if nothing has opened the copy."""
        is_unread = False
        try:
            if self._fd >= 0:
                os.read(self._fd, 4096)
        except BlockingIOError:
            is_unread = True
        self.close()
        # The script may have emptied its folder, and a rerun needs the copy.
        if self._content is not None and read_small(self._copy, _LARGEST) != self._content:
            with contextlib.suppress(OSError):
                write(self._copy, self._content)
        if not is_unread:
            return None
        return (
            f"the trial never read its copy of {self._name}, which holds its parameters. Check "
            "that `config` names the file that the script reads. A program that is not Python "
            'must be given the copy: write ${config} in `command`, or "$HPD_CONFIG" in a wrapper'
        )
