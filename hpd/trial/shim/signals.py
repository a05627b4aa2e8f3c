"""A shim keeps its signals blocked and reads them from a descriptor, so that the handlers which
its trials inherit stay as the script's imports left them."""

from __future__ import annotations

import ctypes
import os
import signal
import struct

from hpd.trial.prctl import libc

WATCHED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_INFO = struct.Struct("I124x")  # struct signalfd_siginfo


class Signals:
    def __init__(self) -> None:
        mask = ctypes.create_string_buffer(128)  # sigset_t
        for number in WATCHED:
            libc.sigaddset(mask, int(number))
        self.fd: int = libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError("this kernel does not support signalfd")

    def ask_to_end(self) -> bool:
        """Takes those that have come."""
        try:
            data = os.read(self.fd, _INFO.size * len(WATCHED))
        except BlockingIOError:
            return False
        return any(number != signal.SIGCHLD for (number,) in _INFO.iter_unpack(data))
