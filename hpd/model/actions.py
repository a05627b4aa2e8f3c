"""What the scheduler asks for. The daemon commits every `Write` before it performs any `Effect`."""

from typing import Any

from msgspec import Struct

from hpd.model.attempt import Attempt
from hpd.model.checkpoint import Outputs
from hpd.model.controller import Program
from hpd.model.lease import Lease
from hpd.model.study_record import Borrowed, StudyRecord
from hpd.model.trial import Trial
from hpd.protocol.attempts import News, Report
from hpd.protocol.machine import AttemptId
from hpd.protocol.spec import StudySpec

# The records in these writes are the live ones, so that a commit writes each once, as it is then.


class SaveStudy(Struct, frozen=True):
    study: int
    record: StudyRecord
    source: Struct
    policy: Struct


class SaveSpec(Struct, frozen=True):
    study: int
    spec: StudySpec


class SaveTrial(Struct, frozen=True):
    """With its latest attempt alone."""

    trial: Trial


class SaveAttempt(Struct, frozen=True):
    """One that a later attempt has followed, and that will not change again."""

    id: AttemptId
    attempt: Attempt


class SaveOutputs(Struct, frozen=True):
    study: int
    trial: int
    outputs: Outputs | None  # None deletes them


class SavePolicyTable(Struct, frozen=True):
    study: int
    name: str
    table: dict[int, float] | None  # None deletes it


class SaveReport(Struct, frozen=True):
    attempt: AttemptId
    number: int
    report: Report


class DropReports(Struct, frozen=True):
    attempt: AttemptId
    name: str


class RenameReports(Struct, frozen=True):
    """Those of this attempt, and of earlier ones if it has resumed from them."""

    attempt: AttemptId
    old: str
    new: str
    is_resumed: bool


class TruncateReports(Struct, frozen=True):
    """Drops the reports of these attempts that came after this step, or else all of them."""

    study: int
    trial: int
    attempts: range
    step: int | None


class SetOnEndOwed(Struct, frozen=True):
    """Whether the study's `on_end` has yet to be started."""

    study: int
    is_owed: bool


class Suggest(Struct, frozen=True):
    """Asks a sampler's process for a trial's parameters."""

    study: int
    spec: StudySpec
    number: int
    memo: bytes


class StartSampler(Struct, frozen=True):
    """The study will soon need a sampler's process, which takes a while to import Optuna."""

    study: int
    spec: StudySpec


class TellSampler(Struct, frozen=True):
    """The trial has ended, or is being retried."""

    trial: Trial


class Supervision(Struct, frozen=True):
    """Where a policy has an attempt stop to hear from it."""

    is_judged: bool = False  # at each report of the objective
    interval: int | None = None  # it saves and ends after so many steps


class Launch(Struct, frozen=True):
    attempt: AttemptId
    lease: Lease
    spec: StudySpec
    params: dict[str, Any]
    supervision: Supervision
    resume: str | None
    founder: int  # the trial's earliest ancestor, whose seed it keeps
    is_fresh: bool  # it must find none of the trial's progress
    is_one_of_several: bool
    may_search: bool  # it is part of a search that a script runs, or may begin one
    program: Program | None
    opened: float
    code: str  # the digest of its snapshot, if it has one
    inputs_version: int
    borrowed: Borrowed | None


class Stop(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str


class AskToPause(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str
    is_asked: bool  # else that is taken back


class Judge(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str
    is_pruned: bool


class MarkBusy(Struct, frozen=True, tag=True):
    """The attempt is at work on a card, or may be, so its shim must not take it for stalled."""

    attempt: AttemptId
    node: str


class Inform(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str
    news: News


class Release(Struct, frozen=True, tag=True):
    """The attempt's end is on record, so its journal can go, and its cards should be read again."""

    attempt: AttemptId
    lease: Lease


class Discard(Struct, frozen=True):
    study: int
    paths: list[str]


class PlaceFiles(Struct, frozen=True):
    """Puts the winner's versions at the paths that several trials have written."""

    study: int
    winner: int | None


class RunOnEnd(Struct, frozen=True):
    study: int


class Retire(Struct, frozen=True):
    """Whatever is kept in memory for this study can go."""

    study: int


Write = (
    SaveStudy
    | SaveSpec
    | SaveTrial
    | SaveAttempt
    | SaveOutputs
    | SavePolicyTable
    | SaveReport
    | DropReports
    | RenameReports
    | TruncateReports
    | SetOnEndOwed
)
Effect = (
    Suggest
    | StartSampler
    | TellSampler
    | Launch
    | Stop
    | AskToPause
    | Judge
    | MarkBusy
    | Inform
    | Release
    | Discard
    | PlaceFiles
    | RunOnEnd
    | Retire
)
Action = Write | Effect
