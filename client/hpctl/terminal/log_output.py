"""Passes a trial's output on: as it is to a file or a pipe, and as plain text to a terminal."""

import codecs
from collections.abc import Iterator
from typing import TextIO

from msgspec.structs import replace

from hpctl.terminal.output import remark
from hpd.protocol.connection import collect, stream_across_restarts
from hpd.protocol.messages import GetLog, Output
from hpd.protocol.terminal_text import plain_output


def read(request: GetLog) -> Iterator[bytes]:
    """A followed log goes on after a restart of the daemon, with no byte lost or repeated."""
    outputs = (
        stream_across_restarts(lambda: request, Output, remark)
        if request.follow
        else collect(request, Output)
    )
    for output in outputs:
        request = replace(request, resume=output.reaches)
        yield output.data


def relay(request: GetLog, stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    is_terminal = stream.isatty()
    for data in read(request):
        if is_terminal:
            stream.write(plain_output(decoder.decode(data)))
        else:
            stream.buffer.write(data)
        stream.flush()
