"""Everything that can happen to the scheduler."""

from typing import Any

from msgspec import Struct

from hpd.model.records import Borrowed, Trial
from hpd.protocol.attempts import Entry, Note
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.snapshot import Change, Origin
from hpd.protocol.spec import StudySpec
from hpd.scheduler.state import Study


class Seen(Struct, frozen=True, tag=True):
    machine: Machine
    asked_at: float  # the cards were read no earlier than this


class Submitted(Struct, frozen=True):
    id: int
    spec: StudySpec  # as `admission.accept` returned it
    notes: list[str] = []
    code: Origin | None = None
    intercepts: bool = False
    max_size: int | None = None  # for its checkpoints, unless the spec says
    borrowed: Borrowed | None = None


class Suggested(Struct, frozen=True):
    study: int
    params: dict[str, Any]
    trial_memo: bytes = b""
    study_memo: bytes = b""


class Standing(Struct, frozen=True):
    """A member at a round."""

    trial: int
    step: int
    cost: float | None  # None if it has not reported since its last round
    params: dict[str, Any]


class Clone(Struct, frozen=True):
    donor: int
    replaces: int | None  # None for the place of a member that failed
    params: dict[str, Any]


class Decided(Struct, frozen=True):
    study: int
    clones: list[Clone]


class FilesPlaced(Struct, frozen=True):
    study: int


class Discarded(Struct, frozen=True):
    study: int
    paths: list[str]


class Allotted(Struct, frozen=True):
    """What other studies mean for its budget."""

    study: int
    allowance: int | None
    lent: list[str]


class SamplerFailed(Struct, frozen=True):
    study: int
    error: str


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


class CancelAsked(Struct, frozen=True):
    study: int
    trial: int | None


class RetryAsked(Struct, frozen=True):
    study: Study  # from the store, if it is over
    trials: list[Trial]
    whole: bool  # also go on with the search
    code: Origin | None = None  # to replace the study's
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


class DrainAsked(Struct, frozen=True):
    begins: bool  # else it is called off


class ClockSet(Struct, frozen=True):
    step: float  # seconds by which the wall clock has jumped forward


Event = (
    Seen
    | Submitted
    | Suggested
    | SamplerFailed
    | Journaled
    | Noted
    | InputsChanged
    | Lost
    | CancelAsked
    | RetryAsked
    | ExtendAsked
    | DrainAsked
    | ClockSet
    | PauseAsked
    | ResumeAsked
    | PriorityAsked
    | Decided
    | Discarded
    | FilesPlaced
    | Allotted
)
