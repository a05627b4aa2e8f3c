"""Finds the real cause of an attempt's failure in its exit."""

import re
import signal
from typing import Literal

from hpd.model.phase import Failed
from hpd.protocol.spec import StudySpec
from hpd.protocol.terminal_text import plain_output
from hpd.protocol.units import format_duration
from hpd.protocol.wire_structs import Exit
from hpd.trial import oom

_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TRACEBACK = "Traceback (most recent call last):"
_EXCEPTION = re.compile(r"[\w.<>]*(?:Error|Exception|Exit|Interrupt)\b")
# What launchers and the surviving ranks raise once one rank has failed.
_AFTERMATH = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|DistNetworkError"
    r"|Connection (closed|reset) by|Broken pipe"
)
_RANK_SIGNAL = re.compile(rb"Signal \d+ \((SIG(?!TERM)\w+)\) received")
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|database or disk is full")
_BAD_WRITE = re.compile(
    r"PytorchStreamWriter failed|inline_container\.cc|requested and \d+ written"
)
_TAIL_LINES = 30
_LONGEST_LINE = 400


def crash(spec: StudySpec, exit: Exit) -> Failed | None:
    """None if the command ended well."""
    if exit.stopped_for == "timeout":
        return Failed(f"timed out after {format_duration(spec.timeout or 0)}")
    if exit.stall:
        return Failed(f"stalled: {exit.stall}. Its Python stacks are at the end of its log")
    if exit.status == 0:
        return None
    if exit.is_external or (-exit.status in _SENT_BY_OTHERS and not exit.oom_killed):
        return Failed(describe_exit(exit), own_fault=False, cause="external")
    return Failed(describe_exit(exit))


def last_output(exit: Exit) -> str:
    return "\n".join(_last_lines(exit.tail)[-_TAIL_LINES:])


def signature(failure: Failed) -> str:
    """The same for failures that differ only in numbers, such as a parameter's value."""
    return re.sub(r"0x[0-9a-f]+|-?\d[\d.]*(?:e[-+]?\d+)?", "N", failure.reason)


def shortage(exit: Exit) -> Literal["gpu", "maybe gpu", "host"] | None:
    """The kind of memory that a failed attempt ran out of, if any."""
    if exit.status == 0 or exit.stopped_for:
        return None
    if exit.oom_killed and (exit.status in (-9, 137) or re.search(rb"Killed|SIGKILL", exit.tail)):
        return "host"
    # Output may hold errors that were handled long ago, so only its end counts.
    last_words = "\n".join([*exit.exceptions, last_output(exit)]).encode()
    raised = "\n".join(text for text in exit.exceptions if not _AFTERMATH.search(text)).encode()
    if oom.HOST.search(raised or last_words):
        return "host"
    if oom.GPU.search(raised or last_words):
        return "gpu"
    return "maybe gpu" if oom.MAYBE_GPU.search(last_words) or oom.GPU.search(last_words) else None


def could_not_write(exit: Exit, was_disk_full: bool) -> bool:
    last_words = "\n".join([*exit.exceptions, last_output(exit)])
    is_likely = was_disk_full and _BAD_WRITE.search(last_words)
    return bool(exit.status and not exit.stopped_for and (_NO_ROOM.search(last_words) or is_likely))


def describe_exit(exit: Exit) -> str:
    if exit.status < 0:
        return f"killed by {_signal_name(-exit.status)}"
    head = f"exit status {exit.status}"
    if exit.status - 128 in list(signal.Signals):  # how shells pass on a death by signal
        head += f" ({_signal_name(exit.status - 128)})"
    raised = [_headline(_last_lines(text.encode())) for text in exit.exceptions]
    causes = [text for text in raised if not _AFTERMATH.search(text)] or raised
    cause = causes[0] if causes else _cause(_last_lines(exit.tail))
    if cause and _AFTERMATH.search(cause) and (fatal := _RANK_SIGNAL.search(exit.tail)):
        cause = f"a rank was killed by {fatal[1].decode()}"
    return f"{head}: {cause}" if cause else head


def _cause(lines: list[str]) -> str | None:
    """The exception that ends the last traceback, or else the last words."""
    # One that follows "Exception ignored in" comes from a finaliser, after the real failure.
    starts = [
        at
        for at, line in enumerate(lines)
        if line.endswith(_TRACEBACK) and not (at and lines[at - 1].startswith("Exception ignored"))
    ]
    named = [line for line in lines[-5:] if _EXCEPTION.match(line)]
    last_words = (named or lines)[-1].strip() if lines else None
    raised = [found for at in starts if (found := _exception_after(lines, at))]
    if not raised:
        return last_words
    text, lines_after = raised[-1]
    # One that is far from the end may well have been handled.
    return text if lines_after < 10 else f"{last_words} (and earlier, {text})"


def _exception_after(lines: list[str], start: int) -> tuple[str, int] | None:
    prefix = lines[start].removesuffix(_TRACEBACK)  # torch adds "[rank0]: "
    after = [x.removeprefix(prefix) for x in lines[start + 1 :] if x.startswith(prefix)]
    for at, line in enumerate(after):
        if not line.startswith(" "):
            return _headline(after[at:]), len(after) - at
    return None


def _headline(lines: list[str]) -> str:
    """Some messages begin with a line break."""
    return " ".join(lines[: 1 + "".join(lines[:1]).endswith(":")])


def _last_lines(tail: bytes) -> list[str]:
    lines = plain_output(tail.decode(errors="replace")).replace("\r\n", "\n").split("\n")
    shown = (line.rpartition("\r")[2].rstrip() for line in lines)
    # A traceback may begin on the line of a progress bar, or of binary output.
    split = (part for line in shown for part in _detach_traceback(line))
    return [line[:_LONGEST_LINE] for line in split if line and line.count("\ufffd") < 3]


def _detach_traceback(line: str) -> list[str]:
    before = line.removesuffix(_TRACEBACK)
    return [line] if before == line or before.endswith("]: ") else [before, _TRACEBACK]


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
