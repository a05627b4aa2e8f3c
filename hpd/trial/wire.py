"""Every message between the daemon, a template, a shim and a trial, and every entry of a journal.

Trials and shims use these classes, and the shim checks what it receives against their annotations.
The daemon uses the Structs that hpd.protocol.wire_structs makes of them. It also reads the
journals of older shims, so a field that it sees may be added, with a default, but never changed.
"""

# ruff: noqa: RUF012
from __future__ import annotations

from hpd.trial.constants import CLAIMS
from hpd.trial.structs import Message, Objective, Record, Row

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from typing_extensions import TypeAlias

# The shim keeps what a trial sends in these within bounds. See hpd.trial.shim.validation.
Count = int
Cores = float
Name = str
Text = str
Path = str
#: A value, which holds until its series' next report, or a rule for picking one.
Pick: TypeAlias = 'float | Literal["min", "max", "mean", "last"]'


# Between the daemon and a template


class Order(Record, frozen=True):
    """Starts an attempt. It is sent with the listening socket that the shim is to own."""

    title: str
    argv: list[str]
    arguments: int  # how many words at the end of argv are the script's own
    env: dict[bytes, bytes]  # what a template lacks: all for a cold start, ranks' for a script's
    overlay: dict[bytes, bytes]  # the variables of this attempt
    cwd: str
    umask: int
    limits: dict[int, int]
    timeout: float | None
    metrics: list[str]
    log: str
    journal: str
    cold: str | None  # why it starts cold, if it does
    ranks: int = 1
    group: str | None = None  # a folder for the ranks to meet in, be they hpd's or a launcher's
    port_at: int | None = None  # where in argv the group's port goes
    stall_timeout: float | None = None
    stacks: str = ""  # the file for a stalled trial's stacks
    has_cards: bool = False
    folder: str = ""  # the trial's own, which is synced before its end counts
    program: str = ""  # for messages, with no variable filled in
    command: list[str] = []  # `argv` before it was changed to run frozen shell scripts
    shares_ram: bool = False  # with the script that it forks from, which is charged for that
    is_fresh: bool = False  # it must find nothing that the trial's earlier attempts have left


class Ready(Message, frozen=True):
    """The template has done the script's imports, and can be forked."""

    read: list[bytes] = []  # the variables that the imports looked at
    files: dict[bytes, list[int]] = {}  # stamps of the files that they came from
    advice: str | None = None


class Unsafe(Message, frozen=True):
    """A fork would behave differently from a new process."""

    reason: str
    safe: int = 0  # how many imports came before the bad one, if they are worth a template
    read: list[bytes] = []
    files: dict[bytes, list[int]] = {}


# From the daemon to a shim


class Attach(Message, frozen=True):
    """Asks the shim for a byte whenever its journal or log has grown."""


class Stop(Message, frozen=True):
    """Ends all of the attempt's processes."""


class Verdict(Message, frozen=True):
    """The answer to `Asking`. A trial can also be pruned without having asked."""

    is_pruned: bool


class Busy(Message, frozen=True):
    """The attempt is at work on a card, so it has not stalled, however quiet it is."""


class Ended(Record, frozen=True):
    trial: int
    attempt: int
    state: str
    reason: str


class News(Message, frozen=True):
    """All that a script needs to know of its own search. Each replaces the one before."""

    search: int
    serial: int  # of the last `Wanted` that it takes into account
    first: int  # the number of the search's first trial
    made: int
    is_open: bool  # more trials may be made
    ended: list[Ended]  # each is listed until the script has heard of it
    fault: str | None  # why the search cannot go on
    may_return: bool


# The entries of a journal. Most begin as messages from the trial.


class Start(Message, frozen=True):
    at: float
    pid: int  # of the shim, and so of the attempt's session
    cold: str | None


class Origin(Row, frozen=True):
    """Where a report comes from. The reports of one name and origin are a series."""

    claim: Count = CLAIMS["reported"]
    label: Name = ""


class Report(Message, frozen=True):
    step: Count | None
    values: dict[str, float]
    origin: Origin = Origin()
    progress: float | None = None  # how far training has got, if its trainer says
    unit: Name = ""  # of an objective that is a printed time


class Summary(Message, frozen=True):
    """The script says which value stands for each of these series."""

    picks: dict[str, Pick]
    origin: Origin = Origin()
    #: Its weights are now those of the trial's checkpoint, or those of no checkpoint.
    weights: Literal["", "restored", "changed"] = ""
    if_better: bool = False  # than its value so far, since the shim does not know the goal
    is_saved: bool = False  # it has just saved the model that scored them


class Fault(Message, frozen=True):
    """The trial fails, whatever its exit status. After `setup`, every other one would too."""

    cause: Literal["setup", "overruled", "crashed", "diverged"]
    text: Text


class Retract(Message, frozen=True):
    """The earlier values of this name do not count, as it has come by a better route."""

    name: str
    origin: Origin | None = None  # only those of this series


class Checkpoint(Message, frozen=True):
    path: Path
    step: Count | None = None  # None if this only names an earlier one as the trial's
    size: Count = 0  # 0 if it is outside the trial's folder
    resumable: bool = False
    is_ours: bool = False  # hpd made the folder, so nothing else deletes it
    twin: Path | None = None  # the script's own folder, which shares its files
    needed: Path | None = None  # an earlier one that the script will read again
    siblings: list[Path] = []  # what is now beside it
    origin: Origin = Origin()  # the training that it is of
    scores: dict[str, float] | None = None  # of its model, if its trainer knows them
    needs: list[Path] = []  # all that the script may read again, if that is more than `needed`


class Resumed(Message, frozen=True):
    """The attempt goes on from the checkpoint that it was offered."""

    step: Count


class Pausing(Message, frozen=True):
    """The attempt ends at the checkpoint that it has just made."""

    step: Count
    is_round: bool


class Asking(Message, frozen=True):
    """The trial waits at its last report for a `Verdict`."""


class Note(Message, frozen=True):
    """A study shows the first note on each topic."""

    topic: Name
    text: Text


class Usage(Message, frozen=True):
    """New peaks, in bytes."""

    ram: Count | None = None
    torch: Count | None = None  # what its allocator has reserved on one card


class Stage(Message, frozen=True):
    """`training`: a Trainer has begun, and will say when it has evaluated. `exercised`: the trial
    has trained and evaluated, so it has shown what memory it needs. From `resumable` to
    `past resuming`, it will pause if it is asked to."""

    name: Literal["training", "exercised", "resumable", "past resuming"]


class OutOfMemory(Message, frozen=True):
    """A card ran out. The script may have caught the error."""


class Searching(Message, frozen=True):
    """The job's script has reached a search. Unless that runs in place, it waits for its trials."""

    search: Count  # counts its searches
    limit: Count | None  # of trials in this search
    objectives: list[Objective]
    method: str = ""
    continues: bool = False  # the study of the search before
    held: Count = 0  # on each card, as far as the script can tell
    ranks: Count | None = None  # of the script, unless the command is the script itself
    gpus: Count | None = None  # what the call itself asks for
    cpus: Cores | None = None
    at_once: Count | None = None
    policy: str = "{}"  # JSON of a `Policy`
    runs: Literal["forked", "in place"] | None = None  # None if its trials can be neither
    is_fresh: bool = False  # it takes up none of an earlier attempt's trials
    has_earlier_trials: bool = False  # yet the script's storage does, so one may be its best
    why_local: Text | None = None  # why no other node can run the script up to its search
    returns: list[Name] | None = None  # its names for its result, if it gives that no goal


class Wanted(Message, frozen=True):
    """The script wants up to `limit` trials in all."""

    serial: Count
    limit: Count | None
    heard: list[Count]  # trials whose ends the script's study now holds


class Returning(Message, frozen=True):
    """The search is over, and the script wants a lease to go on with."""

    in_place: bool = False  # or rather it goes on there, beginning with the trials that have begun


class Chosen(Message, frozen=True):
    """The parameters that a trial of a script's search has been given so far."""

    params: dict[Name, Any]


class Concluded(Message, frozen=True):
    """How the objective came out, in a trial of a script's search."""

    state: Literal["completed", "pruned", "failed"]
    values: list[float] = []
    reason: Text | None = None
    expected: bool = False  # the script's `catch` names this failure


class InPlace(Message, frozen=True):
    """How far a trial has got that the script runs in its own process."""

    index: Count  # in its search
    at: float
    chosen: Chosen | None = None
    report: Report | None = None
    concluded: Concluded | None = None


class Exit(Message, frozen=True):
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
    unheard: dict[str, str] = {}  # names that were given where they do not count, and why
    seconds: float | None = None  # since `Start`, by a clock that nobody sets
    files: int = 0  # the size of `files` in the trial's folder
    void: str | None = None  # it had another trial's file, and so does not count
    turns: list[str] = []  # the paths at which its study's trials take turns


# From a trial to its shim only. Both run one copy of this code, so these may change freely.


class Question(Message, frozen=True):
    """The trial waits for one byte: 1 for yes, which mostly means that it is to leave, or 0."""

    about: Message


class TrialReport(Report, frozen=True):
    by_trainer: bool = False
    is_judged: bool = False  # the trial can be pruned here
    may_pause: bool = False  # it has sent a `MayPause`, which may be waiting for this report
    logger: Name = ""  # the library that the script has handed it to
    #: The logger's run, such as a writer's folder, if the shim is to tell its runs apart and
    #: compare it with what is printed. An empty one is the latest.
    run: Path | None = None


class Mute(Message, frozen=True):
    """The printed lines that hold this text only show what their library reports."""

    text: Name


class TrialSummary(Summary, frozen=True):
    by_trainer: bool = False


class MayPause(Pausing, frozen=True):
    """The trial has just saved this step, and has cause to pause."""

    is_reported: bool = False  # else the shim works out whether the step's report is yet to come


class Saving(Message, frozen=True):
    """The trial is about to save another checkpoint, though it may be due to pause."""


class OtherRankReport(Message, frozen=True):
    """A rank other than the first has reported under these names."""

    names: list[Name]


class Grouped(Message, frozen=True):
    """The ranks know that they are several, and so may share out the work."""


class Uncaught(Message, frozen=True):
    """An exception is ending this process."""

    text: Text
    is_external: bool


class Fold(Message, frozen=True):
    number: int | None  # None once the loop over folds has ended


class Untrained(Message, frozen=True):
    """This holds from the making of the first optimizer to its first step."""

    holds: bool


class Copied(Message, frozen=True):
    """Training goes on, or the script ends, after it has copied or saved its weights."""

    fingerprints: list[int]
    sites: dict[int, Path | None]  # the places in the script that did so, each with its file


class Loaded(Message, frozen=True):
    """The script has loaded weights into its model."""

    fingerprint: int
    is_unchanged: bool
    copies: list[int]  # the fingerprints of those that it has copied since its last step


class Restored(Message, frozen=True):
    """A library has put back the weights that had these scores."""

    scores: dict[str, float]
    is_saved: bool = False  # and the script has just saved them


class Arrived(Message, frozen=True):
    """The script has taken these parameters."""

    names: list[str]


class Doubt(Message, frozen=True):
    """The parameter has no effect, unless it arrives in time."""

    name: str
    text: Text
    until: Literal["now", "training", "refusal", "end"]  # `refusal`: a parser is exiting over it


class HasTrained(Message, frozen=True):
    """Asks whether the attempt has reported a loss or an objective."""


class Waited(Message, frozen=True):
    """The trial was held up by another one's file, which does not count towards its timeout."""

    seconds: float


class Void(Message, frozen=True):
    """The attempt must not count, and waits to be stopped."""

    why: Text


class Look(Message, frozen=True):
    """Asks the shim to check now that the attempt has shared no file with another trial."""


class Program(Look, frozen=True):
    """The trial is about to start a program that may not be Python."""

    argv: list[str]
    cwd: str
    missing: list[str]  # the paths that the script has just looked for in vain


class Listen(Message, frozen=True):
    """Asks for the next `News`."""


class Returned(Message, frozen=True):
    """The script goes on after its search."""


#: Each message's class, by its `type`.
KINDS: dict[str, Any] = {
    name.lower(): kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Message) and kind is not Message
}
