"""The copy of hpd.trial that trials import.

It is named for its content and never changed, so an upgrade leaves running studies alone, and none
of the daemon's dependencies reach the user's path.
"""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import hpd
from hpd.trial import fsync


class Runtimes:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        package = Path(hpd.__file__).parent
        # Read now: an upgrade may replace these files while this daemon runs.
        self._files = {
            str(path.relative_to(package.parent)): path.read_bytes()
            for path in [package / "__init__.py", *sorted((package / "trial").rglob("*.py"))]
        }
        self._files["sitecustomize.py"] = self._files.pop("hpd/trial/sitecustomize.py")
        self.current = hashlib.sha256(repr(self._files).encode()).hexdigest()[:16]

    def path(self, name: str) -> str:
        """If that copy has been deleted, the current one stands in."""
        if not self.has(name):
            name = self.current
            if not self.has(name):
                self.install(name, self._files)
        return str(self._folder / name)

    def has(self, name: str) -> bool:
        return os.path.isdir(f"{self._folder}/{name}")

    def files(self, name: str) -> dict[str, bytes]:
        root = Path(self.path(name))
        return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.py")}

    def install(self, name: str, files: dict[str, bytes]) -> None:
        if self.has(name):
            return
        self._folder.mkdir(exist_ok=True)
        for unfinished in self._folder.glob(".unfinished-*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".unfinished-") as scratch:
            root = Path(scratch, "new")
            for path, content in files.items():
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                (root / path).write_bytes(content)
            fsync.sync_tree(str(root))
            root.rename(self._folder / name)
        fsync.sync(str(self._folder))
