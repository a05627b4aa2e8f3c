"""The blocking client of the daemon's socket."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from hpd.protocol import framing
from hpd.protocol.errors import NoDaemon, Refusal
from hpd.protocol.home import Home
from hpd.protocol.messages import VERSION, Answer, Done, Envelope, Message, Refused, Request
from hpd.trial import sockets

A = TypeVar("A", bound=Message)


def ask(request: Request, kind: type[A]) -> A:
    """For requests with one answer."""
    (answer,) = answers(request, kind)
    return answer


def answers(request: Request, kind: type[A]) -> Iterator[A]:
    home = Home.current()
    try:
        data = framing.encode(Envelope(VERSION, msgspec.Raw(msgspec.msgpack.encode(request))))
    except UnicodeEncodeError as error:
        raise Refusal(f"{error.object!a} is not valid UTF-8. Rename it.") from None
    except (OverflowError, ValueError) as error:
        raise Refusal(f"The request is too large to send: {error}.") from None
    try:
        sock = sockets.connect(home.socket)
    except PermissionError:
        raise NoDaemon(f"{home.path} is another user's. Set HPD_HOME to your own.") from None
    except OSError:
        raise NoDaemon(f"No daemon is running for {home.path}. Start it: hpd start") from None
    with sock, sock.makefile("rb") as stream:
        with contextlib.suppress(OSError):  # a refusal may be waiting all the same
            sock.sendall(data)
        while True:
            try:
                answer = framing.read(stream, Answer)
            except (EOFError, OSError):
                raise NoDaemon(
                    "The daemon went away. Its trials run on, and `hpd start` takes them up again."
                ) from None
            except ValueError as error:
                raise Refusal(
                    f"The daemon's answer makes no sense to this client ({error}). "
                    "After an upgrade, restart it: hpd stop && hpd start"
                ) from None
            if isinstance(answer, Done):
                return
            if isinstance(answer, Refused):
                raise Refusal(answer.text)
            assert isinstance(answer, kind)
            yield answer
