"""Where a study stands in the run queue, and why it waits. None of this is stored."""

from msgspec import Struct

from hpd.model.need import Need
from hpd.model.reasons import Reason
from hpd.protocol.spec import Resources

#: Lower goes first. The last part is the study's id.
TurnOrder = tuple[int, float, bool, int, int]


class Demand(Struct, frozen=True):
    """All that decides what an ordinary study is granted."""

    needs: tuple[Need, ...]  # of the trials that it would start
    wants_new_trial: bool  # the last of them has yet to be created
    resources: Resources
    may_reserve: bool


class Queue(Struct):
    """Studies with equal demands, which therefore wait for the same reasons."""

    demand: Demand
    turns: list[TurnOrder] = []  # in order
    blocked: Reason | None = None
    reasons: list[Reason] = []  # for each waiting trial in a study's line


class Position(Struct):
    queue: Queue | None = None
    order: TurnOrder | None = None  # its place in that queue
    blocked: Reason | None = None  # this and `reasons` hold while it is in no queue
    reasons: dict[int, Reason] = {}
    last_turn: int = 0  # when its first in line last started, or it was submitted
    passes: int = 0  # how often its first in line has been passed by its later trials
    pool_share: float | None = None  # that it holds. None if that has changed
    set_aside: set[int] = set()  # trials that wait for a card which no trial of ours holds
