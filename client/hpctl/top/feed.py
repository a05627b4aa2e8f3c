"""Threads that listen to the daemon, through its restarts, for as long as they are wanted."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from hpd.protocol.connection import collect, ride_through
from hpd.protocol.errors import HpdError, NoDaemon
from hpd.protocol.live_view import Focus, Update
from hpd.protocol.messages import GetLog, Output, Watch, Watched

_LOG_PAUSE = 0.5  # seconds
_MOST_OUTPUT = 2**20

#: A string says that the daemon is away.
News = Update | bytes | str | HpdError


class Feed:
    def __init__(
        self, source: Callable[["Feed"], Iterator[News]], deliver: Callable[["Feed", News], object]
    ) -> None:
        self.closed = threading.Event()
        self._deliver = deliver
        # A daemon thread, so that quitting never waits for a socket.
        threading.Thread(target=self._run, args=[source], daemon=True).start()

    def tell(self, news: News) -> None:
        if self.closed.is_set():
            raise _Closed
        self._deliver(self, news)

    def _run(self, source: Callable[["Feed"], Iterator[News]]) -> None:
        with contextlib.suppress(_Closed):
            try:
                for news in source(self):
                    self.tell(news)
            except HpdError as error:
                self.tell(error)


class _Closed(Exception):
    pass


def updates(focus: Focus, feed: Feed) -> Iterator[Update]:
    def request() -> Watch:
        if feed.closed.is_set():
            raise _Closed
        return Watch(focus)

    return (answer.update for answer in ride_through(request, Watched, feed.tell))


def output(request: GetLog, feed: Feed) -> Iterator[bytes | str]:
    """Asks for the rest now and then. A follower would be woken by every event of every study."""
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
                yield data[-_MOST_OUTPUT:]
        feed.closed.wait(_LOG_PAUSE)
