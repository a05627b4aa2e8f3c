"""The blocking client of the daemon's socket. It carries a request across a daemon's restart."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import msgspec

import hpd
from hpd.protocol import framing, messages
from hpd.protocol.errors import NoDaemon, Refusal, Unanswered
from hpd.protocol.home import Home
from hpd.protocol.messages import AboutStudy, Envelope, Message, Remove, Request, Studies
from hpd.protocol.terminal_text import one_line
from hpd.trial import sockets

A = TypeVar("A", bound=Message)

#: Seconds to wait for an answer that should come at once, or for a daemon that left to be back.
PATIENCE = 30.0
_RETRY_SECONDS = 0.05


class _Disconnected(NoDaemon):
    """The daemon closed the connection before its last answer."""


def ask(request: Request, kind: type[A], patience: float = PATIENCE) -> A:
    """Sends a request that has exactly one answer, and returns that."""
    (answer,) = collect(request, kind, patience)
    return answer


def collect(request: Request, kind: type[A], patience: float = PATIENCE) -> list[A]:
    """Returns all the answers. If the daemon exits first, its successor is asked again.

    The key that is sent with the request keeps the successor from carrying it out a second time.
    """
    key, deadline = os.urandom(16), None
    is_change = isinstance(request, messages.Change)
    caveat = " The request may have taken effect: see `hpctl ls`." if is_change else ""
    while True:
        try:
            return list(answers(request, kind, key))
        except Unanswered as error:
            raise Unanswered(f"{error}{caveat}") from None
        except NoDaemon as error:
            was_never_there = deadline is None and not isinstance(error, _Disconnected)
            if was_never_there:
                raise
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() >= deadline:
            raise NoDaemon(
                f"The daemon went away. Its trials run on, and `hpd start` takes them up.{caveat}"
            )
        time.sleep(_RETRY_SECONDS)


def stream_across_restarts(
    resume: Callable[[], Request], kind: type[A], on_outage: Callable[[str], None]
) -> Iterator[A]:
    """Yields answers through any restart. `resume` gives the request for what is still to come."""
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
            on_outage(
                "The daemon is away, and trials run on. Waiting for it; `hpd start` starts it."
            )
        time.sleep(0.25 if has_told else _RETRY_SECONDS)


def answers(request: Request, kind: type[A], key: bytes = b"") -> Generator[A, None, None]:
    """Yields the answers on one connection as they arrive, and does not retry."""
    home = Home.current()
    try:
        body = msgspec.Raw(msgspec.msgpack.encode(_with_client_context(request)))
        data = framing.encode(Envelope(messages.VERSION, body, key))
    except UnicodeEncodeError as error:
        raise Refusal(f"{error.object!a} is not valid UTF-8. Rename it.") from None
    except (OverflowError, ValueError) as error:
        raise Refusal(f"The request is too large to send: {error}.") from None
    not_ours = Unanswered(f"{home.path} is another user's. Set HPD_HOME to your own.")
    no_answer = Unanswered(
        f"The daemon of {home.path} does not answer. Restart it: hpd stop && hpd start."
    )
    try:
        sock = sockets.connect(home.socket, PATIENCE)
    except PermissionError:
        raise not_ours from None
    except (TimeoutError, BlockingIOError):
        raise no_answer from None
    except OSError:
        raise NoDaemon(f"No daemon is running for {home.path}. Start it: hpd start") from None
    with sock, sock.makefile("rb") as stream:
        # A request may hold secrets from our environment.
        if sockets.peer(sock)[1] != os.geteuid():
            raise not_ours
        with contextlib.suppress(OSError):  # The daemon may have refused, and then hung up.
            sock.sendall(data)
        if request.may_take_long:
            sock.settimeout(None)
        while True:
            try:
                answer = framing.read(stream, messages.Answer)
            except TimeoutError:
                raise no_answer from None
            except (EOFError, OSError):
                raise _Disconnected(
                    "The daemon went away. `hpd start` takes up its trials."
                ) from None
            except ValueError as error:
                raise Refusal(
                    f"The daemon's answer makes no sense to hpd {hpd.__version__} ({error}). "
                    "After an upgrade, restart it: hpd stop && hpd start"
                ) from None
            if isinstance(answer, messages.Done):
                return
            if isinstance(answer, messages.Refused):
                raise Refusal(answer.text)
            assert isinstance(answer, kind)
            if isinstance(answer, Studies) and isinstance(request, AboutStudy) and answer.notes:
                print(one_line(answer.notes[0]), file=sys.stderr)
            yield answer


def _with_client_context(request: Request) -> Request:
    """Adds the client's folder to a request that names a study, as names go by project."""
    if isinstance(request, Remove):
        request = msgspec.structs.replace(request, caller=os.environ.get("HPD_STUDY_DIR"))
    was_found_by_name = isinstance(request, Remove) and request.found_by
    if isinstance(request, AboutStudy) and (was_found_by_name or not request.study.isdecimal()):
        with contextlib.suppress(OSError, UnicodeError):
            return msgspec.structs.replace(request, cwd=os.getcwd().encode().decode())
    return request
