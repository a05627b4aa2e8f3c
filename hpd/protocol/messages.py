"""What clients and the daemon say. A connection carries one request, then answers until `Done`.

A new field with a default, or a new request, keeps the version. Any other change raises it.
"""

from msgspec import Raw, Struct

from hpd.protocol.spec import StudySpec, Submitter
from hpd.protocol.views import BestView, PoolView, StudyView, TrialView, WhyView

VERSION = 1


class Envelope(Struct):
    """Its shape, and that of `Refused`, never change, so a mismatch can always be explained."""

    version: int
    request: Raw


class Message(Struct, tag=True):
    pass


class GetPool(Message):
    pass


class Submit(Message):
    spec: StudySpec
    submitter: Submitter
    notes: list[str] = []
    dry_run: bool = False


class ListStudies(Message):
    pass


class AboutStudy(Message):
    study: str  # an id, or else a name, which means the newest study that has it


class GetStudy(AboutStudy):
    follow: bool = False  # answer again at each change, until the study is over


class ListTrials(AboutStudy):
    pass


class GetBest(AboutStudy):
    pass


class GetWhy(AboutStudy):
    pass


class GetLog(AboutStudy):
    trial: int | None = None
    attempt: int | None = None
    follow: bool = False


class Cancel(AboutStudy):
    """Answered once the processes are gone."""

    trial: int | None = None


class Retry(AboutStudy):
    trial: int | None = None


class Extend(AboutStudy):
    trials: int


class Remove(AboutStudy):
    pass


Request = (
    GetPool
    | Submit
    | ListStudies
    | GetStudy
    | ListTrials
    | GetBest
    | GetWhy
    | GetLog
    | Cancel
    | Retry
    | Extend
    | Remove
)


class Pool(Message):
    pool: PoolView


class Studies(Message):
    studies: list[StudyView]


class Trials(Message):
    trials: list[TrialView]


class Best(Message):
    best: BestView


class Why(Message):
    why: WhyView


class Output(Message):
    data: bytes


class Refused(Message):
    text: str


class Done(Message):
    pass


Answer = Pool | Studies | Trials | Best | Why | Output | Refused | Done
