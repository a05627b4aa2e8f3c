"""Parses and formats sizes and durations."""

import math
import re

_AMOUNT = r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*"
#: The JSON Schema of study files uses these too, so they keep to syntax that JavaScript shares.
SIZE_PATTERN = rf"^{_AMOUNT}([bB]|[kKmMgGtT][iI]?[bB]?)$"
DURATION_PATTERN = rf"^{_AMOUNT}([a-zA-Z]+\s*({_AMOUNT}[a-zA-Z]+\s*)*)?$"
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Bytes in `6GiB`, `6 GB` or `512m`. A bare number is refused: nobody means 6 bytes."""
    found = re.fullmatch(SIZE_PATTERN, text.strip().lower())
    size = round(float(found[1]) * _BYTES[found[2]]) if found else 0
    if not 0 < size < 2**62:
        raise ValueError(f"{text!r} is not a size. Write a number with a unit, such as 6GiB.")
    return size


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90m`, `1.5 hours` or `1h30m`."""
    typed = text.strip().lower()
    parts = re.findall(rf"{_AMOUNT}([a-z]*)", typed) if re.match(DURATION_PATTERN, typed) else []
    seconds = sum(float(amount) * _SECONDS.get(unit or "s", math.nan) for amount, unit in parts)
    if not seconds > 0:  # an unknown unit fails this too
        raise ValueError(f"{text!r} is not a duration. Write it like 45s, 90m or 1h30m.")
    return seconds


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{round(size, 1):g} {unit}"


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def counted(number: float, noun: str) -> str:
    """`1 GPU`, `2 GPUs`."""
    text = str(number) if isinstance(number, int) else f"{number:g}"
    return f"{text} {noun}{'' if number == 1 else 's'}"
