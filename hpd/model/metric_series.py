"""A summary of an attempt's reports of one metric, from one origin."""

from msgspec import Struct

from hpd.protocol.wire_structs import Origin, Pick


class Series(Struct, omit_defaults=True):
    """`low` and `high` leave out NaN and what a diverged model scored, and are NaN if nothing is
    left."""

    last: float
    low: float
    high: float
    count: int = 0
    total: float = 0.0
    origin: Origin = Origin()
    step: int | None = None  # of the last report
    pick: Pick = "last"  # which value stands for the series
    is_saved: bool = False  # the script has restored the model that scored it, and saved that
