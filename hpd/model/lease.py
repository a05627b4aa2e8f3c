"""What an attempt holds on one node: memory on its GPUs, cores and RAM. Sizes are bytes."""

from msgspec import Struct


class Share(Struct, frozen=True):
    """An attempt's part of one card."""

    uuid: str
    index: int
    memory: int
    unexplained: int  # memory in use that no living process accounted for, at the grant
    whole: bool  # no other attempt may join


class Lease(Struct, frozen=True):
    node: str
    cards: tuple[Share, ...]
    cpus: float
    memory: int
