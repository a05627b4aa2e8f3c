"""The template: `python script.py`, held at the end of interpreter start-up.

It does the script's opening imports there, then forks for each trial. The child simply carries on
with start-up, so the interpreter itself runs the script: `__main__`, `sys.path[0]`, tracebacks and
the exit status need no imitation.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn


def become_trial() -> Callable[[], None] | None:
    """Returns only in a trial's process, with what is to be called last before the script."""
    stage, control_fd, limit, target = os.environ.pop("HPD_TEMPLATE").split(":", 3)
    words = ["-m", target[3:]] if target.startswith("-m ") else [target]
    with open("/proc/self/cmdline", "rb") as file:
        command = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    expected = words if stage == "script" else ["-c", "pass"]
    if command[-len(expected) :] != expected:
        return None  # some other Python, that a runner or a wrapper around the interpreter runs
    try:
        if stage == "program":
            *python, target = _python_of(target, int(control_fd))
            os.environ["HPD_TEMPLATE"] = f"python:{control_fd}:{limit}:{target}"
            os.execv(python[0], python + expected)
        if stage == "python":
            os.environ["HPD_TEMPLATE"] = f"script:{control_fd}:{limit}:{target}"
            os.execv(sys.executable, command[:-2] + words)
        return _serve(int(control_fd), int(limit), command, words)
    except BaseException:
        # Start-up would carry on after an error here, and run the script outside any trial.
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _python_of(program: str, control_fd: int) -> list[str]:
    import re

    from hpd.trial import codec, shebang, wire
    from hpd.trial.files.path_classification import PYTHON

    words = shebang.expand(program, os.getcwd(), os.environ.get("PATH", os.defpath)) or []
    if not re.fullmatch(rf"(.*/env )?(.*/)?{PYTHON}", " ".join(words[:-1])):
        os.write(control_fd, codec.encode(wire.Unsafe(f"{program} is not a Python script")))
        os._exit(0)
    return words


def _serve(control_fd: int, limit: int, command: list[str], words: list[str]) -> Callable[[], None]:
    at_start = set(sys.modules)

    import signal
    import socket

    from hpd.trial import codec, prctl, wire
    from hpd.trial.forkserver import fast_exit, importlib_hook
    from hpd.trial.forkserver.preload import Preload
    from hpd.trial.shim import spare_shims

    prctl.show_as(["hpd template"], os.environb)
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    started_with, started_in = dict(os.environb), os.getcwd()
    preload = Preload(words, at_start, limit)
    do_imports = preload.run
    while True:
        prctl.die_with_parent()  # an import may hang
        answer = do_imports()
        prctl.die_with_parent(False)
        control.sendall(codec.encode(answer))
        if not isinstance(answer, wire.Ready):
            os._exit(0)
        quick_exit = fast_exit.FastExit(at_start, words[0] if len(words) == 1 else None)
        on_child = signal.getsignal(signal.SIGCHLD)
        if order := spare_shims.serve(control):
            break
        # A fork does the further imports, as they are checked for having started no process.
        if not control.recv(1) or os.fork():
            control.close()
            prctl.show_as(["hpd retired"])
            _outlast_children()
        signal.signal(signal.SIGCHLD, on_child)
        do_imports = preload.extend

    if started_in != order.cwd:  # as after `uv run --directory`
        os.chdir(started_in)
    for name, value in order.overlay.items():
        if started_with.get(name) != value:  # else an import may have changed it since
            os.environb[name] = value
    arguments = order.argv[len(order.argv) - order.arguments :]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[len(command) :] = arguments
    variables = {**started_with, **order.overlay}
    prctl.show_as(command + arguments, variables)
    preload.hand_over(arguments)
    quick_exit.arm()

    def restart() -> None:
        os.chdir(started_in)
        os.execve(sys.executable, command + arguments, variables)

    return lambda: importlib_hook.enter_trial(preload.named, preload.learnt, restart)


def _outlast_children() -> NoReturn:
    """A runner may delete the environment once the process that it has started is gone."""
    try:
        while True:
            os.wait()
    finally:
        os._exit(0)
