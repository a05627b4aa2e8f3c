"""What `hpctl top` asks the daemon to show, and the updates that it gets."""

from msgspec import Struct

from hpd.protocol.views import PoolView, StudyView, TrialView

#: How many of a study's newest trials are shown beside its live ones, unless all are asked for.
NEWEST = 80


class Focus(Struct, omit_defaults=True, frozen=True):
    study: int | None = None  # whose trials to show; by default, the first in the list
    everything: bool = False  # all of its trials, and not only the live and the newest


class Slice(Struct):
    """The part of a card's memory that one of our trials holds."""

    label: str
    study: int | None
    trial: int | None
    leased: int
    used: int


class CardUse(Struct):
    slices: list[Slice]
    others: list[str]  # other people's programs


class StudyRow(Struct):
    study: StudyView
    is_paused: bool = False  # also while it is still pausing
    seconds_left: float | None = None
    waits_for: str | None = None  # what keeps its next trial from starting


class TrialRow(Struct):
    key: int  # its number, but -1 for a submitted command that may run its own search
    trial: TrialView
    is_script: bool  # the command does run its own search, so it is not a trial
    metric: str | None
    curve: list[float]  # the latest reports of that metric
    gpu_used: int | None  # now, on the fullest of its cards


class Update(Struct):
    pool: PoolView
    uses: list[CardUse]  # one for each of the pool's cards
    studies: list[StudyRow]  # those that are not over, then the latest that are
    study: int | None
    trials: list[TrialRow]  # the live ones, and others that this connection has not been sent
    to_come: int = 0  # trials that have yet to be sent
    is_first: bool = False  # on its connection, so earlier rows of live trials are out of date
