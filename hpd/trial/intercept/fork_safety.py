"""Makes a script that has been at work fit to fork, and parts a fork from what it can't share."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import fcntl
import gc
import io
import os
import re
import socket
import stat
import sys
from collections.abc import Callable
from typing import Any

from hpd.trial.files.path_classification import is_installed
from hpd.trial.forkserver import fork_hazards
from hpd.trial.prctl import libc

_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_OPENMP = re.compile(r"/\S*/lib[gi]?omp[^/\s]*")
#: By how the names of their threads begin, libraries whose pools hang a fork that uses them.
_NATIVE_POOLS = {
    "polars": ("polars",),
    "tf_": ("tensorflow", "keras", "tf_keras", "jax", "jaxlib", "flax"),
}
#: A fork does without their threads.
_SURVIVE_FORKS = {"tqdm", "transformers", "huggingface_hub", "wandb", "mlflow", "joblib", "ray"}
#: By class, what a fork does to each object so as to use it as the script would have.
_REPAIRS: dict[str, Callable[[Any], object]] = {
    "sqlalchemy.engine.base.Engine": lambda x: setattr(x, "pool", x.pool.recreate()),
    "torch.utils.data.dataloader.DataLoader": lambda x: setattr(x, "_iterator", None),
    # It holds the active run, which it would forget in another process.
    "mlflow.utils.thread_utils.ThreadLocalVariable": lambda x: x.set(x.thread_local.value[0]),
}


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def hazard(reached: dict[str, str]) -> str | None:
    """What the script has done that rules out a fork. `reached` is a `Watch`'s libraries."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if fork_hazards.cuda_is_initialised() or getattr(cuda, "_initialized", False):
        return "initialised CUDA"
    return "formed a process group" if has_process_group() else needs(with_threads(), reached)


def needs(libraries: set[str], reached: dict[str, str]) -> str | None:
    for library in sorted(libraries):
        for module, variable in reached.items():
            if f".{library}." in f".{module}.":
                return f"started threads of {library}, which `{variable}` relies on,"
    return None


def with_threads() -> set[str]:
    """The libraries that have a thread, which a fork would lack."""
    found, frames = set[str](), sys._current_frames()
    del frames[_thread.get_ident()]
    for frame in frames.values():
        library = None
        while frame:
            name = str(frame.f_globals.get("__name__"))
            if is_installed(frame.f_code.co_filename):
                library = name.partition(".")[0]
            elif name.startswith(("concurrent.futures.", "multiprocessing.pool")):
                library = name
            frame = frame.f_back  # type: ignore[assignment]
        found.update([library] if library and library not in _SURVIVE_FORKS else [])
    for name in fork_hazards.thread_names():
        found.update(*(x for start, x in _NATIVE_POOLS.items() if name.startswith(start)))
    return found


class Inheritance:
    """It is made in the script, just before the fork."""

    def __init__(self) -> None:
        if pool := getattr(
            sys.modules.get("joblib.externals.loky.reusable_executor"), "_executor", None
        ):
            pool.shutdown()  # joblib starts another when it is next needed
        with open("/proc/self/maps") as maps:
            for path in set(_OPENMP.findall(maps.read())):
                with contextlib.suppress(OSError, AttributeError):
                    ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(1)
        repairs = {kind: x for name, x in _REPAIRS.items() if (kind := _loaded(name))}
        found = [x for x in gc.get_objects() if type(x) in _FILES or type(x) in repairs]
        self.files = [x for x in found if type(x) in _FILES and _is_written(x)]
        self._repairs = [(repairs[type(x)], x) for x in found if type(x) in repairs]
        self._kept: list[object] = []  # freeing these would end what the script still uses
        self.flush()
        libc.fflush(None)

    def flush(self) -> None:
        for file in self.files:
            with contextlib.suppress(OSError, ValueError):
                file.flush()

    def separate(self) -> None:
        """Called in the fork. What is open for writing stays shared, so that all add to it."""
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its pool would hang, if it has one
        for repair, item in self._repairs:
            self._kept.append(dict(vars(item)))
            with contextlib.suppress(AttributeError):
                repair(item)
        for fd in fork_hazards.open_files():
            with contextlib.suppress(OSError):
                if (own := _own_copy(fd)) is not None:
                    os.dup2(own, fd, os.get_inheritable(fd))
                    os.close(own)


def _own_copy(fd: int) -> int | None:
    """A file that is read gets a position of its own. A network connection reads as ended, so its
    pool makes another."""
    mode, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
    if stat.S_ISREG(mode) and flags & os.O_ACCMODE == os.O_RDONLY:
        own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        return own
    if stat.S_ISSOCK(mode):
        with socket.socket(fileno=os.dup(fd)) as peer:
            if peer.family != socket.AF_UNIX and peer.type == socket.SOCK_STREAM:
                ours, theirs = socket.socketpair()
                theirs.close()
                return ours.detach()
    return None


def _is_written(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return bool(file.writable())
    return False


def _loaded(name: str) -> type | None:
    module, _, kind = name.rpartition(".")
    return getattr(sys.modules.get(module), kind, None)
