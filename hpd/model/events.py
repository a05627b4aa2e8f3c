"""Everything that can happen to the scheduler."""

from typing import Any

from msgspec import Struct

from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.hardware import AttemptId, Machine
from hpd.protocol.snapshot import Change, Origin
from hpd.protocol.wire_structs import Entry, Note


class AboutAttempt(Struct, frozen=True):
    attempt: AttemptId


class AboutStudy(Struct, frozen=True):
    study: int


class Command(Struct, frozen=True):
    study: Study  # from the store, if it is over


# From nodes.


class Seen(Struct, frozen=True, tag=True):
    machine: Machine
    asked_at: float  # the cards were read no earlier than this


class Journaled(AboutAttempt, frozen=True, tag=True):
    number: int  # the entry's place in the journal
    entry: Entry


class Noted(AboutStudy, frozen=True, tag=True):
    note: Note


class InputsChanged(AboutAttempt, frozen=True, tag=True):
    """So the attempt was not started."""

    changes: list[Change]


class Lost(AboutAttempt, frozen=True, tag=True):
    """The attempt is gone, and left no exit record."""

    why: str
    blameless: bool  # it went while no daemon was there, or before it began
    is_final: bool = False  # its parameters are at fault, so another attempt would fare alike


# From the daemon.


class NodeExpected(Struct, frozen=True):
    """A node of a cluster, which has yet to join."""

    machine: Machine


class NodeAttached(Struct, frozen=True):
    """Its attempts have been adopted, and may have missed what they were last told."""

    node: str


class Suggested(AboutStudy, frozen=True, tag=True):
    params: dict[str, Any]
    trial_memo: bytes = b""
    study_memo: bytes = b""


class SamplerFailed(AboutStudy, frozen=True, tag=True):
    error: str


class FilesPlaced(AboutStudy, frozen=True):
    pass


class Discarded(AboutStudy, frozen=True):
    paths: list[str]


class Allotted(Struct, frozen=True):
    """What other studies mean for the disk budgets of these."""

    by_study: dict[int, tuple[int | None, list[str]]]  # its allowance, and the paths that it lends
    is_loading: bool = False  # no node can be reached yet, so nothing is deleted or paused


class ClockSet(Struct, frozen=True):
    step: float  # seconds by which the wall clock has jumped forward


# From people.


class Submitted(Command, frozen=True):
    """Its study is as `hpd.sources.registry.new_study` made it."""


class CancelAsked(Command, frozen=True):
    trial: int | None


class RetryAsked(Command, frozen=True):
    trials: list[Trial]
    whole: bool  # also go on with the search
    code: Origin | None = None  # to replace the study's snapshot
    is_mended: bool = True  # that differs in what trials have used


class ExtendAsked(Command, frozen=True):
    trials: int


class PauseAsked(Command, frozen=True):
    pass


class ResumeAsked(Command, frozen=True):
    max_size: int | None


class PriorityAsked(Command, frozen=True):
    priority: int


class OnEndRan(Command, frozen=True):
    fault: str | None


class DrainAsked(Struct, frozen=True):
    begins: bool  # else it is called off


AboutNode = Seen | NodeExpected | NodeAttached
Event = Command | AboutAttempt | AboutStudy | AboutNode | Allotted | ClockSet | DrainAsked
