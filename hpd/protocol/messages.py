"""Defines requests and answers. A connection carries one request, then answers until `Done`.

A new field with a default, or a new request, keeps the version. Any other change raises it.
Requests travel without their defaults, so an older daemon refuses only what it really can't do.
"""

from msgspec import Raw, Struct

from hpd.protocol import views
from hpd.protocol.spec import StudySpec, Submitter

VERSION = 1


class Envelope(Struct):
    """Its first two fields, and `Refused`, never change, so a mismatch can always be explained."""

    version: int
    request: Raw
    key: bytes = b""  # the same when a request is sent again


class Message(Struct, tag=True):
    pass


class _Request(Message, omit_defaults=True, forbid_unknown_fields=True):
    @property
    def may_take_long(self) -> bool:
        return isinstance(self, Cancel | Remove | Drain | Watch) or getattr(self, "follow", False)


class GetPool(_Request):
    pass


class Drain(_Request):
    """No trial starts while this connection lasts. Answered whenever fewer are running."""

    ends_them: bool = False  # the running trials are stopped, and run again later


class Submit(_Request):
    spec: StudySpec
    submitter: Submitter
    notes: list[str] = []
    dry_run: bool = False
    intercept: bool = False  # it is a job, and a search that its script starts is hpd's to run


class Watch(_Request):
    """Answered at once and then each second, for as long as the connection lasts."""

    focus: views.Focus


class ListStudies(_Request):
    pass


class _FromFolder(_Request, kw_only=True):
    cwd: str | None = None


class AboutStudy(_FromFolder):
    study: str  # an id, or else a name, which first means a study of the project at `cwd`


class LogPlace(Struct, frozen=True):
    trial: int
    attempt: int
    offset: int


class GetStudy(AboutStudy):
    follow: bool = False  # answer again at each change, until the study is over


class ListTrials(AboutStudy):
    pass


class GetSpec(AboutStudy):
    pass


class ListCurves(AboutStudy):
    names: list[str] | None = None  # of metrics; None for all
    trials: list[int] | None = None  # None for all


class GetBest(AboutStudy):
    pass


class GetWhy(AboutStudy):
    pass


class GetLog(AboutStudy):
    trial: int | None = None
    attempt: int | None = None
    follow: bool = False
    resume: LogPlace | None = None


class Cancel(AboutStudy):
    """Answered once the processes are gone."""

    trial: int | None = None


class Retry(AboutStudy):
    trial: int | None = None


class Extend(AboutStudy):
    trials: int


class Pause(AboutStudy):
    """Answered at once. Running trials end at their next checkpoint."""


class Resume(AboutStudy):
    max_size: int | None = None  # a new budget for its checkpoints


class Prioritize(AboutStudy):
    priority: int


class Remove(AboutStudy):
    """Answered once the study's `on_end` has ended, unless that is what asks."""

    found_by: str | None = None  # the name from which the client has the id
    caller: str | None = None  # the client's HPD_STUDY_DIR


Change = Submit | Cancel | Retry | Extend | Pause | Resume | Prioritize | Remove
_Question = GetStudy | GetSpec | ListTrials | ListCurves | GetBest | GetWhy | GetLog
Request = Change | GetPool | Drain | Watch | ListStudies | _Question


class Draining(Message):
    running: int


class Pool(Message):
    pool: views.PoolView


class Studies(Message):
    studies: list[views.StudyView]
    notes: list[str] = []  # from a dry run, or that a name means another project's study


class Trials(Message):
    trials: list[views.TrialView]


class Spec(Message):
    spec: StudySpec


class Curves(Message):
    curves: list[views.Curve]  # a long one comes in several pieces, in order


class Watched(Message):
    update: views.Update


class Best(Message):
    best: views.BestView


class Why(Message):
    why: views.WhyView


class Output(Message):
    data: bytes
    reaches: LogPlace


class Refused(Message):
    text: str


class Done(Message):
    pass


_About = Studies | Trials | Spec | Curves | Best | Why | Output
Answer = Pool | Draining | Watched | _About | Refused | Done
