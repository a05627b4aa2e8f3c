"""A study's code as it was when it was submitted."""

from msgspec import Struct


class Origin(Struct, frozen=True):
    """Identifies a copy. It is small, as it is stored with the study's record."""

    digest: str  # of the archive
    commit: str | None = None
    dirty: bool | None = None


class Code(Struct, frozen=True):
    origin: Origin
    archive: bytes
    notes: list[str] = []
    is_mended: bool = True  # else it differs from the copy before only in files that no trial used


class Change(Struct, frozen=True):
    """A change to something that trials use, and that can't be frozen."""

    path: str
    text: str  # such as "the package torch has changed"
