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

from hpd.trial.files import path_classification, script_locks
from hpd.trial.files.ledger import Ledger, open_for
from hpd.trial.files.reads import View
from hpd.trial.files.unwrapped import (
    bypassed,
    bypassing,
    link_at,
    make_parents,
    spelt_as,
    tell_shim,
)
from hpd.trial.files.writes import Writer
from hpd.trial.randomness import own_checkpoints
from hpd.trial.snapshot import config_copy, inputs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_open = io.open
_READ_MODES = frozenset(["r", "rb", "rt", "br", "tr"])
view: View | None = None
#: None in a single job, whose files go where it puts them.
writer: Writer | None = None
#: While a template imports, the paths that it opens as they are, where a trial would use its view.
opened_early: list[str] | None = None


def install() -> None:
    replaced: dict[int, Any] = {}

    def put(original: Any, function: Any, *owners: Any) -> None:
        wrapper = replaced[id(original)] = unbound(function, original, owners[0].__name__)
        for owner in owners:
            setattr(owner, original.__name__, wrapper)
        for feature in ("dir_fd", "fd", "follow_symlinks", "effective_ids"):
            if original in (functions := getattr(os, f"supports_{feature}")):
                functions.add(wrapper)

    put(_open, _open_file, io, builtins)
    put(posix.open, _open_descriptor, os)
    for function in (_access, _truncate, _chdir, _listdir, _scandir, _system):
        put(getattr(posix, function.__name__[1:]), function, os)
    for wrap, names in [
        (_statting, "stat lstat readlink chmod chown utime getxattr setxattr listxattr"),
        (_making_or_removing, "mkdir remove unlink rmdir"),
        (_renaming, "rename replace"),
        (_linking, "link symlink"),
    ]:
        for name in names.split():
            put(getattr(posix, name), wrap(getattr(posix, name)), os)
    for lock in (fcntl.flock, fcntl.lockf):
        put(lock, script_locks.wrap(lock, _path_of_version), fcntl)
    # A .pth file may have imported these already, and they keep some of the functions.
    for module in filter(None, map(sys.modules.get, ("pathlib", "glob", "tarfile", "bz2"))):
        for owner in [module, *(x for x in vars(module).values() if isinstance(x, type))]:
            for name, value in list(vars(owner).items()):
                original = value.__func__ if isinstance(value, staticmethod) else value
                if id(original) in replaced:
                    setattr(owner, name, replaced[id(original)])


def enter_trial() -> None:
    """Is called once the process has the attempt's variables."""
    global view, writer
    folder, has_shim = os.environ.get("HPD_TRIAL_DIR", ""), "HPD_CHANNEL" in os.environ
    is_apart = os.environ.get("HPD_REDIRECT_OUTPUT") == "1" and os.path.isdir(folder)
    if has_shim or "HPD_SEARCH" in os.environ:
        study, _, number = folder.rpartition("/trials/")
        ledger = open_for(study) if is_apart else Ledger("")
        ours = path_classification.hpd_folders(folder)
    elif is_apart:  # the `rerun` line of `hpctl best`
        ledger, ours, number = Ledger(folder, is_one_run=True), [folder], "0"
    else:
        return
    if is_apart:
        ledger.begin(os.getcwd)
        os.register_at_fork(after_in_child=ledger.renew_lock)
    places = path_classification.Places(ledger.root, ours, os.environ)
    view = View(places, ledger, int(number) if is_apart else 0)
    writer = Writer(view) if is_apart else None
    if folder and has_shim:
        own_checkpoints.enter_trial()


class reading_as:
    """In this block, a script that runs a search reads the files of one of its trials."""

    def __init__(self, ledger: Ledger, trial: int) -> None:
        ours = path_classification.hpd_folders(ledger.study)
        places = path_classification.Places(ledger.root, ours, os.environ)
        self._view = View(places, ledger, trial, is_guest=True)

    def __enter__(self) -> None:
        global view
        self._own, view = view, self._view

    def __exit__(self, *_: object) -> None:
        global view
        view = self._own


def begin_training() -> None:
    """What the trial writes from here on is an output."""
    if view:
        view.begin_training()


def begin_objective() -> None:
    """The files of a script's search are its trials' again."""
    if view and view.ledger.study:
        view.ledger.add("objective", view.trial)


def move_folder(given: str, is_made: bool = True) -> str:
    """Gives a library's output folder a place in the trial's own. Reads by its old name follow."""
    asked, own = os.path.expanduser(given), os.environ["HPD_TRIAL_DIR"]
    if path_classification.is_within(os.path.realpath(asked), os.path.realpath(own)):
        return given
    # All the parts are kept, so that two such folders stay apart.
    place = "/".join(x for x in asked.split("/") if x not in ("", ".", ".."))
    make_parents(f"{own}/{place}" + "/x" * is_made)
    if view and writer and (path := view.resolve(asked)[1]) and path not in view.me.moved:
        view.ledger.add("moved", view.trial, path + place, len(path))
    return f"{own}/{place}".rstrip("/")


def unbound(function: Callable[..., Any], original: Any, module: str) -> Any:
    """Like a built-in function, the result is no method in a class, and pickles by name."""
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


def _active_view() -> View | None:
    return None if bypassing and _thread.get_ident() in bypassing else view


def _note_early(given: Any) -> None:
    if opened_early is not None and isinstance(given, (str, bytes, os.PathLike)):
        opened_early.append(os.path.abspath(os.fsdecode(given)))


def for_reading(given: Any) -> Any:
    _note_early(given)
    return active.for_reading(given) if (active := _active_view()) else given


def observe(how: str, what: Any) -> None:
    if (active := _active_view()) and active.observer:
        active.observer(how, what)


def for_writing(given: Any, decide: Callable[[Writer, str], str], how: str = "update") -> Any:
    path = changing(given, {}, how)
    if view is None or writer is None or path is None:
        return given
    found = decide(writer, path)
    if writer.may_clash:
        writer.may_clash = False
        tell_shim(lambda wire: wire.Look(), waits=True)
    return view.spelt(given, path, found)


def for_replacing(given: Any, is_exclusive: bool = False) -> Any:
    if _active_view():
        own_checkpoints.writing(given)
    return for_writing(given, lambda by, path: by.for_replacing(path, is_exclusive), "replace")


def for_mode(given: Any, mode: object) -> Any:
    """`mode` is as `open` or h5py takes it."""
    text = str(mode)
    if "w" in text or "x" in text:
        return for_replacing(given, is_exclusive="x" in text or "-" in text)
    if "a" in text or "+" in text:
        return for_writing(
            given,
            lambda by, path: by.for_adding(path, "a" in text),
            "update" if "a" in text else "edit",
        )
    return for_reading(given)


def for_running(command: Any, is_for_shell: bool, cwd: Any = None) -> Any:
    inputs.running(str(command))
    observe("run", command if isinstance(command, str) else " ".join(map(str, _words(command))))
    if view is None or not (writer or config_copy.copy):
        return command
    from hpd.trial.files import child_commands

    return child_commands.redirect(view, command, is_for_shell, cwd)


def _words(command: Any) -> Any:
    return command if isinstance(command, (list, tuple)) else [command]


def changing(given: Any, named: dict[str, Any], how: str) -> str | None:
    """The ledger's name for a path that a call is about to change, unless trials just share it."""
    has_fd = any(x is not None for name, x in named.items() if name.endswith("dir_fd"))
    if has_fd or (active := _active_view()) is None:
        return None
    absolute, path, is_known = active.resolve(given)
    active.polls.clear()
    if absolute:
        observe(how, absolute)
        inputs.writing(absolute)
    if path is None or (is_known and active.own_place(path)):
        return path
    is_shared = path_classification.is_a_lock(path) or path_classification.is_for_a_library()
    return None if is_shared else path


def _path_of_version(place: str) -> str | None:
    if view is None or "/files/" not in place:
        return None
    paths = list(view.me.paths)  # another thread may add to them
    return next((x for x in paths if view.ledger.place(view.trial, x) == place), None)


def _as_if_direct(error: OSError, given: Any) -> None:
    """Makes the error name the script's path, and its traceback end at the script's line."""
    if error.filename is not None and not isinstance(given, int):
        error.filename = os.fspath(given)
    error.__traceback__ = None


def _open_file(file: Any, mode: Any = "r", *rest: Any, **named: Any) -> Any:
    active = _active_view() if bypassing else view
    try:
        if active is None or named.get("opener"):
            _note_early(file)
            return _open(file, mode, *rest, **named)
        if type(mode) is not str or mode not in _READ_MODES:
            opened = _open(for_mode(file, mode), mode, *rest, **named)
            if "a" in mode:
                observe("opened", opened)
            return opened
        return active.consult(file, active.for_reading, _open, (mode, *rest), named, "open")
    except OSError as error:
        _as_if_direct(error, file)
        raise


def _open_descriptor(path: Any, flags: int, *rest: Any, **named: Any) -> Any:
    def ask(found: Any) -> int:
        return posix.open(found, flags, *rest, **named)

    try:
        if (active := _active_view()) is None or named.get("dir_fd") is not None:
            _note_early(None if named.get("dir_fd") else path)
            return ask(path)
        if flags & (os.O_DIRECTORY | os.O_PATH):
            return active.consult(path, active.for_stat, ask, (), {}, "other")
        is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        if is_exclusive or flags & os.O_TRUNC:
            return ask(for_replacing(path, is_exclusive))
        if flags & (os.O_CREAT | os.O_ACCMODE | os.O_APPEND) == os.O_CREAT | os.O_WRONLY:
            return ask(for_writing(path, Writer.for_touching))
        if flags & os.O_ACCMODE:
            return ask(for_writing(path, Writer.for_updating))
        return active.consult(path, active.for_reading, ask, (), {}, "other")
    except OSError as error:
        _as_if_direct(error, path)
        raise


def _statting(original: Callable[..., Any]) -> Callable[..., Any]:
    follows_by_default = original not in (posix.lstat, posix.readlink)

    def stat(path: Any, *rest: Any, **named: Any) -> Any:
        try:
            if (active := _active_view()) is None or named.get("dir_fd") is not None:
                return original(path, *rest, **named)
            if original is posix.readlink and (link := active.resolve(path)[0]) and link_at(link):
                inputs.following(link)
            follows = named.get("follow_symlinks", follows_by_default)
            locate = active.for_stat if follows else lambda x: active.for_stat(x, follows=False)
            return active.consult(path, locate, original, rest, named, "stat")
        except OSError as error:
            _as_if_direct(error, path)
            raise

    return stat


@_statting
def _require_access(path: Any, *rest: Any, **named: Any) -> bool:
    if not posix.access(path, *rest, **named):
        raise FileNotFoundError
    return True


def _access(path: Any, *rest: Any, **named: Any) -> Any:
    try:
        return _require_access(path, *rest, **named)
    except FileNotFoundError:
        return False


def _list(path: Any, ask: Any, build: Any) -> Any:
    """`build` makes the answer from `View.listing`, where that differs from the disk."""
    if (active := _active_view()) is None:
        return ask(path)

    def locate(given: Any) -> Any:
        names = active.listing("." if given is None else given)
        return given if names is None else names

    if active.observer and not isinstance(path, int):
        active.observer("list", path or ".")

    def answer(found: Any) -> Any:
        return ask(path) if found is path else build(found)

    try:
        return active.consult(path, locate, answer, (), {}, "other")
    except OSError as error:
        _as_if_direct(error, path)
        raise


def _listdir(path: Any = None) -> Any:
    return _list(path, posix.listdir, lambda names: [spelt_as(path or "", x) for x in names])


def _scandir(path: Any = None) -> Any:
    return _list(path, posix.scandir, lambda names: view and view.scan(path, names))


def _truncate(path: Any, length: int) -> None:
    if length or isinstance(path, int) or not os.path.exists(path):
        posix.truncate(for_writing(path, Writer.for_updating), length)
    else:
        _open_file(path, "wb").close()


def _chdir(path: Any) -> None:
    """Only from the real folder do relative paths lead where the script expects."""
    posix.chdir(for_writing(path, Writer.for_entering, "enter"))


def _system(command: Any) -> int:
    return posix.system(for_running(command, is_for_shell=True))


def _as_a_guest(path: Any) -> Any:
    """A callback that moves or removes its trial's file must not take another's."""
    return view.for_stat(path, follows=False) if view and view.ledger.study else path


def _making_or_removing(original: Callable[..., None]) -> Callable[..., None]:
    def change(path: Any, *rest: Any, **named: Any) -> None:
        try:
            name = changing(path, named, "folder" if original is posix.mkdir else "remove")
            if not name or writer is None:
                original(_as_a_guest(path) if name else path, *rest, **named)
            elif original is posix.mkdir:
                writer.make_folder(name, lambda found: original(found, *rest, **named))
            else:
                writer.remove(name, original)
        except OSError as error:
            _as_if_direct(error, path)
            raise

    return change


def _renaming(original: Callable[..., None]) -> Callable[..., None]:
    def rename(src: Any, dst: Any, **named: Any) -> None:
        if _active_view():
            own_checkpoints.writing(dst)
        old, new = changing(src, named, "remove"), changing(dst, named, "replace")
        if not writer or not view or not (old or new):
            if old and (own := _as_a_guest(src)) is not src:
                import shutil  # the trial's folder may be on another disk

                with bypassed():
                    shutil.move(own, dst)
                return None
            return original(src, dst, **named)
        view.forget_folders()
        is_for_a_library = not new and path_classification.is_for_a_library()
        if writer.rename(src, dst, is_for_a_library):
            return None
        import shutil  # these go through the wrappers, so the source stays for the other trials

        if os.path.isdir(src) and not os.path.islink(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            return shutil.rmtree(src)
        shutil.copy2(src, dst, follow_symlinks=False)
        return os.remove(src)

    return rename


def _linking(original: Callable[..., None]) -> Callable[..., None]:
    def link(src: Any, dst: Any, *rest: Any, **named: Any) -> None:
        active = _active_view()
        if active is None or writer is None or any(x.endswith("dir_fd") for x in named):
            return original(src, dst, *rest, **named)
        active.forget_folders()
        path, found = active.resolve(dst)[1], for_replacing(dst, is_exclusive=True)
        # A link that the view will never follow, as in W&B's folder, must lead to the trial's own.
        is_direct = original is posix.link or (path is None and os.path.isabs(src))
        original(active.for_stat(src) if is_direct else src, found, *rest, **named)
        if path and not is_direct and active.own_place(path):
            active.ledger.add("link", active.trial, path)
        return None

    return link
