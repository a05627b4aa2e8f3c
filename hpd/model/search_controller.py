"""A process that runs a study's search itself, and is not one of its trials."""

from typing import Literal

from msgspec import Struct

from hpd.model.lease import Lease
from hpd.protocol.spec import StudySpec


class Controller(Struct):
    """It gives up its lease while its trials run, and needs one again before it goes on."""

    spec: StudySpec  # its own. The study's is that of its trials
    lease: Lease  # the last that it held
    stage: Literal["outside", "searching", "returning"] = "outside"
    held: int = 0  # memory that it keeps on each card meanwhile, as far as it can tell
    has_fork_point: bool = False  # else no trial can start while it waits
    why_local: str | None = None  # why its trials stay on its node
    behind: int | None = None  # the study whose controller it has made room for
