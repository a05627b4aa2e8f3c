"""What the daemon says to templates and shims, and what shims write in their journals.

The other side is hpd.trial, which handles these as dicts. A study keeps the copy of hpd.trial that
it was submitted with, so a field may be added here, with a default, but never changed.
"""

from typing import Any, Literal

from msgspec import Struct

from hpd.protocol.spec import EarlyTerminate, Objective, Pbt
from hpd.trial.constants import CLAIMS


class _Tagged(Struct, tag=str.lower, frozen=True):
    pass


class Order(Struct, frozen=True):
    """Sent with the listening socket that the shim is to own."""

    title: str
    argv: list[str]
    arguments: int  # how many words at the end of argv are the script's own
    env: dict[bytes, bytes]  # for a cold start: what a template would have had
    overlay: dict[bytes, bytes]  # the variables of this attempt
    cwd: str
    umask: int
    limits: dict[int, int]
    timeout: float | None
    metrics: list[str]
    log: str
    journal: str
    cold: str | None  # why, if it is
    ranks: int = 1
    group: str | None = None  # a folder for the ranks to meet in, ours or a launcher's
    port_at: int | None = None  # where in argv the group's port goes
    stall_timeout: float | None = None
    stacks: str | None = None  # the file for a stalled trial's stacks
    has_cards: bool = False
    folder: str | None = None  # the trial's own, which is synced before its end counts
    program: str = ""  # for messages, with no variable filled in
    command: list[str] = []  # `argv` before it was changed to run frozen shell scripts
    is_fresh: bool = False  # it must find nothing that the trial's earlier attempts have left


class Ready(_Tagged, frozen=True):
    read: list[bytes] = []  # variables that the imports looked at
    files: dict[bytes, list[int]] = {}  # stamps of what they came from
    advice: str | None = None


class Unsafe(_Tagged, frozen=True):
    reason: str
    safe: int = 0  # how many imports came before the bad one, if they are worth a template
    read: list[bytes] = []
    files: dict[bytes, list[int]] = {}


class Attach(_Tagged, frozen=True):
    """Asks the shim for a byte whenever its journal or log has grown."""


class Stop(_Tagged, frozen=True):
    pass


class Verdict(_Tagged, frozen=True):
    """The answer to `Asking`. A trial can also be pruned without having asked."""

    is_pruned: bool


class Busy(_Tagged, frozen=True):
    """The attempt is at work on a card, however quiet it is otherwise."""


class Disclose(_Tagged, frozen=True):
    """Asks, on a line of its own, for what is `Withheld`."""


class Withheld(Struct, frozen=True):
    """The fields of the latest `Searching` that may hold tokens, and so stay out of the journal."""

    argv: list[str]
    env: dict[bytes, bytes]


class Ended(Struct, frozen=True):
    trial: int
    attempt: int
    state: str
    reason: str


class News(_Tagged, frozen=True):
    """All that a driver needs to know of its search. Each replaces the one before."""

    search: int
    serial: int  # of the last `Wanted` that it takes into account
    first: int  # the number of the search's first trial
    made: int
    is_open: bool  # more may be made
    ended: list[Ended]  # until the driver has heard of them
    fault: str | None  # why the search cannot go on
    may_return: bool


class Start(_Tagged, frozen=True):
    at: float
    pid: int  # of the shim, and so of the attempt's session
    cold: str | None


class Origin(Struct, frozen=True, array_like=True):
    """Where a report comes from. The reports of one name and origin are a series."""

    claim: int = CLAIMS["reported"]
    label: str = ""


class Report(_Tagged, frozen=True):
    step: int | None
    values: dict[str, float]
    origin: Origin = Origin()
    progress: float | None = None  # how far training has got, if its trainer says
    unit: str = ""  # of an objective that is a printed time


#: A value, which holds until its series' next report, or a rule for picking one.
Pick = float | Literal["min", "max", "mean", "last"]


class Summary(_Tagged, frozen=True):
    """The script says which value stands for each of these series."""

    picks: dict[str, Pick]
    origin: Origin = Origin()
    #: Its weights are now those of the trial's checkpoint, or those of no checkpoint.
    weights: Literal["", "restored", "changed"] = ""
    if_better: bool = False  # than its value so far. The shim does not know the goal


class Fault(_Tagged, frozen=True):
    """The trial fails, whatever its exit status. After `setup`, every other one would too."""

    cause: Literal["setup", "overruled", "crashed", "diverged"]
    text: str


class Retract(_Tagged, frozen=True):
    """The earlier values of this name were only printed, and no longer count."""

    name: str


class Checkpoint(_Tagged, frozen=True):
    path: str
    step: int | None = None  # None if this only names an earlier one as the trial's
    size: int = 0  # 0 if it is outside the trial's folder
    resumable: bool = False
    is_ours: bool = False  # hpd made the folder, so nothing else deletes it
    twin: str | None = None  # the script's own folder, which shares its files
    needed: str | None = None  # an earlier one that the script will read again
    siblings: list[str] = []  # what is now beside it
    origin: Origin = Origin()  # the training that it is of


class Resumed(_Tagged, frozen=True):
    """The attempt goes on from the checkpoint that it was offered."""

    step: int


class Pausing(_Tagged, frozen=True):
    """The attempt ends at the checkpoint that it has just made."""

    step: int
    is_round: bool


class Asking(_Tagged, frozen=True):
    """The trial waits at its last report for a `Verdict`."""


class Note(_Tagged, frozen=True):
    """A study shows the first note on each topic."""

    topic: str
    text: str


class Usage(_Tagged, frozen=True):
    """New peaks, in bytes."""

    ram: int | None = None
    torch: int | None = None  # what its allocator has reserved on one card


class Stage(_Tagged, frozen=True):
    """`training`: a Trainer has begun, and will say when it has evaluated. `exercised`: the trial
    has trained and evaluated, so it has shown what memory it needs. From `resumable` to
    `past resuming`, it will pause if it is asked to."""

    name: Literal["training", "exercised", "resumable", "past resuming"]


class OutOfMemory(_Tagged, frozen=True):
    """A card ran out. The script may have caught the error."""


class Policy(Struct, frozen=True):
    """What a Ray scheduler comes to."""

    early_terminate: EarlyTerminate | None = None
    pbt: Pbt | None = None
    judged_by: Objective | None = None


class Searching(_Tagged, frozen=True):
    """The job's script has reached a search, and waits while trials run."""

    search: int  # counts its searches
    limit: int | None  # of trials in this search
    objectives: list[Objective]
    method: str = ""
    continues: bool = False  # the study of the search before
    held: int = 0  # on each card, as far as the script can tell
    is_command: bool = True  # else the command started the process that searches, which is this:
    argv: list[str] = []
    cwd: str = ""
    env: dict[bytes, bytes] = {}  # this and `argv` are `Withheld`
    ranks: int = 1
    gpus: int | None = None  # what the call itself asks for
    cpus: float | None = None
    at_once: int | None = None
    policy: str = "{}"  # JSON of a `Policy`


class Wanted(_Tagged, frozen=True):
    serial: int
    limit: int | None
    heard: list[int]  # trials whose ends the script's study now holds


class Returning(_Tagged, frozen=True):
    """The search is over, and the script wants a lease to go on with."""


class Chosen(_Tagged, frozen=True):
    """The parameters that a driver's trial has been given so far."""

    params: dict[str, Any]


class Concluded(_Tagged, frozen=True):
    """How the objective of a driver's trial came out."""

    state: Literal["completed", "pruned", "failed"]
    values: list[float] = []
    reason: str | None = None
    expected: bool = False  # the script's `catch` names this failure


class Exit(_Tagged, frozen=True):
    """Written once the last descendant is gone."""

    at: float
    status: int  # negative for a signal; of the first rank that failed
    stopped_for: Literal["request", "timeout", "signal", "stall"] | None
    tail: bytes
    exceptions: list[str] = []  # uncaught ones that ended Python processes just then, best first
    stall: str | None = None  # what was seen
    oom_killed: bool = False  # the kernel killed a process for lack of RAM just before
    is_external: bool = False  # its exception came from the network or a disk
    is_duplicated: bool = False  # each of its ranks did the whole job alone
    unheard: dict[str, str] = {}  # objectives that were given where they do not count, and why
    seconds: float | None = None  # since `Start`, by a clock that nobody sets
    files: int = 0  # the size of `files` in the trial's folder
    void: str | None = None  # it had another trial's file, and so does not count
    turns: list[str] = []  # the paths at which its study's trials take turns


OfDriver = Searching | Wanted | Returning
Entry = (
    Start
    | Report
    | Summary
    | Fault
    | Retract
    | Checkpoint
    | Note
    | Usage
    | Stage
    | OutOfMemory
    | Exit
    | OfDriver
    | Chosen
    | Concluded
    | Resumed
    | Pausing
    | Asking
)
