"""What the daemon and an agent send each other, beside the scheduler's own events and actions.

Both run the same version of hpd, so anything but `Hello` may change.
"""

from msgspec import Raw, Struct

from hpd.agent.attempt_spec import Job
from hpd.agent.interface import AgentAction, AgentEvent
from hpd.protocol.daemon_options import Options
from hpd.protocol.hardware import AttemptId


class _Tagged(Struct, tag=True, frozen=True):
    pass


class Hello(Struct, frozen=True):
    """The daemon's first frame. Any version can read it, and so can report a mismatch."""

    version: str
    setup: Raw


class Setup(Struct, frozen=True):
    node: str
    home: str
    folder_id: str  # of the daemon's folder of studies
    proof: str  # a file that no copy of that folder has
    runtime: str  # the daemon's current one
    options: Options
    timeout: float  # seconds of silence after which the link counts as broken
    # These are filled in as it is sent.
    attempts: list[AttemptId] = []  # to adopt
    studies: list[int] = []  # that are not over
    now: float = 0.0


class Heartbeat(_Tagged, frozen=True):
    now: float  # by the sender's clock


class StartAttempt(_Tagged, frozen=True):
    job: Job
    required: list[bytes]  # paths that the user must have put on the node
    empty_folders: list[bytes]  # to make, if they are missing
    folders_to_pull: list[str]
    script_folder_id: str | None  # of the node that runs its script, if that is another one


class Welcome(_Tagged, frozen=True):
    folder_id: str  # of the node's folder of studies


class NewOutput(_Tagged, frozen=True):
    attempt: AttemptId


class LogLine(_Tagged, frozen=True):
    level: int
    text: str


class RelayOpen(_Tagged, frozen=True):
    """A trial has connected to the socket that stands in for its script."""

    connection: int
    attempt: AttemptId


class RelayData(_Tagged, frozen=True):
    connection: int
    data: bytes  # empty once the sender has hung up


ToAgent = AgentAction | StartAttempt
ToDaemon = AgentEvent | Welcome | NewOutput | LogLine
Message = ToAgent | ToDaemon | RelayOpen | RelayData


class ListFiles(_Tagged, frozen=True):
    folder: bytes
    after: bytes  # the last name of the page before


class Chunk(Struct, frozen=True, array_like=True):
    path: bytes
    inode: int
    offset: int
    size: int


class ReadFiles(_Tagged, frozen=True):
    chunks: list[Chunk]


class ReadLog(_Tagged, frozen=True):
    attempt: AttemptId
    offset: int


class GetCode(_Tagged, frozen=True):
    study: int


class CheckFiles(_Tagged, frozen=True):
    """If one is missing, the node takes no more of the study's trials, and the answer says why."""

    study: int
    paths: list[bytes]
    error: str  # that names them


class ListData(_Tagged, frozen=True):
    """Asks for the fingerprints of the data that the study's trials have read on the node."""

    study: int
    inputs: int  # as in `Job`


class RejectData(_Tagged, frozen=True):
    """As `CheckFiles`, for a file that has other contents on the daemon's machine."""

    study: int
    path: bytes


class CollectOutputs(_Tagged, frozen=True):
    attempt: AttemptId


Question = (
    ListFiles | ReadFiles | ReadLog | GetCode | CheckFiles | ListData | RejectData | CollectOutputs
)


class Ask(_Tagged, frozen=True):
    number: int
    question: Question


class Reply(_Tagged, frozen=True):
    number: int
    value: Raw
    error: str | None = None


class Offer(Struct, frozen=True):
    """The Ray bridge sends this with a socket that leads to a new agent, or else with a `fault`."""

    ray_id: str = ""  # empty in the bridge's reports on the cluster as a whole
    host: str = ""
    address: str = ""
    cpus: int = 0
    is_own: bool = False  # the daemon runs on this node
    fault: str | None = None
    alive: list[str] = []  # the ids of all of Ray's nodes
