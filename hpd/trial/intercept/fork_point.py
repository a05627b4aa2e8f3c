"""Keeps a copy of the script's process, from which the trials of its search fork.

The copy is made at the search's call. A script that has by then done what no fork survives, such
as to initialise CUDA, has left one just before. Its trials run the rest again, up to the call.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from hpd.trial import codec, intercept, oom, prctl, snapshot, sockets, wire
from hpd.trial.files import wrappers
from hpd.trial.forkserver import fork_hazards
from hpd.trial.intercept import fork_safety, rng_state, search_record, side_effects
from hpd.trial.intercept.connection import Link
from hpd.trial.randomness import seeding
from hpd.trial.shim import spare_shims

#: A launcher's, which would mislead ranks that hpd starts.
_OF_RANKS = re.compile(r"TORCHELASTIC_|PET_|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_PORT$")
#: What hpd has counted of the script's own attempt, with the values that a trial starts from.
_OF_ONE_ATTEMPT: dict[str, dict[str, Any]] = {
    "channel": {"_objective_reports": 0, "before_result": None},
    "training_progress": {"has_stepped": False, "is_in_a_fold": False, "folds_begun": 0},
    "integrations.transformers.resume": {"_calls": 0},
    "integrations.transformers.metric_series": {"_trainings": []},
    "integrations.wandb.runs": {"_histories": {}},
}
_RECORD = "fork-point"


class ForkPoint:
    """The script's end of a template, which ends once this is closed."""

    def __init__(self, before: str | None, lifeline: socket.socket, path: str) -> None:
        self.before, self.lifeline, self._path = before, lifeline, path
        self.had_trained = intercept.has_trained
        self.lacks_threads_of = fork_safety.with_threads()

    def open(self) -> None:
        """Takes the place where the daemon looks for it."""
        os.replace(self._path, f"{intercept.folder}/fork.sock")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_RDWR)  # the script's other forks hold it too
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        self.lifeline.close()


_early: ForkPoint | None = None
_is_final = False  # nothing that comes later could be a better early point
#: What the script has done that makes it unlike a trial, for good.
_divergence: str | None = None
#: In a trial: the files that the script has open for writing, and the descriptors that are muted.
inherited: fork_safety.Inheritance | None = None
_muted: dict[int, int] = {}


def mark(before: str, is_final: bool = True, diverges: bool = False) -> None:
    """Called just before the script does something that a fork may not survive. It returns in the
    script, and again in each trial that forks from here."""
    global _early, _is_final, _divergence
    role = intercept.current_role()
    if role == "node" and search_record.read(_RECORD) == [before]:
        serve_node()
    elif role == "job" and not (_is_final or intercept.rank()):
        _is_final = is_final
        new_threads = _early and fork_safety.with_threads() - _early.lacks_threads_of
        if not (fork_safety.hazard({}) or new_threads):
            if _early:
                _early.close()
            side_effects.since_fork_point = None
            _early = _hold(before)
    if intercept.role == "trial" and role != "trial":
        _begin_repeating()
    elif diverges and role == "job":
        _divergence = _divergence or before


def ask_a_fork(count: Callable[[], int]) -> int | None:
    """What `count` gives in a process that then ends. None where this one may as well call it."""
    if fork_hazards.cuda_is_initialised():
        return None
    reader, writer = os.pipe()
    settings = _Settings()
    if not (child := os.fork()):
        try:
            os.write(writer, b"%d" % count())
        finally:
            os._exit(0)
    settings.restore_seeds()
    os.close(writer)
    with open(reader, "rb") as pipe, contextlib.suppress(ChildProcessError):
        answer = pipe.read()
        os.waitpid(child, 0)
    return int(answer) if answer else None


def choose(libraries: dict[str, str], has_other_ranks: bool) -> ForkPoint | str | None:
    """At a search's call. Gives why there is none, if so, and None in a trial."""
    global _early, _is_final
    cause = fork_safety.hazard(libraries) or (_divergence and f"come to {_divergence}")
    early, _early, _is_final = _early, None, True
    if early and fork_safety.needs(early.lacks_threads_of, libraries):
        early.close()
        early = None
    if not (cause or (has_other_ranks and early)):
        if early:
            early.close()
        point = _hold(None)
    elif early is None:
        return f"the script has {cause} before the call, and no fork survives that"
    elif effect := side_effects.since_fork_point or (
        "trains" * (intercept.has_trained > early.had_trained)
    ):
        early.close()
        return (
            f"each trial would repeat what the script does between where it comes to "
            f"{early.before} and the call, and there it {effect}. Move that further up"
        )
    else:
        point = early
    if point:
        search_record.write(_RECORD, point.before)
        point.open()
    return point


def give_up() -> None:
    """No trial will fork from an early point."""
    global _early, _is_final
    if _early:
        _early.close()
    _early, _is_final = None, True


def why_local(is_first_search: bool) -> str | None:
    """Why no other node can run the script as far as its fork point."""
    if not intercept.is_the_command():
        return "another program starts it"
    if not is_first_search:
        return "it has run an earlier one"
    cause = side_effects.first or "trains" * intercept.has_trained
    return f"it {cause} there" if cause else _divergence and f"it comes to {_divergence} there"


def serve_node() -> None:
    """Another node has run the script this far. Returns in a trial."""
    if cause := fork_safety.hazard({}):
        refuse(f"has {cause}")
    inheritance, settings = fork_safety.Inheritance(), _Settings()
    intercept.control.sendall(codec.encode(wire.Ready()))
    _serve(intercept.control, None, inheritance, settings)


def refuse(effect: str) -> NoReturn:
    intercept.control.sendall(codec.encode(wire.Unsafe(f"it {effect} there")))
    os._exit(0)


def reach_call() -> None:
    """From here on, what a trial does is its own."""
    assert inherited is not None
    inherited.flush()
    while _muted:
        fd, original = _muted.popitem()
        os.dup2(original, fd, os.get_inheritable(fd))
        os.close(original)
    atexit.unregister(_on_early_exit)


def _hold(before: str | None) -> ForkPoint | None:
    """Gives None in a trial."""
    os.makedirs(intercept.folder, 0o700, exist_ok=True)
    path = f"{intercept.folder}/fork-{os.urandom(4).hex()}.sock"
    ours, theirs = socket.socketpair()
    with sockets.listen(path) as door, theirs:
        inheritance, settings = fork_safety.Inheritance(), _Settings()
        if child := os.fork():
            with contextlib.suppress(ChildProcessError):  # the script may ignore its children
                os.waitpid(child, 0)
            settings.restore_seeds()
            return ForkPoint(before, ours, path)
        if os.fork():  # so that a script that waits for its children never meets the template
            os._exit(0)
        ours.close()
        os.setsid()
        _serve(theirs, door, inheritance, settings)
    return None


def _serve(
    control: socket.socket,
    door: socket.socket | None,
    inheritance: fork_safety.Inheritance,
    settings: _Settings,
) -> None:
    global inherited
    intercept.role = wrappers.view = None
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    prctl.show_as(["hpd template"])
    control.settimeout(None)
    if (order := spare_shims.serve(control, door)) is None:
        os._exit(0)
    atexit._clear()  # the script's hooks are for its own end
    if helpers := sys.modules.get("multiprocessing.util"):  # whose hook the trial needs too
        sys.modules["multiprocessing.process"]._children.clear()
        atexit.register(helpers._exit_function)
    inherited = inheritance
    inheritance.separate()
    settings.restore(order)
    for module, values in _OF_ONE_ATTEMPT.items():
        if found := sys.modules.get(f"hpd.trial.{module}"):
            vars(found).update(values)
    intercept.role, intercept.pid = "trial", os.getpid()
    snapshot.enter_trial()
    wrappers.enter_trial()
    intercept.on_fork()


class _Settings:
    """What a fork or a shim changes, and a trial is to have as the script had it."""

    def __init__(self) -> None:
        self._cwd, self._argv = os.getcwd(), intercept.arguments()
        os.umask(mask := os.umask(0))
        self._umask = mask
        self._seeds = seeding.current, dict(seeding.calls)
        self._random = rng_state.state_of(sys.modules.get("random"))

    def restore_seeds(self) -> None:
        seeding.take(self._seeds[0])
        seeding.calls.update(self._seeds[1])

    def restore(self, order: wire.Order) -> None:
        os.chdir(self._cwd)
        os.umask(self._umask)
        asked = os.environ.get("CUDA_VISIBLE_DEVICES")
        has_chosen = asked is not None and asked != os.environ.get("HPD_GPUS")
        for name in [x for x in os.environ if _OF_RANKS.match(x)]:
            del os.environ[name]
        for name in ("HPD_RANK_JOINED", "HPD_SEARCH"):
            os.environ.pop(name, None)
        os.environb[b"HPD_GPUS"] = order.overlay[b"HPD_GPUS"]
        os.environb.update({**order.env, **order.overlay})
        if asked is not None and has_chosen:
            os.environ["CUDA_VISIBLE_DEVICES"] = asked  # which is kept within its lease
        prctl.show_as(self._argv, os.environb)
        self.restore_seeds()
        seeding.is_fixed = True
        rng_state.set_state(sys.modules.get("random"), self._random)


def _begin_repeating() -> None:
    """The script has already printed and logged what comes now."""
    assert inherited is not None
    with open(os.devnull, "wb") as nothing:
        for file in inherited.files:
            with contextlib.suppress(OSError, ValueError):
                if (fd := file.fileno()) != 2 and fd not in _muted:
                    _muted[fd] = os.dup(fd)
                    os.dup2(nothing.fileno(), fd, os.get_inheritable(fd))
    side_effects.watch(_give_up)
    atexit.register(_on_early_exit)


def _on_early_exit() -> None:
    error = getattr(sys, "last_value", None)
    text = repr(error).encode(errors="replace")
    if not (oom.GPU.search(text) or oom.HOST.search(text) or isinstance(error, MemoryError)):
        _give_up(f"ends with {error!r:.200}" if error else "exits")


def _give_up(effect: str) -> NoReturn:
    why = f"a trial that repeats the script's last steps before the call {effect}"
    Link().void(f"{why}. Move those above its first use of CUDA")
