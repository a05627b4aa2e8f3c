"""Passes a trial's output on: as it is to a file or a pipe, and as plain text to a terminal."""

import codecs
from typing import TextIO

from hpd.protocol.connection import answers
from hpd.protocol.messages import GetLog, Output
from hpd.protocol.text import plain_output


def relay(request: GetLog, stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    is_terminal = stream.isatty()
    for output in answers(request, Output):
        if is_terminal:
            stream.write(plain_output(decoder.decode(output.data)))
        else:
            stream.buffer.write(output.data)
        stream.flush()
