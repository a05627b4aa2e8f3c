"""Threads that listen to the daemon, through its restarts, for as long as they are wanted."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from hpd.protocol.connection import collect, stream_across_restarts
from hpd.protocol.errors import HpdError, NoDaemon
from hpd.protocol.messages import GetLog, Output, Watch, Watched
from hpd.protocol.views import Focus, Update

_LOG_POLL_SECONDS = 0.5
_MAX_OUTPUT = 2**20

#: A string says that the daemon is away.
FeedItem = Update | bytes | str | HpdError
_Source = Callable[["Feed"], Iterator[FeedItem]]


class Feed:
    """Items that were on their way may still be delivered after it has been closed."""

    def __init__(self, source: _Source, deliver: Callable[["Feed", FeedItem], Any]) -> None:
        self.closed = threading.Event()
        self.send = partial(deliver, self)
        # It is a daemon thread, so that quitting never waits for a socket.
        threading.Thread(target=self._run, args=[source], daemon=True).start()

    def _run(self, source: _Source) -> None:
        try:
            for item in source(self):
                if self.closed.is_set():
                    return
                self.send(item)
        except HpdError as error:
            self.send(error)


def updates(focus: Focus, feed: Feed) -> Iterator[Update]:
    def request() -> Watch:
        if feed.closed.is_set():
            raise HpdError("The feed was closed while the daemon was away.")
        return Watch(focus)

    return (answer.update for answer in stream_across_restarts(request, Watched, feed.send))


def output(request: GetLog, feed: Feed) -> Iterator[bytes | str]:
    """Polls for more output, as a request to follow is woken by every event of every study."""
    is_first = True
    while not feed.closed.is_set():
        try:
            outputs = collect(request, Output, patience=0)
        except NoDaemon:
            is_first = True
            yield "The daemon is away. The output comes when it is back."
        else:
            if outputs:
                request = replace(request, resume=outputs[-1].reaches)
            if (data := b"".join(x.data for x in outputs)) or is_first:
                is_first = False
                yield data[-_MAX_OUTPUT:]
        feed.closed.wait(_LOG_POLL_SECONDS)
