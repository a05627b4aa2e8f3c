"""Everything that can happen to the scheduler."""

from typing import Any

from msgspec import Struct

from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.attempts import Entry, Note
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.snapshot import Change, Origin

# From nodes.


class Seen(Struct, frozen=True, tag=True):
    machine: Machine
    asked_at: float  # the cards were read no earlier than this


class Journaled(Struct, frozen=True, tag=True):
    attempt: AttemptId
    number: int  # the entry's place in the journal
    entry: Entry


class Noted(Struct, frozen=True, tag=True):
    study: int
    note: Note


class InputsChanged(Struct, frozen=True, tag=True):
    """So the attempt was not started."""

    attempt: AttemptId
    changes: list[Change]


class Lost(Struct, frozen=True, tag=True):
    """The attempt is gone, and left no exit record."""

    attempt: AttemptId
    why: str
    blameless: bool  # it went while no daemon was there, or before it began


# From the daemon.


class NodeExpected(Struct, frozen=True):
    """A node of a cluster, which has yet to join."""

    machine: Machine


class NodeAttached(Struct, frozen=True):
    """Its attempts have been adopted, and may have missed what they were last told."""

    node: str


class Suggested(Struct, frozen=True):
    study: int
    params: dict[str, Any]
    trial_memo: bytes = b""
    study_memo: bytes = b""


class SamplerFailed(Struct, frozen=True):
    study: int
    error: str


class FilesPlaced(Struct, frozen=True):
    study: int


class Discarded(Struct, frozen=True):
    study: int
    paths: list[str]


class Allotted(Struct, frozen=True):
    """What other studies mean for its disk budget."""

    study: int
    allowance: int | None
    lent: list[str]


class ClockSet(Struct, frozen=True):
    step: float  # seconds by which the wall clock has jumped forward


# From people. A study that is over comes from the store.


class Submitted(Struct, frozen=True):
    study: Study  # as `hpd.sources.registry.new_study` made it


class CancelAsked(Struct, frozen=True):
    study: Study
    trial: int | None


class RetryAsked(Struct, frozen=True):
    study: Study
    trials: list[Trial]
    whole: bool  # also go on with the search
    code: Origin | None = None  # to replace the study's snapshot
    is_mended: bool = True  # that differs in what trials have used


class ExtendAsked(Struct, frozen=True):
    study: Study
    trials: int


class PauseAsked(Struct, frozen=True):
    study: Study


class ResumeAsked(Struct, frozen=True):
    study: Study
    max_size: int | None


class PriorityAsked(Struct, frozen=True):
    study: Study
    priority: int


class OnEndRan(Struct, frozen=True):
    study: Study
    fault: str | None


class DrainAsked(Struct, frozen=True):
    begins: bool  # else it is called off


Command = (
    Submitted
    | CancelAsked
    | RetryAsked
    | ExtendAsked
    | PauseAsked
    | ResumeAsked
    | PriorityAsked
    | OnEndRan
)
AboutAttempt = Journaled | InputsChanged | Lost
AboutStudy = Noted | Suggested | SamplerFailed | FilesPlaced | Discarded | Allotted
AboutNode = Seen | NodeExpected | NodeAttached
Event = Command | AboutAttempt | AboutStudy | AboutNode | ClockSet | DrainAsked
