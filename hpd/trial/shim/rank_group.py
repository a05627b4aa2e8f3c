"""What the ranks of one attempt share: a port, and two pipes for their output."""

from __future__ import annotations

import os
import socket

from hpd.trial import wire
from hpd.trial.files.unwrapped import names_in


class Group:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        os.makedirs(folder, 0o700, exist_ok=True)
        # Held, so that nothing else is given this port. Rank 0 can still listen on it, because
        # both sockets allow reuse and this one never listens.
        self._holder = socket.socket()
        self._holder.bind(("127.0.0.1", 0))
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port = str(self._holder.getsockname()[1])
        # Named, so that a launcher's ranks can find them. Open for writing too, or they would
        # read as ended before the first rank has opened them.
        self.output, self.others = (_fifo(f"{folder}/{name}") for name in ("output", "others"))

    def enter(self, order: wire.Order, rank: int) -> int:
        """Called in a rank's process. Fills in the order, and returns where its output goes."""
        overlay = order.overlay
        overlay[b"MASTER_PORT"] = overlay[b"PET_MASTER_PORT"] = self._port.encode()
        if order.ranks > 1:  # else the command starts its own
            overlay[b"RANK"] = overlay[b"LOCAL_RANK"] = overlay[b"ROLE_RANK"] = b"%d" % rank
        if order.port_at is not None:
            order.argv[order.port_at] = self._port
        output = os.open(f"{self.folder}/{'others' if rank else 'output'}", os.O_WRONLY)
        self._holder.close()
        os.close(self.output)
        os.close(self.others)
        return output

    def members(self) -> dict[int, str]:
        """The Python ranks that have joined, by pid, each with the file that takes its stacks."""
        names = [name for name in names_in(self.folder) if name[0].isdigit()]
        return {int(name.partition(".")[0]): f"{self.folder}/{name}" for name in names}


def _fifo(path: str) -> int:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR)
