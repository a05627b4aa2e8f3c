"""Tells a job's search, should it have one, of the last moments at which a fork is safe."""

from __future__ import annotations

import os

from hpd.trial.files import wrappers
from hpd.trial.intercept import script_start
from hpd.trial.patching import around, before_reading_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OF_ONE_TRIAL = ("HPD_TRIAL", "HPD_TRIAL_DIR")


def watch_variables(_: Any) -> None:
    def on_read() -> None:
        script_start.mark("ask which trial it is", diverges=True)

    before_reading_variables(_OF_ONE_TRIAL, on_read)


def watch_connections(socket: Any) -> None:
    @around(socket.socket, "connect")
    def connect(original: Any, self: Any, address: Any) -> None:
        if isinstance(address, tuple):
            wrappers.observe("connect", address[0])
        original(self, address)


def watch_driver(ctypes: Any) -> None:
    """Numba and others load it themselves."""

    @around(ctypes.CDLL, "__init__")
    def load(
        original: Any,
        self: Any,
        name: Any,
        mode: int = ctypes.DEFAULT_MODE,
        *rest: Any,
        **named: Any,
    ) -> None:
        if "libcuda.so" in str(name) and not mode & os.RTLD_NOLOAD:
            script_start.mark("load CUDA's driver", is_final=False)
        original(self, name, mode, *rest, **named)


def watch_torch(cuda: Any) -> None:
    """Most scripts ask for CUDA at their top, which initialises it. A short-lived fork asks for
    them, so that they can load their data first."""
    native = cuda.torch._C
    counts: list[Any] = []  # the visible cards, and how many there are
    if not hasattr(native, "_cuda_init"):
        return

    @around(native, "_cuda_init")
    def initialise(original: Any) -> Any:
        script_start.mark("initialise CUDA")
        return original()

    @around(native, "_cuda_getDeviceCount")
    def count_cards(original: Any) -> Any:
        if cuda.is_initialized() or not script_start.may_search():
            return original()
        from hpd.trial.intercept import fork_point

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if counts[:1] != [visible]:
            counts[:] = visible, fork_point.ask_a_fork(original)
        return original() if counts[1] is None else counts[1]


def watch_accelerate(state: Any) -> None:
    @around(state.PartialState, "__init__")
    def init(original: Any, *arguments: Any, **options: Any) -> None:
        script_start.mark("set up Accelerate")
        original(*arguments, **options)


def after_import(module: Any) -> None:
    """These start CUDA or their threads from C, at no call that could be wrapped."""
    script_start.mark(f"use {module.__name__}", is_final=False)
