"""The blocking client of the daemon's socket. It bridges a restart of the daemon."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import msgspec

import hpd
from hpd.protocol import framing
from hpd.protocol.errors import NoDaemon, Refusal, Unanswered
from hpd.protocol.home import Home
from hpd.protocol.messages import (
    VERSION,
    AboutStudy,
    Answer,
    Change,
    Done,
    Envelope,
    Message,
    Refused,
    Remove,
    Request,
    Studies,
)
from hpd.protocol.terminal_text import one_line
from hpd.trial import sockets

A = TypeVar("A", bound=Message)

#: Seconds to wait for an answer that should come at once, or for a daemon that left to be back.
PATIENCE = 30.0
_PAUSE = 0.05


class _Left(NoDaemon):
    pass


def ask(request: Request, kind: type[A], patience: float = PATIENCE) -> A:
    """For requests with one answer."""
    (answer,) = collect(request, kind, patience)
    return answer


def collect(request: Request, kind: type[A], patience: float = PATIENCE) -> list[A]:
    """If the daemon goes before it has answered, the next one is asked. The request's key tells
    that one whether it has already been carried out."""
    key, deadline = os.urandom(16), None
    doubt = " The request may have taken effect: see `hpctl ls`." * isinstance(request, Change)
    while True:
        try:
            return list(answers(request, kind, key))
        except Unanswered as error:
            raise Unanswered(f"{error}{doubt}") from None
        except NoDaemon as error:
            if deadline is None and not isinstance(error, _Left):
                raise
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() >= deadline:
            raise NoDaemon(
                f"The daemon went away. Its trials run on, and `hpd start` takes them up.{doubt}"
            )
        time.sleep(_PAUSE)


def ride_through(
    resume: Callable[[], Request], kind: type[A], on_gap: Callable[[str], None]
) -> Iterator[A]:
    """Follows for as long as it takes, asking each new daemon for what `resume` says is left."""
    gone_since: float | None = None
    has_told = False
    while True:
        try:
            for answer in answers(resume(), kind):
                gone_since, has_told = None, False
                yield answer
            return
        except NoDaemon:
            if not os.path.isdir(Home.current().path):
                raise
        gone_since = gone_since or time.monotonic()
        if not has_told and time.monotonic() - gone_since > 1:
            has_told = True
            on_gap("The daemon is away, and trials run on. Waiting for it; `hpd start` starts it.")
        time.sleep(0.25 if has_told else _PAUSE)


def answers(request: Request, kind: type[A], key: bytes = b"") -> Generator[A, None, None]:
    """One conversation with one daemon."""
    home = Home.current()
    try:
        body = msgspec.Raw(msgspec.msgpack.encode(_located(request)))
        data = framing.encode(Envelope(VERSION, body, key))
    except UnicodeEncodeError as error:
        raise Refusal(f"{error.object!a} is not valid UTF-8. Rename it.") from None
    except (OverflowError, ValueError) as error:
        raise Refusal(f"The request is too large to send: {error}.") from None
    not_ours = Unanswered(f"{home.path} is another user's. Set HPD_HOME to your own.")
    silent = Unanswered(
        f"The daemon of {home.path} does not answer. Restart it: hpd stop && hpd start."
    )
    try:
        sock = sockets.connect(home.socket, PATIENCE)
    except PermissionError:
        raise not_ours from None
    except (TimeoutError, BlockingIOError):
        raise silent from None
    except OSError:
        raise NoDaemon(f"No daemon is running for {home.path}. Start it: hpd start") from None
    with sock, sock.makefile("rb") as stream:
        if sockets.peer(sock)[1] != os.geteuid():  # a request may hold our environment
            raise not_ours
        with contextlib.suppress(OSError):  # a refusal may be waiting all the same
            sock.sendall(data)
        if request.may_take_long:
            sock.settimeout(None)
        while True:
            try:
                answer = framing.read(stream, Answer)
            except TimeoutError:
                raise silent from None
            except (EOFError, OSError):
                raise _Left("The daemon went away. `hpd start` takes up its trials.") from None
            except ValueError as error:
                raise Refusal(
                    f"The daemon's answer makes no sense to hpd {hpd.__version__} ({error}). "
                    "After an upgrade, restart it: hpd stop && hpd start"
                ) from None
            if isinstance(answer, Done):
                return
            if isinstance(answer, Refused):
                raise Refusal(answer.text)
            assert isinstance(answer, kind)
            if isinstance(answer, Studies) and isinstance(request, AboutStudy) and answer.notes:
                print(one_line(answer.notes[0]), file=sys.stderr)
            yield answer


def _located(request: Request) -> Request:
    """Adds where the client is, if that bears on the answer."""
    if isinstance(request, Remove):
        request = msgspec.structs.replace(request, caller=os.environ.get("HPD_STUDY_DIR"))
    if isinstance(request, AboutStudy) and (
        not request.study.isdecimal() or getattr(request, "found_by", None)
    ):
        with contextlib.suppress(OSError, UnicodeError):
            return msgspec.structs.replace(request, cwd=os.getcwd().encode().decode())
    return request
