"""What the daemon and a station say to each other. Both run the same version of hpd."""

from msgspec import Raw, Struct

from hpd.agent.job import Job
from hpd.protocol.attempts import Entry, News, Note
from hpd.protocol.daemon_options import Options
from hpd.protocol.machine import AttemptId, Machine
from hpd.protocol.snapshot import Change


class _Tagged(Struct, tag=True, frozen=True):
    pass


class Hello(Struct, frozen=True):
    """The daemon's first frame. `version` never changes its place, so a mismatch can be told."""

    version: str
    terms: Raw


class Terms(Struct, frozen=True):
    name: str
    home: str
    owner: str  # the mark of the daemon's folder of studies
    proof: str  # a file that no copy of that folder has
    options: Options
    patience: float
    # These are filled in as it is sent.
    attempts: list[AttemptId] = []  # to adopt
    studies: list[int] = []  # that are not over
    now: float = 0.0


class Tick(_Tagged, frozen=True):
    """Shows that the sender is there, and what its clock says."""

    now: float


class Begin(_Tagged, frozen=True):
    job: Job
    code: str | None  # where its frozen code belongs
    needs: list[bytes]  # files that the user is to provide
    bare: list[bytes]  # folders to make, if they are missing
    folders: list[str]  # to get from the daemon first
    driver_place: str | None  # the mark of its driver's folder, if that runs on another node


class Halt(_Tagged, frozen=True):
    attempt: AttemptId


class Pause(_Tagged, frozen=True):
    attempt: AttemptId
    is_asked: bool


class Judge(_Tagged, frozen=True):
    attempt: AttemptId
    is_pruned: bool


class Vouch(_Tagged, frozen=True):
    attempt: AttemptId


class Inform(_Tagged, frozen=True):
    attempt: AttemptId
    news: News


class Release(_Tagged, frozen=True):
    attempt: AttemptId
    held_cards: bool


class Discard(_Tagged, frozen=True):
    study: int
    paths: list[str]


class Forget(_Tagged, frozen=True):
    study: int


Command = Begin | Halt | Pause | Judge | Vouch | Inform | Release | Discard | Forget


class Welcome(_Tagged, frozen=True):
    place: str  # the mark of the station's folder of studies


class Saw(_Tagged, frozen=True):
    machine: Machine
    asked_at: float  # like every time that a station tells, by the daemon's clock


class Entered(_Tagged, frozen=True):
    attempt: AttemptId
    number: int
    entry: Entry


class Gone(_Tagged, frozen=True):
    attempt: AttemptId
    why: str
    blameless: bool


class Printed(_Tagged, frozen=True):
    attempt: AttemptId


class Remarked(_Tagged, frozen=True):
    study: int
    note: Note


class Changed(_Tagged, frozen=True):
    attempt: AttemptId
    changes: list[Change]


class Logged(_Tagged, frozen=True):
    level: int
    text: str


Tidings = Welcome | Saw | Entered | Gone | Printed | Remarked | Changed | Logged


class Dial(_Tagged, frozen=True):
    """A trial wants a line to its driver."""

    line: int
    attempt: AttemptId


class Said(_Tagged, frozen=True):
    line: int
    data: bytes  # none once it has hung up


class ListFiles(_Tagged, frozen=True):
    folder: bytes
    after: bytes


class Piece(Struct, frozen=True, array_like=True):
    path: bytes
    inode: int
    offset: int
    size: int


class ReadFiles(_Tagged, frozen=True):
    pieces: list[Piece]


class ReadLog(_Tagged, frozen=True):
    attempt: AttemptId
    offset: int


class GetCode(_Tagged, frozen=True):
    study: int


class GetRuntime(_Tagged, frozen=True):
    name: str


class CheckFiles(_Tagged, frozen=True):
    """If one is missing, the station takes no more of the study's trials, and says why."""

    study: int
    paths: list[bytes]
    error: str  # that names them


class ListData(_Tagged, frozen=True):
    """The fingerprints of what the study's trials have read there."""

    study: int
    inputs: int  # which state of them


class RejectData(_Tagged, frozen=True):
    """As `CheckFiles`, for a file that has other contents on the daemon's machine."""

    study: int
    path: bytes


class CollectOutputs(_Tagged, frozen=True):
    attempt: AttemptId


Question = (
    ListFiles
    | ReadFiles
    | ReadLog
    | GetCode
    | GetRuntime
    | CheckFiles
    | ListData
    | RejectData
    | CollectOutputs
)


class Ask(_Tagged, frozen=True):
    number: int
    question: Question


class Reply(_Tagged, frozen=True):
    number: int
    value: Raw
    error: str | None = None


Message = Command | Tidings | Dial | Said


class Offer(Struct, frozen=True):
    """From the bridge. Unless it tells of a `fault`, it comes with a line to a new station."""

    ray_id: str = ""  # none for the cluster as a whole, of which the bridge tells first
    host: str = ""
    address: str = ""
    cpus: int = 0
    is_own: bool = False
    fault: str | None = None
    alive: list[str] = []  # all of Ray's nodes
