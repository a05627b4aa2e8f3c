"""The phases of a trial. Each holds only the data that exists in it."""

from typing import Literal

from msgspec import Struct

StopReason = Literal["cancel", "oom", "lost card", "makes room", "script restarts", "prune"]
Cause = Literal["error", "diverged", "no metric", "overruled", "crashed", "setup", "external"]


class Waiting(Struct, frozen=True, tag="waiting"):
    pass


class Running(Struct, frozen=True, tag="running"):
    stopping: StopReason | None = None


class Paused(Struct, frozen=True, tag="paused"):
    """It has trained as far as its policy allowed, and waits for that to let it go on."""

    step: int


class Completed(Struct, frozen=True, tag="completed"):
    values: list[float]


class Pruned(Struct, frozen=True, tag="pruned"):
    reason: str
    progress: float | None = None  # how far it had trained, if its trainer said


class Failed(Struct, frozen=True, tag="failed"):
    reason: str
    output: str = ""
    own_fault: bool = True  # so the sampler should avoid its parameters
    cause: Cause = "error"


class Cancelled(Struct, frozen=True, tag="cancelled"):
    pass


Live = Waiting | Running | Paused
Phase = Live | Completed | Pruned | Failed | Cancelled
