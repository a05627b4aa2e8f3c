"""Watches the free room on the home's disk, and holds a little in reserve for when it is full."""

import contextlib
import os
import shutil

from hpd.protocol.home import Home
from hpd.protocol.units import format_size, parse_size

_BALLAST = 8 * 2**20
_FEWEST_INODES = 200


class Disk:
    def __init__(self, home: Home, min_free: str | None) -> None:
        self._home, self._min_free = home, parse_size(min_free) if min_free else None

    def free(self) -> int:
        return shutil.disk_usage(self._home.path).free

    def default_budget(self) -> int:
        """Half of the room that is free for studies, whose folder may link to another disk."""
        for path in (self._home.studies, self._home.path):
            with contextlib.suppress(OSError):
                return shutil.disk_usage(path).free // 2
        return 0

    def is_full(self) -> bool:
        return self.free() < _BALLAST

    def shortage(self) -> str | None:
        """Why no trial may start. It omits the free figure, so that the text stays the same."""
        missing_ballast = 0 if os.path.exists(self._home.ballast) else _BALLAST
        for path in (self._home.path, self._home.studies):
            with contextlib.suppress(OSError):
                status = os.statvfs(path)
                size, free = status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize
                min_free = min(2**30, size // 20) if self._min_free is None else self._min_free
                if size and free - missing_ballast < min_free:
                    return _nearly_full(path, f"under {format_size(min_free)} free")
                if status.f_files and status.f_favail < _FEWEST_INODES:
                    return _nearly_full(path, f"under {_FEWEST_INODES} inodes free")
        return None

    def take_ballast(self) -> None:
        """Reserves room in which the next daemon can open the database."""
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
