"""Reads a shim's signals from a descriptor.

They stay blocked, so that the handlers which its trials inherit are as the imports left them.
"""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from collections.abc import Iterable

from hpd.trial.prctl import libc

WATCHED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_INFO = struct.Struct("I124x")  # struct signalfd_siginfo


class Signals:
    def __init__(self, trials_mask: Iterable[int]) -> None:
        self.fd: int = libc.signalfd(-1, _sigset(WATCHED), os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError("this kernel does not support signalfd")
        # The signal module would turn the old mask into enums, at a cost to every trial.
        self._set_mask = libc.sigprocmask, int(signal.SIG_SETMASK), _sigset(trials_mask)

    def is_asked_to_end(self) -> bool:
        """Takes the signals that have come."""
        try:
            data = os.read(self.fd, _INFO.size * len(WATCHED))
        except BlockingIOError:
            return False
        return any(number != signal.SIGCHLD for (number,) in _INFO.iter_unpack(data))

    def restore_mask(self) -> None:
        """Called in the process of a rank."""
        os.close(self.fd)
        sigprocmask, how, mask = self._set_mask
        sigprocmask(how, mask, None)


def _sigset(numbers: Iterable[int]) -> ctypes.Array[ctypes.c_char]:
    mask = ctypes.create_string_buffer(128)
    for number in numbers:
        libc.sigaddset(mask, int(number))
    return mask
