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
        wanted = {
            *_FILES,
            *_classes("sqlalchemy.engine.base.Engine", "torch.utils.data.DataLoader"),
        }
        found = [x for x in gc.get_objects() if type(x) in wanted]
        self.files = [x for x in found if type(x) in _FILES and _is_written(x)]
        self._with_connections = [x for x in found if type(x) not in _FILES]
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
        for item in self._with_connections:
            if hasattr(item, "pool"):
                self._kept.append(item.pool)
                item.pool = item.pool.recreate()
            else:  # its workers are the script's
                self._kept.append(item._iterator)
                item._iterator = None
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


def _classes(*names: str) -> list[type]:
    parts = (name.rpartition(".") for name in names)
    return [
        getattr(sys.modules[x], name) for x, _, name in parts if hasattr(sys.modules.get(x), name)
    ]
