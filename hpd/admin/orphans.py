"""Counts and ends the attempts of a home, whether or not a daemon is there."""

import contextlib
import os
import socket

from hpd.protocol import framing
from hpd.protocol.attempts import Stop
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.trial import sockets

_PATIENCE = 60.0


def count(home: Home) -> int:
    with contextlib.ExitStack() as stack:
        return len(_lines(home, stack))


def end(home: Home) -> int:
    """Returns how many there were, once their processes are gone."""
    with contextlib.ExitStack() as stack:
        lines = _lines(home, stack)
        for line in lines.values():
            with contextlib.suppress(OSError):
                line.sendall(framing.encode(Stop()))
        for attempt, line in lines.items():
            try:
                with contextlib.suppress(ConnectionError):
                    line.recv(1)  # a shim says nothing to us, and hangs up as it ends
            except TimeoutError:
                raise Refusal(
                    f"Attempt {attempt} does not end. A process of it may be stuck in a driver, "
                    f"or its disk may be full. See: pgrep -af 'hpd shim {attempt}'"
                ) from None
        return len(lines)


def _lines(home: Home, stack: contextlib.ExitStack) -> dict[str, socket.socket]:
    names = os.listdir(home.running) if os.path.isdir(home.running) else []
    found = {}
    for name in (name for name in names if name.endswith(".sock")):
        with contextlib.suppress(OSError):
            line = stack.enter_context(sockets.connect(f"{home.running}/{name}", _PATIENCE))
            found[name.removesuffix(".sock")] = line
    return found
