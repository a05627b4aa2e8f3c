"""Tells which files are a trial's data, where its calls of `open` would mislead."""

from __future__ import annotations

import os

from hpd.trial.patching import around
from hpd.trial.snapshot import inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: SQLite's codes for READ, SELECT, TRANSACTION, FUNCTION and RECURSIVE, and that for PRAGMA.
_READ_ACTIONS, _PRAGMA = (20, 21, 22, 31, 33), 19


def watch_datasets(data_files: Any) -> None:
    """With a warm cache, `load_dataset` opens none of its files."""

    @around(data_files, "resolve_pattern")
    def resolve_pattern(original: Any, *arguments: Any, **named: Any) -> Any:
        found = original(*arguments, **named)
        for path in found:
            if path.startswith("/"):
                inputs.reading(os.path.normpath(path))
        return found


def watch_copies(shutil: Any) -> None:
    @around(shutil, "copytree")
    def copytree(original: Any, src: Any, *rest: Any, **named: Any) -> Any:
        folder = os.path.abspath(os.fsdecode(src))
        return inputs.copying(folder, lambda: original(src, *rest, **named))


def watch_sqlite(sqlite3: Any) -> None:
    """A database is opened for writing, but only its statements show whether it is written."""

    @around(sqlite3, "connect")
    def connect(original: Any, database: Any, *rest: Any, **named: Any) -> Any:
        name = os.fsdecode(database)
        if name.startswith("file:"):
            name = name[len("file:") :].partition("?")[0]
        path = os.path.abspath(name).replace("//", "/")
        if name != os.fsdecode(database) and "mode=ro" in os.fsdecode(database):
            inputs.reading(path)
            return original(database, *rest, **named)
        # A callback can deadlock a connection that threads share.
        is_shared = not (rest[3] if rest[3:] else named.get("check_same_thread", True))
        if is_shared or not os.path.isfile(path):
            return original(database, *rest, **named)

        def authorize(action: int, what: Any, value: Any, schema: Any, _: Any) -> int:
            is_setting = action == _PRAGMA and what not in ("journal_mode", "user_version")
            if not (action in _READ_ACTIONS or is_setting or schema == "temp"):
                inputs.writing(path)
            return 0

        connection = inputs.without_writing(path, lambda: original(database, *rest, **named))
        inputs.reading(path)
        connection.set_authorizer(authorize)
        return connection

    sqlite3.dbapi2.connect = connect
