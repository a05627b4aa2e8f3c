"""Puts a trial's view of the disk behind `open`, `os.stat` and the other functions that take paths.

They are wrapped before anything is imported, in a template too, and pass straight through until the
process is a trial's.
"""

from __future__ import annotations

import _thread
import builtins
import fcntl
import io
import os
import posix
import sys
from stat import S_ISDIR

from hpd.trial.files import locks, paths
from hpd.trial.files.ledger import Ledger, open_for
from hpd.trial.files.reads import View
from hpd.trial.files.scandir import Scan
from hpd.trial.files.unwrapped import link_at, make_way, spelt_as, tell_shim
from hpd.trial.files.writes import Changes, tracked
from hpd.trial.integrations import own_checkpoints
from hpd.trial.snapshot import inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_open = io.open
_READS = frozenset(["r", "rb", "rt", "br", "tr"])
view: View | None = None
writer: Changes | None = None
#: Threads in which hpd itself is at work on the disk.
_bypassing: set[int] = set()


def install() -> None:
    replaced: dict[int, Any] = {}
    function: Any

    def put(original: Any, function: Callable[..., Any], *owners: Any) -> None:
        wrapper = replaced[id(original)] = unbound(function, original, owners[0].__name__)
        for owner in owners:
            setattr(owner, original.__name__, wrapper)
        for features in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            features.update([wrapper] * (original in features))
        os.supports_effective_ids.update([wrapper] * (original in os.supports_effective_ids))

    put(_open, _open_file, io, builtins)
    for name in paths.words("stat lstat readlink chmod chown utime getxattr setxattr listxattr"):
        put(getattr(posix, name), _looking(getattr(posix, name)), os)
    for name in ("remove", "unlink", "rmdir"):
        put(getattr(posix, name), _removing(getattr(posix, name)), os)
    for name in ("rename", "replace"):
        put(getattr(posix, name), _renaming(getattr(posix, name)), os)
    for name in ("link", "symlink"):
        put(getattr(posix, name), _linking(getattr(posix, name)), os)
    for function in (fcntl.flock, fcntl.lockf):
        put(function, locks.noting(function, _shared_path), fcntl)
    put(posix.open, _open_descriptor, os)
    for function in (_access, _truncate, _mkdir, _chdir, _listdir, _scandir, _system):
        put(getattr(posix, function.__name__[1:]), function, os)
    # A .pth file may have imported these already, and they keep some of the functions.
    for module in filter(None, map(sys.modules.get, ("pathlib", "glob", "tarfile", "bz2"))):
        for owner in [module, *(x for x in vars(module).values() if isinstance(x, type))]:
            for name, value in list(vars(owner).items()):
                original = value.__func__ if isinstance(value, staticmethod) else value
                if id(original) in replaced:
                    setattr(owner, name, replaced[id(original)])


def enter_trial() -> None:
    """Once the process has the attempt's variables."""
    global view, writer
    folder = os.environ.get("HPD_TRIAL_DIR", "")
    is_apart = os.environ.get("HPD_REDIRECT_OUTPUT") == "1" and os.path.isdir(folder)
    if "HPD_CHANNEL" in os.environ:
        study, _, number = folder.rpartition("/trials/")
        ledger, ours = open_for(study) if is_apart else None, paths.of_the_home(folder)
    elif is_apart:  # the `rerun` line of `hpctl best`
        ledger, ours, number = Ledger(folder, is_one_run=True), [folder], "0"
    else:
        return
    if ledger:
        ledger.begin(os.getcwd)
        os.register_at_fork(after_in_child=ledger.renew_lock)
    places = paths.Places(ledger.root if ledger else "", ours, os.environ)
    view = View(places, ledger, int(number) if ledger else -1)
    writer = Changes(view) if ledger else None
    if folder and "HPD_CHANNEL" in os.environ:
        own_checkpoints.enter_trial()


class reading_as:
    """In this block, a script that runs a search reads the files of one of its trials."""

    def __init__(self, ledger: Ledger, trial: int) -> None:
        places = paths.Places(ledger.root, paths.of_the_home(ledger.study), os.environ)
        self._view = View(places, ledger, trial, is_guest=True)

    def __enter__(self) -> None:
        global view
        self._own, view = view, self._view

    def __exit__(self, *_: object) -> None:
        global view
        view = self._own


class bypassed:
    """In this block, paths mean what they say."""

    def __enter__(self) -> None:
        self._is_outermost = _thread.get_ident() not in _bypassing
        _bypassing.add(_thread.get_ident())

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            _bypassing.discard(_thread.get_ident())


def begin_training() -> None:
    """What the trial writes from here on is an output."""
    if view:
        view.begin_training()


def begin_objective() -> None:
    """What it writes from here on, the script that runs the search may read."""
    if view and view.ledger:
        view.ledger.add("objective", view.trial)


def current() -> View | None:
    return None if _bypassing and _thread.get_ident() in _bypassing else view


def unbound(function: Callable[..., Any], original: Any, module: str) -> Any:
    """Like a built-in function, it does not become a method in a class, and pickles by name."""
    name = original.__name__
    members = {
        "__call__": staticmethod(function),
        "__wrapped__": staticmethod(original),
        "__doc__": original.__doc__,
        "__module__": module,
        "__reduce__": lambda self: name,
        "__repr__": lambda self: repr(original),
    }
    wrapper = type(name, (), members)()
    wrapper.__name__ = wrapper.__qualname__ = name
    return wrapper


def for_reading(given: Any) -> Any:
    return seen.for_reading(given) if (seen := current()) else given


def _for_writing(given: Any, decide: Callable[[Changes, str], str]) -> Any:
    seen = current()
    path = tracked(seen, given) if seen else None
    if seen is None or writer is None or path is None:
        return given
    found = decide(writer, path)
    if writer.is_named:
        writer.is_named = False
        tell_shim("look", waits=True)
    return seen.spelt(given, path, found)


def for_replacing(given: Any, is_exclusive: bool = False) -> Any:
    if current():
        own_checkpoints.writing(given)
    return _for_writing(given, lambda by, path: by.for_replacing(path, is_exclusive))


def for_updating(given: Any) -> Any:
    return _for_writing(given, Changes.for_updating)


def for_filling(given: Any) -> Any:
    return _for_writing(given, Changes.for_filling)


def for_mode(given: Any, mode: object) -> Any:
    """`mode` is as `open` takes it."""
    text = str(mode)
    if "w" in text or "x" in text:
        return for_replacing(given, is_exclusive="x" in text or "-" in text)
    if "a" in text or "+" in text:
        return _for_writing(given, lambda by, path: by.for_adding(path, "a" in text))
    return for_reading(given)


def _shared_path(place: str) -> str | None:
    ledger = view.ledger if view and "/files/" in place else None
    if view is None or ledger is None:
        return None
    trial = view.trial
    return next((x for x in ledger.member(trial).paths if ledger.place(trial, x) == place), None)


def _as_if_direct(error: OSError, given: Any) -> None:
    """The error names the script's path, and its traceback ends at the script's line."""
    if error.filename is not None and not isinstance(given, int):
        error.filename = os.fspath(given)
    error.__traceback__ = None


def _open_file(file: Any, mode: Any = "r", *rest: Any, **named: Any) -> Any:
    seen = view
    try:
        if seen is None or (_bypassing and not current()) or named.get("opener"):
            return _open(file, mode, *rest, **named)
        if type(mode) is not str or mode not in _READS:
            return _open(for_mode(file, mode), mode, *rest, **named)
        try:
            return _open(seen.for_reading(file), mode, *rest, **named)
        except FileNotFoundError:
            if (other := seen.after_a_miss(file, is_opening=True)) is None:
                raise
        return _open(other, mode, *rest, **named)
    except OSError as error:
        _as_if_direct(error, file)
        raise


def _open_descriptor(path: Any, flags: int, *rest: Any, **named: Any) -> int:
    found, seen = path, current()
    try:
        if seen is None or named.get("dir_fd") is not None:
            pass
        elif flags & (os.O_DIRECTORY | os.O_PATH):
            found = seen.for_looking(path)
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            found = for_replacing(path, is_exclusive=True)
        elif flags & os.O_TRUNC:
            found = for_replacing(path)
        elif flags & (os.O_CREAT | os.O_ACCMODE | os.O_APPEND) == os.O_CREAT | os.O_WRONLY:
            found = _for_writing(path, Changes.for_touching)
        else:
            found = for_updating(path) if flags & os.O_ACCMODE else seen.for_reading(path)
        return posix.open(found, flags, *rest, **named)
    except OSError as error:
        _as_if_direct(error, path)
        raise


def _looking(original: Callable[..., Any]) -> Callable[..., Any]:
    follows = original not in (posix.lstat, posix.readlink)

    def look(path: Any, *rest: Any, **named: Any) -> Any:
        seen = current()
        try:
            if seen is None or named.get("dir_fd") is not None:
                return original(path, *rest, **named)
            is_followed = named.get("follow_symlinks", follows)
            found = seen.for_looking(path, is_followed)
            if original is posix.readlink and (plain := seen.resolve(path)[0]) and link_at(plain):
                inputs.following(plain)
            try:
                status = original(found, *rest, **named)
                if found is path and type(status) is os.stat_result and S_ISDIR(status.st_mode):
                    # Another trial may have made it since the ledger was read, and not filled it.
                    found = seen.for_looking(path, is_followed)
                    return status if found is path else original(found, *rest, **named)
                return status
            except FileNotFoundError:
                if (other := seen.after_a_miss(path, is_opening=False)) is None:
                    raise
            return original(other, *rest, **named)
        except OSError as error:
            _as_if_direct(error, path)
            raise

    return look


def _access(path: Any, *rest: Any, **named: Any) -> bool:
    seen = current() if named.get("dir_fd") is None else None
    if posix.access(seen.for_looking(path) if seen else path, *rest, **named):
        return True
    other = seen.after_a_miss(path, is_opening=False) if seen else None
    return other is not None and posix.access(other, *rest, **named)


def _truncate(path: Any, length: int) -> None:
    if length or isinstance(path, int) or not os.path.exists(path):
        posix.truncate(for_updating(path), length)
    else:
        _open_file(path, "wb").close()


def _chdir(path: Any) -> None:
    """From the real folder, if there is one, relative paths lead where the script expects."""
    seen = current()
    posix.chdir(seen.for_looking(path) if seen and not posix.access(path, os.F_OK) else path)


def _system(command: Any) -> int:
    inputs.running(str(command))
    if writer and isinstance(command, str):
        from hpd.trial.integrations import subprocesses

        command = subprocesses.for_a_shell(command)
    return posix.system(command)


def changing(given: Any, named: dict[str, Any]) -> str | None:
    seen = current()
    has_fd = any(x is not None for name, x in named.items() if name.endswith("dir_fd"))
    return tracked(seen, given) if seen and not has_fd else None


def _mkdir(path: Any, *rest: Any, **named: Any) -> None:
    try:
        if (name := changing(path, named)) and writer:
            writer.make_folder(name, lambda found: posix.mkdir(found, *rest, **named))
        else:
            posix.mkdir(path, *rest, **named)
    except OSError as error:
        _as_if_direct(error, path)
        raise


def _removing(original: Callable[..., None]) -> Callable[..., None]:
    def remove(path: Any, **named: Any) -> None:
        try:
            if (name := changing(path, named)) and writer:
                writer.remove(name, original)
            else:
                original(path, **named)
        except OSError as error:
            _as_if_direct(error, path)
            raise

    return remove


def _renaming(original: Callable[..., None]) -> Callable[..., None]:
    def rename(src: Any, dst: Any, **named: Any) -> None:
        if current():
            own_checkpoints.writing(dst)
        old, new = changing(src, named), changing(dst, named)
        if not writer or not view or not (old or new):
            return original(src, dst, **named)
        view.forget_folders()
        if writer.rename(src, dst, is_the_librarys=not new and paths.is_for_a_library()):
            return None
        import shutil

        if os.path.isdir(src) and not os.path.islink(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            return shutil.rmtree(src)
        shutil.copy2(src, dst, follow_symlinks=False)
        return os.remove(src)

    return rename


def _linking(original: Callable[..., None]) -> Callable[..., None]:
    def link(src: Any, dst: Any, *rest: Any, **named: Any) -> None:
        seen = current()
        if seen is None or writer is None or any(x.endswith("dir_fd") for x in named):
            return original(src, dst, *rest, **named)
        seen.forget_folders()
        path, found = seen.resolve(dst)[1], for_replacing(dst, is_exclusive=True)
        # A link that the view will never follow, as in W&B's folder, must lead to the trial's own.
        is_direct = original is posix.link or (path is None and os.path.isabs(src))
        original(seen.for_looking(src) if is_direct else src, found, *rest, **named)
        if path and seen.ledger and not is_direct and seen.own_place(path):
            seen.ledger.add("link", seen.trial, path)
        return None

    return link


def _listing(path: Any) -> dict[str, str] | None:
    try:
        return seen.listing("." if path is None else path) if (seen := current()) else None
    except OSError as error:
        _as_if_direct(error, path)
        raise


def _listdir(path: Any = None) -> list[Any]:
    names = _listing(path)
    return posix.listdir(path) if names is None else [spelt_as(path or "", x) for x in names]


def _scandir(path: Any = None) -> Any:
    names = _listing(path)
    return posix.scandir(path) if names is None or view is None else Scan(view, path, names)


def move_folder(given: str, is_made: bool = True) -> str:
    """Gives a library's output folder a place in the trial's own. Reads by its old name follow."""
    asked, own = os.path.expanduser(given), os.environ["HPD_TRIAL_DIR"]
    if f"{os.path.realpath(asked)}/".startswith(f"{os.path.realpath(own)}/"):
        return given
    # All the parts are kept, so that two such folders stay apart.
    place = "/".join(x for x in asked.split("/") if x not in ("", ".", ".."))
    make_way(f"{own}/{place}" + "/x" * is_made)
    if view and writer and (path := view.resolve(asked)[1]):
        writer.move_folder(path, place)
    return f"{own}/{place}".rstrip("/")
