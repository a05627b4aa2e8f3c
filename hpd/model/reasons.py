"""Why a trial does not start yet: the resource, the amount, and who holds it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from hpd.protocol.hardware import LOCAL, CardProcess
from hpd.protocol.units import counted, format_size

_MOST_NODES = 4

ObstacleKind = Literal[
    "fault", "computing", "single", "taken", "freeing", "small", "full", "busy", "reserved"
]


class Reason(Struct, frozen=True):
    """Its `str` is what people are told."""


class AtLimit(Reason, frozen=True):
    running: int

    def __str__(self) -> str:
        return f"max_concurrent allows {counted(self.running, 'trial')} at a time"


class TakesTurns(Reason, frozen=True):
    path: str

    def __str__(self) -> str:
        return (
            f"trials take turns at {self.path}, which each of them writes and a program other "
            "than Python uses. To run them side by side, write "
            f"$HPD_TRIAL_DIR/{self.path.rpartition('/')[2]} in its place"
        )


class OnHold(Reason, frozen=True):
    failures: int

    def __str__(self) -> str:
        return f"{self.failures} trials in a row have failed, so no more start unless one completes"


class MetricMissing(Reason, frozen=True):
    failure: str

    def __str__(self) -> str:
        return f"no more trials start until a running one reports the metric; {self.failure}"


class InLine(Reason, frozen=True):
    first: int

    def __str__(self) -> str:
        return f"is in line behind trial {self.first}"


class Obstacle(Struct, frozen=True):
    """What keeps a trial off one card."""

    index: int
    kind: ObstacleKind
    free: int
    ours: tuple[tuple[str, int], ...]
    others: tuple[CardProcess, ...]
    foreign: int
    detail: str | None = None

    def __str__(self) -> str:
        ours = listed(f"{label} ({format_size(memory)})" for label, memory in self.ours)
        working = [process for process in self.others if not process.graphics]
        theirs = listed(map(_process, working if self.kind == "computing" else self.others))
        if self.foreign and not theirs:
            theirs = f"processes that hpd cannot see ({format_size(self.foreign)})"
        held = " and ".join(filter(None, [ours, theirs]))
        text = {
            "fault": f"is unusable: {self.detail}",
            "computing": f"is left to {theirs}, computing on it",
            "single": f"is in exclusive compute mode, and held by {held}",
            "taken": f"is held by {ours}",
            "freeing": "has not yet freed the memory of its last trial",
            "small": "is too small",
            "full": f"has {format_size(self.free)} free, the rest held by {held}",
            "busy": f"is kept busy by {ours}, so sharing it would gain nothing",
            "reserved": f"is reserved for {self.detail}",
        }
        return f"GPU {self.index} {text[self.kind]}"


class NeedsCards(Reason, frozen=True):
    count: int
    memory: int
    mode: str
    obstacles: tuple[Obstacle, ...]

    def __str__(self) -> str:
        cards = counted(self.count, "GPU")
        need = {
            "share": f"{format_size(self.memory)} on {cards}",
            "measure": f"{cards} to itself, until its memory has been measured",
            "alone": f"{cards} to itself",
            "largest": f"{cards} of the largest to itself, having run out of memory",
        }
        return "; ".join([f"needs {need[self.mode]}", *map(str, self.obstacles)])


class NeedsCores(Reason, frozen=True):
    need: float
    free: float
    holders: tuple[tuple[str, float], ...]
    reserved_for: str | None

    def __str__(self) -> str:
        held = listed(f"{label} ({cpus:g})" for label, cpus in self.holders)
        return _short_of(counted(self.need, "core"), f"{self.free:g}", held, self.reserved_for)


class NeedsMachine(Reason, frozen=True):
    holders: tuple[str, ...]
    reserved_for: str | None

    def __str__(self) -> str:
        in_use = f"in use by {listed(self.holders)}"
        held = f"reserved for {self.reserved_for}" if self.reserved_for else in_use
        return f"needs the machine to itself, as its metric is a time or a speed; it is {held}"


class BeingTimed(Reason, frozen=True):
    holder: str

    def __str__(self) -> str:
        return f"{self.holder} has the machine to itself, as its metric is a time or a speed"


class NeedsRam(Reason, frozen=True):
    need: int
    free: int
    holders: tuple[tuple[str, int], ...]
    reserved_for: str | None

    def __str__(self) -> str:
        held = listed(f"{label} ({format_size(ram)})" for label, ram in self.holders)
        held = f"{held} and other programs" if held else "other programs"
        need = f"{format_size(self.need)} of RAM"
        return _short_of(need, format_size(self.free), held, self.reserved_for)


class Closed(Reason, frozen=True):
    """No such trial can start for now, however small it is."""

    why: str

    def __str__(self) -> str:
        return self.why


class NeverFits(Reason, frozen=True):
    """The pool has shrunk, or was unknown, since the study was accepted."""

    objection: str

    def __str__(self) -> str:
        return f"cannot run in the pool as it is now: {self.objection}"


class PassedOver(Reason, frozen=True):
    node: str
    why: str

    def __str__(self) -> str:
        return f"{'this machine' if self.node == LOCAL else f'node {self.node}'} {self.why}"


class OnNodes(Reason, frozen=True):
    reasons: dict[str, Reason]

    def __str__(self) -> str:
        if len(set(map(str, self.reasons.values()))) == 1:
            return str(next(iter(self.reasons.values())))
        ranked = sorted(self.reasons.items(), key=lambda x: (_interest_order(x[1]), x[0]))
        parts = [str(x) if isinstance(x, PassedOver) else f"node {node}: {x}" for node, x in ranked]
        rest = len(parts) - _MOST_NODES
        return ". ".join(parts[:_MOST_NODES] + [f"And so on {counted(rest, 'node')}"] * (rest > 0))


def _interest_order(reason: Reason) -> int:
    """What a person can mend comes first, and a node that has too few cards last."""
    if isinstance(reason, PassedOver | Closed):
        return 0
    return 2 if isinstance(reason, NeedsCards) and not reason.obstacles else 1


def _short_of(need: str, free: str, held: str, reserved_for: str | None) -> str:
    if reserved_for:
        return f"needs {need}; of the {free} free, too much is reserved for {reserved_for}"
    return f"needs {need}, with {free} free" + (f", the rest held by {held}" if held else "")


def _process(process: CardProcess) -> str:
    memory = None if process.memory is None else format_size(process.memory)
    user = process.user and f"user {process.user}"
    about = ", ".join(filter(None, [process.program, user, memory]))
    return f"pid {process.pid}" + (f" ({about})" if about else "")


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
