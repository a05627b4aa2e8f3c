"""Keeps the runtime: the copy of hpd.trial that trials import.

A copy is named for its content and never changed, so an upgrade leaves running attempts alone, and
none of the daemon's dependencies reach the user's path. New attempts get the current copy.
"""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hpd
from hpd.trial import fsync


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

    def path(self) -> str:
        """Of the current runtime, which is installed if it is missing."""
        path = f"{self._folder}/{self.current}"
        if not _is_copy(path):
            self._install(Path(path))
        return path

    def remove_old(self) -> None:
        """Call this only while no attempt runs. A link to the current runtime takes each copy's
        place, since users may have saved a rerun command that names it."""
        with contextlib.suppress(OSError):
            for old in list(self._folder.iterdir()):
                is_current = self.current in (old.name, old.resolve().name)
                if old.name.startswith("."):
                    shutil.rmtree(old, ignore_errors=True)  # left by an interrupted install
                elif not is_current:
                    self.path()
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


def _is_copy(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _read(path: Path) -> tuple[bytes, int]:
    with open(path, "rb") as file:
        return file.read(), os.fstat(file.fileno()).st_mtime_ns


def _bytecode(source: Path) -> Path:
    return source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
