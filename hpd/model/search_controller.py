"""A process that runs a study's search itself, and is not one of its trials."""

from typing import Literal

from msgspec import Struct

from hpd.model.lease import Lease
from hpd.protocol.spec import StudySpec


class Program(Struct, frozen=True):
    """Where and how a controller's trials run, if not as the study was submitted."""

    cwd: str
    env: dict[bytes, bytes]

    def __repr__(self) -> str:
        return f"Program(cwd={self.cwd!r})"  # the variables may hold tokens


class Controller(Struct):
    """It gives up its lease while its trials run, and needs one again before it goes on."""

    spec: StudySpec  # its own. The study's is that of its trials
    lease: Lease  # the last that it held
    stage: Literal["outside", "searching", "returning"] = "outside"
    held: int = 0  # memory that it keeps on each card meanwhile, as far as it can tell
    program: Program | None = None
    behind: int | None = None  # the study whose controller it has made room for
