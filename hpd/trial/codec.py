"""Length-prefixed MessagePack for interpreters without msgspec."""

from __future__ import annotations

import functools
import struct
from typing import Any

HEADER = struct.Struct(">I")
MAX_FRAME = 32 * 2**20
_MAX_DEPTH = 100

_pack_size = struct.Struct(">BI").pack
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + offset: struct.Struct(">" + code) for offset, code in enumerate("fdBHIQbhiq")}
_SIZED = {
    first + offset: (kind, struct.Struct(">" + code))
    for kind, first, codes in (
        (bytes, 0xC4, "BHI"),
        (str, 0xD9, "BHI"),
        (list, 0xDC, "HI"),
        (dict, 0xDE, "HI"),
    )
    for offset, code in enumerate(codes)
}


def pack(value: Any) -> bytes:
    """Takes plain data, and the records of hpd.trial.wire."""
    if isinstance(value, str):
        data = value.encode("utf-8", "backslashreplace")  # a lone surrogate is not UTF-8
        return _pack_size(0xDB, len(data)) + data
    if isinstance(value, float):
        return struct.pack(">Bd", 0xCB, value)
    if value is None or isinstance(value, bool):
        return b"\xc0" if value is None else b"\xc3" if value else b"\xc2"
    if isinstance(value, int):
        return struct.pack(">Bq", 0xD3, value) if value < 0 else struct.pack(">BQ", 0xCF, value)
    if isinstance(value, dict):
        pairs = [(_pack_name(x) if type(x) is str else pack(x)) + pack(y) for x, y in value.items()]
        return _pack_size(0xDF, len(value)) + b"".join(pairs)
    if isinstance(value, (list, tuple)):
        return _pack_size(0xDD, len(value)) + b"".join(map(pack, value))
    if isinstance(value, bytes):
        return _pack_size(0xC6, len(value)) + value
    if hasattr(value, "as_map"):
        return pack(value.as_map())
    raise TypeError(f"cannot encode a {type(value).__name__}")


_pack_name = functools.lru_cache(256)(pack)  # the same few names are in every message


def unpack(data: bytes) -> Any:
    """The one value in `data`. Anything else raises ValueError."""
    try:
        value, end = _read(data, 0, 0)
    except (IndexError, KeyError, TypeError, struct.error) as error:
        raise ValueError("not a MessagePack value") from error
    if end != len(data):
        raise ValueError("not exactly one MessagePack value")
    return value


def frame(body: bytes) -> bytes:
    return HEADER.pack(check_size(len(body))) + body


def check_size(size: int) -> int:
    if size > MAX_FRAME:
        raise ValueError(f"a message of {size} bytes is over the limit of {MAX_FRAME}")
    return size


def encode(message: object) -> bytes:
    return frame(pack(message))


class Unframer:
    """Cuts a stream into frames, however it was split on the way."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        buffer = self._buffer
        buffer += data
        bodies = []
        while len(buffer) >= HEADER.size:
            end = HEADER.size + check_size(*HEADER.unpack_from(buffer))
            if len(buffer) < end:
                break
            bodies.append(bytes(buffer[HEADER.size : end]))
            del buffer[:end]
        return bodies


def _read(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    tag = data[at]
    at += 1
    if tag < 0x80 or tag >= 0xE0:
        return (tag if tag < 0x80 else tag - 0x100), at
    if tag in _CONSTANTS:
        return _CONSTANTS[tag], at
    if tag in _NUMBERS:
        return _NUMBERS[tag].unpack_from(data, at)[0], at + _NUMBERS[tag].size
    kind: type
    if tag < 0xA0:
        kind, size = (dict if tag < 0x90 else list), tag & 0x0F
    elif tag < 0xC0:
        kind, size = str, tag & 0x1F
    else:
        kind, length = _SIZED[tag]
        (size,) = length.unpack_from(data, at)
        at += length.size
    if kind is bytes or kind is str:
        raw = data[at : at + size]
        return (raw if kind is bytes else raw.decode()), at + size
    items = []
    for _ in range(size * 2 if kind is dict else size):
        item, at = _read(data, at, depth + 1)
        items.append(item)
    return (dict(zip(items[::2], items[1::2])) if kind is dict else items), at
