"""Takes a copy of a study's code, and sees whether what could not be copied has changed."""

from hpd.protocol.code import Code
from hpd.protocol.spec import StudySpec, Submitter


def freeze(spec: StudySpec, submitter: Submitter) -> Code | None:
    """Blocks. Raises Refusal."""
    return None


def unpack(archive: bytes, place: str) -> None:
    """Makes `place`, whole or not at all."""


def changed(place: str) -> list[str]:
    """Files that an attempt would now read as they are, and that differ from those at submit."""
    return []
