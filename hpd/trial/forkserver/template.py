"""The template: `python script.py`, held at the end of interpreter start-up.

It does the script's opening imports there, then forks for each trial. The child simply carries on
with start-up, so the interpreter itself runs the script: `__main__`, `sys.path[0]`, tracebacks and
the exit status need no imitation.
"""

from __future__ import annotations

import os
import sys


def become_trial() -> None:
    """Returns only in a trial's process."""
    stage, control_fd, limit, target = os.environ.pop("HPD_TEMPLATE").split(":", 3)
    words = ["-m", target[3:]] if target.startswith("-m ") else [target]
    with open("/proc/self/cmdline", "rb") as file:
        command = [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]
    if stage == "probe":
        # The daemon starts `python -c pass`, which is harmless if this hook is never reached.
        if command[-2:] != ["-c", "pass"]:
            return  # some other Python that a wrapper around the interpreter runs
        os.environ["HPD_TEMPLATE"] = f"serve:{control_fd}:{limit}:{target}"
        os.execv(sys.executable, command[:-2] + words)
    try:
        _serve(int(control_fd), int(limit), command, words)
    except BaseException:
        # Start-up would carry on after an error here, and run the script outside any trial.
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _serve(control_fd: int, limit: int, command: list[str], words: list[str]) -> None:
    at_start = set(sys.modules)

    import socket

    from hpd.trial import codec, prctl, wire
    from hpd.trial.forkserver import fast_exit
    from hpd.trial.forkserver.preload import Preload
    from hpd.trial.shim import spare_shims

    prctl.die_with_parent()  # an import may hang
    prctl.show_as(["hpd template"], os.environb)
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    started_with = dict(os.environb)
    preload = Preload(words, at_start, limit)
    answer = preload.run()
    prctl.die_with_parent(False)
    control.sendall(codec.encode(answer))
    quick_exit = fast_exit.FastExit(at_start, words[0] if len(words) == 1 else None)
    order = spare_shims.serve(control) if isinstance(answer, wire.Ready) else None
    if order is None:
        os._exit(0)

    for name, value in order.overlay.items():
        if started_with.get(name) != value:  # else an import may have changed it since
            os.environb[name] = value
    arguments = order.argv[len(order.argv) - order.arguments :]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[len(command) :] = arguments
    prctl.show_as(command + arguments, {**started_with, **order.overlay})
    preload.hand_over(arguments)
    quick_exit.arm()
