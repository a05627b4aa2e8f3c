"""Describes a node's cores, RAM and cards, as they were last read. Sizes are in bytes."""

from msgspec import Struct

#: The node that the daemon runs on.
LOCAL = "local"
#: How the UUID of a simulated card begins.
SIMULATED = "GPU-simulated-"


class AttemptId(Struct, frozen=True, order=True, array_like=True):
    study: int
    trial: int
    number: int

    def __str__(self) -> str:
        return f"{self.study}.{'job' if self.trial < 0 else self.trial}.{self.number}"


class CardProcess(Struct, frozen=True):
    pid: int
    memory: int | None  # WSL gives none
    alive: bool = False  # False also for a pid from outside our container
    attempt: AttemptId | None = None
    graphics: bool = False
    busy: int | None = None  # per cent, where the driver tells processes apart
    user: str | None = None
    program: str | None = None


class Card(Struct, frozen=True):
    uuid: str
    index: int  # as in nvidia-smi
    name: str
    device: str  # what selects it in CUDA_VISIBLE_DEVICES
    total: int = 0
    reserved: int = 0  # by the driver
    used: int = 0  # by processes
    utilization: int | None = None
    processes: tuple[CardProcess, ...] = ()
    fault: str | None = None
    lost: bool = False  # whatever ran on it is lost too
    disabled: bool = False  # the fault is a setting, which will not pass by itself
    single_process: bool = False  # exclusive compute mode
    unified: bool = False  # its memory is the machine's RAM
    distances: dict[str, int] = {}  # to other cards, by UUID; lower is closer
    simulated: bool = False
    temperature: int | None = None  # Celsius

    @property
    def capacity(self) -> int:
        return self.total - self.reserved


class Cards(Struct, frozen=True):
    cards: tuple[Card, ...] = ()
    absent: str | None = None  # why this machine is CPU-only
    fault: str | None = None  # there is a driver, but it cannot be read


class Hardware(Struct, frozen=True):
    cpus: int
    memory: int
    cards: tuple[int, ...]  # capacities, smallest first


class Machine(Struct, frozen=True):
    node: str
    cpus: int
    memory: int
    gpus: Cards
    available: int  # RAM that is not in use
    share_busy: bool = False  # use cards that other people are computing on
    disk_fault: str | None = None  # why its disk can take no more trials
    away: str | None = None  # why it takes no trials at all, as in "has left"
    unfit: dict[int, str] = {}  # by study, why it can't run its trials, as in "lacks /data"
    expected: Hardware | None = None  # what it had, while it has left but may well come back
    changed: dict[int, int] = {}  # by study, the state of its inputs from which the disk differs

    @property
    def hardware(self) -> Hardware:
        cards = sorted(card.capacity for card in self.gpus.cards if not card.disabled)
        return self.expected or Hardware(self.cpus, self.memory, tuple(cards))
