"""Watches the room on the home's disk, and keeps a little in hand for when it is full."""

import contextlib
import os

from hpd.protocol.home import Home
from hpd.protocol.units import format_size, parse_size

_BALLAST = 8 * 2**20
_FEWEST_INODES = 200


class Disk:
    def __init__(self, home: Home, least: str | None) -> None:
        self._home, self._least = home, parse_size(least) if least else None

    def free(self) -> int:
        status = os.statvfs(self._home.path)
        return status.f_bavail * status.f_frsize

    def free_for_studies(self) -> int:
        """Their folder may lead to another disk."""
        for path in (self._home.studies, self._home.path):
            with contextlib.suppress(OSError):
                status = os.statvfs(path)
                return status.f_bavail * status.f_frsize
        return 0

    def is_full(self) -> bool:
        return self.free() < _BALLAST

    def shortage(self) -> str | None:
        """It leaves out the free figure, so that it reads the same for as long as it lasts."""
        owed = 0 if os.path.exists(self._home.ballast) else _BALLAST
        for path in (self._home.path, self._home.studies):  # the second may lead to another disk
            with contextlib.suppress(OSError):
                status = os.statvfs(path)
                size = status.f_blocks * status.f_frsize
                least = min(2**30, size // 20) if self._least is None else self._least
                if size and status.f_bavail * status.f_frsize - owed < least:
                    return _nearly_full(path, f"under {format_size(least)} free")
                if status.f_files and status.f_favail < _FEWEST_INODES:
                    return _nearly_full(path, "hardly any inodes free")
        return None

    def take_ballast(self) -> None:
        """Room for the next daemon to open the database in."""
        if not os.path.exists(self._home.ballast):
            try:
                with open(self._home.ballast, "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, _BALLAST)
            except OSError:
                self.drop_ballast()

    def drop_ballast(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._home.ballast)


def _nearly_full(path: str, how: str) -> str:
    return (
        f"the disk that holds {path} is nearly full ({how}), so no trial starts. "
        "Make room, for example with `hpctl rm`, and work goes on by itself"
    )
