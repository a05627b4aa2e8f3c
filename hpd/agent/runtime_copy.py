"""Keeps the runtime: the copy of hpd.trial that trials import.

A copy is named for its content and never changed, so an upgrade leaves running attempts alone, and
none of the daemon's dependencies reach the user's path. New attempts get the current copy.

A script that runs its own search is the exception. Its trials rebuild its state from its record,
random generators included, which only the code that wrote the record is sure to do exactly. So the
search's folder pins that runtime until the study is over.
"""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import hpd
from hpd.protocol.home import Home
from hpd.trial import fsync

_PIN = "runtime"
_ON_PATH = re.compile(rb"/runtimes/([0-9a-f]{16})(?::|$)")


class Runtimes:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        package, digest = Path(hpd.__file__).parent, hashlib.sha256()
        # The files are read now, since an upgrade may replace them while this process runs.
        self._files: dict[str, tuple[bytes, int]] = {}  # content and modification time
        for source in [package / "__init__.py", *sorted((package / "trial").rglob("*.py"))]:
            is_hook = source.name == "sitecustomize.py"
            name = Path(source.name) if is_hook else source.relative_to(package.parent)
            self._files[str(name)] = _read(source)
            digest.update(repr((str(name), self._files[str(name)][0])).encode())
            # Bytecode stays valid for a copy that has its source's modification time.
            with contextlib.suppress(OSError):
                self._files[str(_bytecode(name))] = _read(_bytecode(source))
        self.current = digest.hexdigest()[:16]

    def has(self, name: str) -> bool:
        return name == self.current or _is_copy(f"{self._folder}/{name}")

    def path(self, name: str) -> str:
        """Installs the current runtime, if that is meant and it is missing."""
        path = f"{self._folder}/{name}"
        if name == self.current and not _is_copy(path):
            self._install(Path(path))
        return path

    def remove_old(self, home: Home) -> None:
        """Call this only while no attempt runs. A link to the current runtime takes each copy's
        place, since users may have saved a rerun command that names it."""
        with contextlib.suppress(OSError):
            for old in list(self._folder.iterdir()):
                is_current = self.current in (old.name, old.resolve().name)
                if old.name.startswith("."):
                    shutil.rmtree(old, ignore_errors=True)  # left by an interrupted install
                elif not is_current and old.name not in _all_pinned(home):
                    self.path(self.current)
                    with tempfile.TemporaryDirectory(dir=self._folder, prefix=".old-") as scratch:
                        old.rename(f"{scratch}/old")
                        old.symlink_to(self.current)

    def _install(self, path: Path) -> None:
        self._folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".unfinished-") as scratch:
            root = Path(scratch, "new")
            for name, (content, modified) in self._files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)
                os.utime(root / name, ns=(modified, modified))
            fsync.sync_tree(str(root))
            if path.is_symlink():  # as after a downgrade
                path.unlink()
            if not path.exists():  # in a cluster, the daemon and its own node's agent both install
                root.rename(path)
        fsync.sync(str(self._folder))


def pin(search_folder: str, script_env: dict[bytes, bytes]) -> None:
    found = _ON_PATH.search(script_env.get(b"PYTHONPATH", b""))
    if found and found[1].decode() != pinned(search_folder):
        with contextlib.suppress(OSError):
            Path(search_folder, _PIN).write_bytes(found[1])
            fsync.sync(f"{search_folder}/{_PIN}")


def pinned(search_folder: str) -> str | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return Path(search_folder, _PIN).read_text() or None
    return None


def unpin(search_folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{search_folder}/{_PIN}")


def _all_pinned(home: Home) -> set[str]:
    return {path.read_text() for path in Path(home.studies).glob(f"*/search/{_PIN}")}


def _is_copy(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _read(path: Path) -> tuple[bytes, int]:
    with open(path, "rb") as file:
        return file.read(), os.fstat(file.fileno()).st_mtime_ns


def _bytecode(source: Path) -> Path:
    return source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
