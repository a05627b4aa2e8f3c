"""Counts and ends the running attempts of a home, whether or not a daemon is there."""

import contextlib
import glob
import socket

from hpd.protocol import framing
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from hpd.protocol.wire_structs import Stop
from hpd.trial import sockets

_TIMEOUT = 60.0


def count(home: Home) -> int:
    with contextlib.ExitStack() as stack:
        return len(_connect_to_shims(home, stack))


def end(home: Home) -> int:
    """Returns how many there were, once their processes are gone."""
    with contextlib.ExitStack() as stack:
        shims = _connect_to_shims(home, stack)
        for shim in shims.values():
            with contextlib.suppress(OSError):
                shim.sendall(framing.encode(Stop()))
        for attempt, shim in shims.items():
            try:
                with contextlib.suppress(ConnectionError):
                    shim.recv(1)  # a shim sends nothing here, and disconnects as it ends
            except TimeoutError:
                raise Refusal(
                    f"Attempt {attempt} does not end. A process of it may be stuck in a driver, "
                    f"or its disk may be full. See: pgrep -af 'hpd shim {attempt}'"
                ) from None
        return len(shims)


def _connect_to_shims(home: Home, stack: contextlib.ExitStack) -> dict[str, socket.socket]:
    found = {}
    for name in glob.glob("*.sock", root_dir=home.running):
        with contextlib.suppress(OSError):
            shim = stack.enter_context(sockets.connect(f"{home.running}/{name}", _TIMEOUT))
            found[name.removesuffix(".sock")] = shim
    return found
