"""What one attempt must be leased, and where. Sizes are bytes."""

from typing import Literal

from msgspec import Struct

MIB = 2**20
#: With less than this, a card cannot even hold a CUDA context.
MIN_GPU_MEMORY = 512 * MIB
ALL_RAM = 2**62

#: `measure` and `alone` take any card to themselves; `largest` takes one of the largest.
Mode = Literal["share", "measure", "alone", "largest"]


class Need(Struct, frozen=True, cache_hash=True):
    gpus: int
    cpus: float
    gpu_memory: int  # on each card
    mode: Mode
    is_gpu_memory_fixed: bool  # the user named it. Else the roomiest card will do, even if smaller
    ram: int | None  # None if nothing is known
    is_ram_fixed: bool
    load: float  # per cent of a card's time
    min_gpu_memory: int = 0  # the user named it, so no retry is leased less
    min_ram: int = 0
    ran_out_with: int = 0  # the memory on a card that it last ran out with
    is_timed: bool = False  # it is leased every core of its node, so no trial runs beside it
    card_indices: tuple[int, ...] = ()  # the cards that it will take, whatever it is leased
    preferred_node: str | None = None  # which has the checkpoint that it goes on from
    excluded_nodes: tuple[tuple[str, str], ...] = ()  # those that lack something, and what
    only_node: tuple[str, str] | None = None  # and why no other will do
    study: int = -1  # only if that has a controller, whose memory is then its own
    ignores_drain: bool = False  # its controller is running, and a drain lets that finish
    pinned_cards: tuple[str, ...] | None = None  # those that a returning controller has open
