"""Makes users' text safe to show in a terminal."""

import re

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain_output(text: str) -> str:
    """A program's output without its colours, cursor moves and other control characters."""
    return _CONTROL.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text).replace("\b", ""))


def one_line(text: str) -> str:
    """A name or value, with anything that isn't printable escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def lines(text: str) -> str:
    """Like `one_line`, but keeps line breaks and expands tabs."""
    return "\n".join(map(one_line, text.expandtabs().split("\n")))
