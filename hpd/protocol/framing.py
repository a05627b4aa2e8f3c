"""Sends Structs as length-prefixed MessagePack, since JSON would lose NaN."""

from typing import Any, BinaryIO

import msgspec

from hpd.trial.codec import HEADER, check_size, frame


def encode(message: object) -> bytes:
    return frame(msgspec.msgpack.encode(message))


def decode(body: bytes | msgspec.Raw, kind: Any) -> Any:
    """Raises ValueError for anything that is not a `kind`."""
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def body_size(header: bytes) -> int:
    return check_size(*HEADER.unpack(header))


def read(stream: BinaryIO, kind: Any) -> Any:
    """The next message on a buffered, blocking stream. Raises EOFError at its end."""
    header = stream.read(HEADER.size)
    if len(header) == HEADER.size:
        size = body_size(header)
        if len(body := stream.read(size)) == size:
            return decode(body, kind)
    raise EOFError
