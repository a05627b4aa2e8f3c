"""What the scheduler asks for. The daemon commits every `Write` before it performs any `Effect`."""

from typing import Any

from msgspec import Struct

from hpd.model.attempt import Attempt
from hpd.model.checkpoint import Outputs
from hpd.model.lease import Lease
from hpd.model.study_record import Borrowed, StudyRecord
from hpd.model.trial import Trial
from hpd.protocol.hardware import AttemptId
from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Busy, News, Report, Verdict


class Write(Struct, frozen=True):
    """The records in it are the live ones, so that a commit writes each once, as it is then."""


class Effect(Struct, frozen=True):
    pass


Action = Write | Effect


class SaveStudy(Write, frozen=True):
    study: int
    record: StudyRecord
    source: Struct
    policy: Struct


class SaveSpec(Write, frozen=True):
    study: int
    spec: StudySpec


class SaveTrial(Write, frozen=True):
    """With its latest attempt alone."""

    trial: Trial


class SaveAttempt(Write, frozen=True):
    """One that a later attempt has followed, and that will not change again."""

    id: AttemptId
    attempt: Attempt


class SaveOutputs(Write, frozen=True):
    study: int
    trial: int
    outputs: Outputs | None  # None deletes them


class SavePolicyTable(Write, frozen=True):
    study: int
    name: str
    table: dict[int, float] | None  # None deletes it


class SaveReport(Write, frozen=True):
    attempt: AttemptId
    number: int
    report: Report


class DropReports(Write, frozen=True):
    attempt: AttemptId
    name: str


class RenameReports(Write, frozen=True):
    """Those of this attempt, and of earlier ones if it has resumed from them."""

    attempt: AttemptId
    old: str
    new: str
    is_resumed: bool


class TruncateReports(Write, frozen=True):
    """Drops the reports of these attempts that came after this step, or else all of them."""

    study: int
    trial: int
    attempts: range
    step: int | None


class SetOnEndOwed(Write, frozen=True):
    """Whether the study's `on_end` has yet to be started."""

    study: int
    is_owed: bool


class Suggest(Effect, frozen=True):
    """Asks a sampler's process for a trial's parameters."""

    study: int
    spec: StudySpec
    number: int
    memo: bytes


class StartSampler(Effect, frozen=True):
    """The study will soon need a sampler's process, which takes a while to import Optuna."""

    study: int
    spec: StudySpec


class TellSampler(Effect, frozen=True):
    """The trial has ended, or is being retried."""

    trial: Trial


class Supervision(Struct, frozen=True):
    """Where a policy has an attempt stop to hear from it."""

    is_judged: bool = False  # at each report of the objective
    interval: int | None = None  # it saves and ends after so many steps


class Launch(Effect, frozen=True):
    attempt: AttemptId
    lease: Lease
    spec: StudySpec
    params: dict[str, Any]
    opened: float  # when the study was last submitted, retried or extended
    supervision: Supervision = Supervision()
    resume: str | None = None
    founder: int = 0  # the trial's earliest ancestor, whose seed it keeps
    is_fresh: bool = False  # it must find none of the trial's progress
    is_one_of_several: bool = False
    may_search: bool = False  # it is part of a search that a script runs, or may begin one
    code: str = ""  # the digest of its snapshot, if it has one
    inputs_version: int = 0  # how often its study has gone on after a change to its inputs
    borrowed: Borrowed | None = None


class ToAttempt(Effect, frozen=True, tag=True):
    attempt: AttemptId
    node: str


class Stop(ToAttempt, frozen=True):
    pass


class AskToPause(ToAttempt, frozen=True):
    is_asked: bool  # else that is taken back


class Send(ToAttempt, frozen=True):
    message: Verdict | Busy | News  # for its shim


class Release(Effect, frozen=True, tag=True):
    """The attempt's end is on record, so its journal can go, and its cards should be read again."""

    attempt: AttemptId
    lease: Lease

    @property
    def node(self) -> str:
        return self.lease.node


class Discard(Effect, frozen=True, tag=True):
    study: int
    paths: list[str]


class PlaceFiles(Effect, frozen=True):
    """Puts the winner's versions at the paths that several trials have written."""

    study: int
    winner: int | None


class RunOnEnd(Effect, frozen=True):
    study: int


class Retire(Effect, frozen=True, tag=True):
    """Whatever is kept in memory for this study can go."""

    study: int
