"""What the ranks of one attempt share: a port, and two pipes for their output."""

from __future__ import annotations

import contextlib
import os
import socket


class Group:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        os.makedirs(folder, 0o700, exist_ok=True)
        # Held, so that nothing else is given this port. Rank 0 can still listen on it, because
        # both sockets allow reuse and this one never listens.
        self._port = socket.socket()
        self._port.bind(("127.0.0.1", 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port = str(self._port.getsockname()[1])
        # Named, so that a launcher's ranks can find them. Open for writing too, or they would
        # read as ended before the first rank has opened them.
        self.output, self.others = (_fifo(f"{folder}/{name}") for name in ("output", "others"))

    def variables(self, rank: int | None) -> dict[bytes, bytes]:
        """`rank` is None for a command that starts its own."""
        found = dict.fromkeys(["MASTER_PORT", "PET_MASTER_PORT"], self.port)
        if rank is not None:
            found.update(dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)))
        return {name.encode(): value.encode() for name, value in found.items()}

    def enter(self, rank: int | None) -> int:
        """Called in a rank's process. Returns where its output goes."""
        output = os.open(f"{self.folder}/{'others' if rank else 'output'}", os.O_WRONLY)
        self._port.close()
        os.close(self.output)
        os.close(self.others)
        return output

    def members(self) -> dict[int, str]:
        """The Python ranks that have joined, by pid, each with the file that takes its stacks."""
        names = []
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(self.folder) if name[0].isdigit()]
        return {int(name.partition(".")[0]): f"{self.folder}/{name}" for name in names}


def _fifo(path: str) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
