"""Reads and writes the words of a command line that is still being typed."""

import re
import shlex


def split(line: str) -> tuple[list[str], str]:
    """The line's words, the last unfinished and perhaps empty, and the quote that is open."""
    for quote in ("", "'", '"'):
        try:
            # The letter joins the last word, or starts one after a space.
            *words, last = shlex.split(f"{line}x{quote}")
        except ValueError:
            continue
        return [*words, last[:-1]], quote
    return [""], ""


def escape(text: str, quote: str) -> str:
    """What to type inside `quote`, so that bash reads `text`."""
    if quote == "'":
        escaped = text.replace("'", r"'\''")
    elif quote == '"':
        escaped = re.sub(r'[$`"\\]', r"\\\g<0>", text).replace("!", r'"\!"')
    else:
        return re.sub(r"[^\w./+,%:=@\x80-\U0010ffff-]", r"\\\g<0>", text)
    # Readline closes the quote, unless the word already seems to end with one.
    return escaped + quote if escaped.endswith(quote) else escaped
