"""The scheduler's state: the machines, and only those studies and trials that are not over."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from hpd.model.lease import Lease, Share
from hpd.model.node_account import Account, NodeCapacity, Reservation
from hpd.model.queue import Demand, Queue
from hpd.model.study import Outbox, Study
from hpd.model.trial import Trial
from hpd.protocol.hardware import AttemptId, Machine


class UnfreedShare(Struct):
    """A share whose attempt has ended, but whose memory has not yet been seen to be free."""

    node: str
    attempt: AttemptId
    label: str
    share: Share
    since: float
    is_read: bool = False  # the card has been read since, so its figures can be trusted again


class ForeignActivity(Struct):
    """Someone else's stretch of computing on a card."""

    began: float
    last: float


class State:
    def __init__(self, studies: Iterable[Study] = (), drains: int = 0) -> None:
        self.studies = {study.id: study for study in studies}
        self.machines: dict[str, Machine] = {}
        self.unfreed: list[UnfreedShare] = []
        self.foreign_activity: dict[tuple[str, str], ForeignActivity] = {}  # by node and UUID
        self.last_leased: dict[tuple[str, str], float] = {}  # likewise
        self.traceable_nodes: set[str] = set()  # where NVML's figures name our processes
        self.reservation: Reservation | None = None
        self.watched_since: float | None = None  # when the cards were first read
        self.disk_full_at: dict[str, float] = {}  # by node, when it last was
        self.drains = drains  # how many clients are waiting for all trials to end
        self.turns = 0
        self.outbox = Outbox()

        # The rest is derived, to spare work. tests/support/invariants.py checks it.
        #: The studies that the next round looks at one by one. `run_queue` has grouped the others.
        self.unqueued = dict(self.studies)
        self.queues: dict[Demand, Queue] = {}
        self.accounts: dict[str, Account] = {}  # of the nodes where nothing has changed since
        self.card_sizes: dict[str, dict[str, int]] = {}  # by node and UUID
        self.capacities: dict[str, NodeCapacity] = {}
        #: By node, and then by study and trial. With no trial, room is held for a sampler.
        self.holders: dict[str, dict[tuple[int, int | None], tuple[Study, Trial | None]]]
        self.holders = defaultdict(dict)
        for study in self.studies.values():
            study.outbox = self.outbox
            for trial in study.running.values():
                self.holders[trial.attempt.lease.node][study.id, trial.number] = study, trial

    def leases(self, node: str | None = None) -> Iterator[tuple[Study, Trial | None, Lease]]:
        """On one node, or on all."""
        for holders in self.holders.values() if node is None else [self.holders[node]]:
            for study, trial in holders.values():
                lease = trial.attempt.lease if trial else study.sampling
                assert lease is not None
                yield study, trial, lease

    def running(self, node: str | None = None) -> list[tuple[Study, Trial]]:
        return [(study, trial) for study, trial, _ in self.leases(node) if trial]

    def running_trial(self, attempt: AttemptId) -> tuple[Study, Trial] | None:
        """None for a late message about an attempt that is over."""
        study = self.studies.get(attempt.study)
        trial = study.running.get(attempt.trial) if study else None
        return (study, trial) if study and trial and trial.attempt_id == attempt else None
