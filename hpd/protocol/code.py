"""A study's code as it was when it was submitted."""

from msgspec import Struct


class Origin(Struct, frozen=True):
    """Small, as it is stored with every change to the study."""

    digest: str  # of the archive
    commit: str | None = None
    dirty: bool | None = None


class Code(Struct, frozen=True):
    origin: Origin
    archive: bytes
    notes: list[str] = []
