"""Framing on anyio streams, for the daemon's side of every conversation."""

from typing import Any

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from hpd.protocol import framing
from hpd.trial.codec import HEADER

#: What it looks like when the other side has gone.
GONE = (anyio.IncompleteRead, anyio.EndOfStream, anyio.BrokenResourceError, OSError)


async def receive(stream: BufferedByteReceiveStream, kind: Any) -> Any:
    size = framing.body_size(await stream.receive_exactly(HEADER.size))
    return framing.decode(await stream.receive_exactly(size), kind)
