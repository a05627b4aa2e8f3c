"""One run of a trial. A retry or a resume is a new attempt."""

from typing import Literal

from msgspec import Struct, field

from hpd.model.lease import Lease
from hpd.model.phase import Pruned
from hpd.protocol.wire_structs import Concluded, Fault, Pausing

Outcome = Literal[
    "completed",
    "pruned",
    "paused",
    "failed",
    "timeout",
    "cancelled",
    "interrupted",
    "oom",
    "host_oom",
    "stalled",
]


class ObservedUsage(Struct, omit_defaults=True):
    gpu: int | None = None  # the peak on any one of its cards; None if there is no figure
    ram: int | None = None
    grew_at: float = 0.0
    load: float = 0.0  # per cent of a card's time that it would fill alone
    load_samples: int = 0
    has_trainer: bool = False  # which will say when it has evaluated
    evaluated_at: float | None = None
    measured: int | None = None  # the GPU peak when it was first taken as the trial's need
    is_from_torch: bool = False  # torch's allocator has given a figure
    is_alone: bool = False  # it is uncapped, and no other attempt has joined it
    ran_out: bool = False
    seen_busy_at: float = 0.0  # when its shim was last told that it works on a card
    foreign_peak: int = 0  # the most that others' processes have held on one of its cards


class Divergence(Struct, frozen=True):
    """A loss has stopped being a number, and nothing since has shown the model to be sound."""

    sign: str  # what was seen
    earlier: list[float]  # each series' lowest and highest value until then


class Attempt(Struct, omit_defaults=True):
    number: int
    lease: Lease
    entries_applied: int = 0  # of its journal
    started: float | None = None
    cold_reason: str | None = None
    ended: float | None = None
    status: int | None = None
    outcome: Outcome | None = None
    usage: ObservedUsage = field(default_factory=ObservedUsage)
    strayed_to: list[int] = []  # cards that it used without a lease
    code: str = ""  # the digest of the snapshot that it ran
    inputs_version: int = 0
    changed_inputs: list[str] = []  # those that were not as for the study's first trials
    is_in_place: bool = False  # its study's script runs it, so it has no process or lease
    is_resumable: bool = False
    resumed: bool = False
    pause_reason: str | None = None  # why it has been asked to pause
    # What has decided its result before its exit, if anything has.
    paused: Pausing | None = None
    pruned: Pruned | None = None
    concluded: Concluded | None = None
    diverged: Divergence | None = None
    fault: Fault | None = None
