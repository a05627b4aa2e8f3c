"""What the scheduler asks for. The daemon commits every `Write` before it performs any `Effect`."""

from typing import Any

from msgspec import Struct

from hpd.model.events import Standing
from hpd.model.records import Lease, Trial
from hpd.protocol.attempts import News, Report
from hpd.protocol.machine import AttemptId
from hpd.scheduler.state import Study


class SaveStudy(Struct, frozen=True):
    study: Study


class SaveSpec(Struct, frozen=True):
    study: Study


class SaveRung(Struct, frozen=True):
    study: Study
    name: str


class DropRungs(Struct, frozen=True):
    study: int


class SaveTrial(Struct, frozen=True):
    trial: Trial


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


class ReplaceReports(Struct, frozen=True):
    """Drops those of the trial's earlier attempts that came after this step, or else all."""

    attempt: AttemptId
    step: int | None


class OweNotice(Struct, frozen=True):
    """Whether the study's `on_end` has yet to be started."""

    study: int
    is_owed: bool


class Decide(Struct, frozen=True):
    study: Study
    standings: list[Standing]
    vacant: int


class PlaceFiles(Struct, frozen=True):
    """Puts the winner's versions at the paths that several trials have written."""

    study: int
    winner: int | None


class Discard(Struct, frozen=True):
    study: int
    paths: list[str]


class AskToPause(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str
    is_asked: bool  # else that is taken back


class Judge(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str
    is_pruned: bool


class Suggest(Struct, frozen=True):
    study: Study
    number: int


class Tell(Struct, frozen=True):
    """The trial's result is news to the sampler."""

    trial: Trial


class Launch(Struct, frozen=True):
    attempt: AttemptId
    study: Study
    params: dict[str, Any]
    lease: Lease
    resume: str | None
    founder: int  # the trial that its line began with
    is_fresh: bool = False


class Stop(Struct, frozen=True, tag=True):
    attempt: AttemptId
    node: str


class Vouch(Struct, frozen=True, tag=True):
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


class Notify(Struct, frozen=True):
    study: int


class Retire(Struct, frozen=True):
    """Whatever is kept in memory for this study can go."""

    study: int


Write = (
    SaveStudy
    | SaveSpec
    | SaveRung
    | DropRungs
    | SaveTrial
    | SaveReport
    | DropReports
    | RenameReports
    | ReplaceReports
    | OweNotice
)
Effect = (
    Suggest
    | Decide
    | Tell
    | Launch
    | Stop
    | AskToPause
    | Judge
    | Vouch
    | Inform
    | Release
    | Discard
    | PlaceFiles
    | Notify
    | Retire
)
Action = Write | Effect
