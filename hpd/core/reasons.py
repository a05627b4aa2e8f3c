"""Why a study's next trial does not start yet."""

from msgspec import Struct

from hpd.protocol.units import counted, format_size


class AtLimit(Struct, frozen=True):
    running: int

    def __str__(self) -> str:
        return f"max_concurrent allows {counted(self.running, 'trial')} at a time"


class OnHold(Struct, frozen=True):
    failures: int

    def __str__(self) -> str:
        return f"{self.failures} trials in a row have failed, so no more start unless one completes"


class NeedsCards(Struct, frozen=True):
    need: int
    usable: int
    obstacles: tuple[str, ...]

    def __str__(self) -> str:
        head = f"needs {counted(self.need, 'GPU')}, with {self.usable} available"
        return "; ".join([head, *self.obstacles])


class NeedsCores(Struct, frozen=True):
    need: float
    free: float

    def __str__(self) -> str:
        return f"needs {counted(self.need, 'core')}, with {self.free:g} free"


class NeedsMemory(Struct, frozen=True):
    need: int
    free: int

    def __str__(self) -> str:
        return f"needs {format_size(self.need)} of RAM, with {format_size(self.free)} free"


class CardsUnreadable(Struct, frozen=True):
    fault: str

    def __str__(self) -> str:
        return self.fault


Reason = AtLimit | OnHold | NeedsCards | NeedsCores | NeedsMemory | CardsUnreadable
