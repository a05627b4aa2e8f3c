"""Writes a command's output file whole or not at all, and never over someone's work."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import TypeAlias

from msgspec import Struct

from hpd.protocol.errors import Refusal
from hpd.trial.fsync import sync

Path: TypeAlias = str | os.PathLike[str]
_START_BYTES = 2**20  # bytes by which an earlier output is recognised


class Written(Struct):
    """A report or an export that is on disk. This is also the shape of `--json`."""

    id: int
    name: str
    path: str
    format: str
    trials: int
    notes: list[str]  # what was left out or changed on the way
    storage: str | None = None  # the URL that Optuna opens it by


class OutputFile:
    def __init__(self, path: Path, suffixes: Collection[str], remedy: str, force: bool) -> None:
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise Refusal(f"{path!r:.80} is not a file's name. {remedy}")
        self._name, self._force = os.fsdecode(path), force
        self.path = os.path.realpath(os.path.expanduser(self._name))
        self.suffix = os.path.splitext(self._name)[1].lower()
        if os.path.isdir(self.path):
            raise Refusal(f"{self._name!r} is a folder, not a file. {remedy}")
        if self.suffix not in suffixes:
            raise Refusal(f"{self._name!r} is not a kind of file that this writes. {remedy}")

    def refusal(self, cause: str, remedy: str = "Name another file.") -> Refusal:
        return Refusal(f"Cannot write {self._name}: {cause}. {remedy}")

    @contextlib.contextmanager
    def replacing(self, is_earlier_output: Callable[[bytes], bool]) -> Iterator[str]:
        """Yields the path of an empty temporary file, which takes this file's place once filled.

        Without `force`, only an empty file or one whose start passes the test is replaced.
        """
        folder = os.path.dirname(self.path)
        temporary = os.path.join(folder, f".hpctl-{os.urandom(6).hex()}.part")
        try:
            self._check_replaceable(is_earlier_output)
            open(temporary, "x").close()
            if os.path.exists(self.path):
                os.chmod(temporary, os.stat(self.path).st_mode & 0o777 | 0o600)
            yield temporary
            sync(temporary)
            self._check_replaceable(is_earlier_output)  # It may have changed during the writing.
            os.replace(temporary, self.path)
        except FileNotFoundError as error:
            raise self.refusal(str(error.strerror), f"Make the folder {folder} first.") from None
        except OSError as error:
            raise self.refusal(error.strerror or str(error)) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def _check_replaceable(self, is_earlier_output: Callable[[bytes], bool]) -> None:
        if not os.path.exists(self.path):
            return
        if not os.path.isfile(self.path):
            raise self.refusal("it is not a regular file")
        if self._force:
            return
        with open(self.path, "rb") as file:
            start = file.read(_START_BYTES)
        if start and not is_earlier_output(start):
            raise self.refusal(
                "it exists, and may hold other work than an earlier run of this command",
                "Name another file, or replace it with --force (in Python, force=True).",
            )
