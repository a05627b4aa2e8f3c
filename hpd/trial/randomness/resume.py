"""Moves a resumed attempt's generators on, at the point where its training resumes.

Before that point it must draw as the first attempt did, or its split would differ. After it, it
must not, or it would be given the same batches again. The point is where the script enters the
loop in which it saved the checkpoint, or a file of its own that it has read back. Another is the
first shuffled loader or step after an optimizer has been loaded.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from types import FrameType
from typing import Any

from hpd.trial import codec, training_progress
from hpd.trial.files.path_classification import RANDOM_STATE, is_users
from hpd.trial.intercept import rng_state
from hpd.trial.patching import stack
from hpd.trial.randomness import seeding

#: The file's and function's names, then the loop's first line, its body's first, and its last.
_Loop = tuple[str, str, int, int, int]

_awaited: _Checkpoint | None = None
_is_settled = False


def save(folder: str, data: object = None) -> str:
    """Returns the file that it writes. `data` is given by a Trainer, whose loop is known."""
    states = _encoded_states(data)
    found = [] if data else _training_loops(stack())
    with open(os.path.join(folder, RANDOM_STATE), "wb") as file:
        file.write(codec.pack({"states": states, "loops": found}))
    return file.name


def restore_at_loop(folder: str, step: int) -> None:
    """A script may ask for its checkpoint long before it trains, and split its data in between."""
    global _awaited
    _awaited = checkpoint = _Checkpoint(_read(folder), step)
    for frame in stack():
        for loop in _loops_at(frame, checkpoint.loops):
            if frame.f_lineno < loop[3]:  # it has asked in the loop's own first line
                stop_waiting()
                return
            checkpoint.loops.remove(loop)  # such as one over folds
    checkpoint.trace()


def in_own_loop() -> dict[str, Any] | None:
    """What to keep as the script writes a file, unless it is in no loop."""
    frames = _users_frames()
    if not (found := _training_loops(frames)):
        return None
    return {
        "site": str([frame.f_lineno for frame in frames]),
        "loops": found,
        "states": _encoded_states(),
        "calls": [[*site, count] for site, count in seeding.calls.items()],
    }


def restore_own_at_loop(saved: dict[str, Any]) -> None:
    global _awaited
    checkpoint = _OwnFile(saved, int(os.environ["HPD_ATTEMPT"]))
    for frame in stack():  # a loop that has begun, such as one over folds, is not waited for
        place = os.path.basename(frame.f_code.co_filename), frame.f_code.co_name
        checkpoint.loops = [x for x in checkpoint.loops if x[:2] != place or frame.f_lineno < x[3]]
    if checkpoint.loops and not _awaited:
        _awaited = checkpoint
        checkpoint.trace()


def stop_waiting() -> None:
    """Training has resumed."""
    global _awaited
    if checkpoint := _awaited:
        _awaited = None
        sys.settrace(checkpoint.tracer)
        checkpoint.restore(rng_state.generators(_variables()))


def restore_private(folder: str, step: int, data: object) -> None:
    """Restores all but the shared generators."""
    sources = rng_state.generators(_variables(data))
    private = {name: x for name, x in sources.items() if name not in rng_state.SHARED}
    _Checkpoint(_read(folder), step).restore(private)


def exact_states(data: object) -> dict[str, Any]:
    """For a trainer that saves each rank's own, with those of its card."""
    cuda = sys.modules["torch"].cuda
    return {
        "states": rng_state.states(_variables(data, release=True)),
        "card": cuda.get_rng_state() if cuda.is_initialized() else None,
        "calls": dict(seeding.calls),
    }


def restore_exactly(saved: dict[str, Any], data: object) -> None:
    rng_state.restore(saved["states"], _variables(data, release=True))
    if saved["card"] is not None and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.set_rng_state(saved["card"])
    seeding.calls.update(saved["calls"])


def leave_to_script() -> None:
    global _is_settled
    _is_settled = True


def move_on(is_seeded_anew: bool) -> None:
    """Training resumes here, outside any loop that was waited for."""
    if _is_settled:
        return
    leave_to_script()
    if type(_awaited) is _Checkpoint:
        _awaited.restore(rng_state.generators(_variables()))
    elif not is_seeded_anew:  # else the script seeds each epoch itself
        attempt = os.environ.get("HPD_TRIAL"), os.environ.get("HPD_ATTEMPT")
        seeding.advance(attempt)
        for source in rng_state.generators(_variables()).values():
            rng_state.branch_one(source, attempt)


def _encoded_states(data: object = None) -> Any:
    from hpd.trial.intercept import serialization

    return serialization.encode(rng_state.states(_variables(data, release=True)))


def _read(folder: str) -> dict[str, Any]:
    with contextlib.suppress(OSError), open(os.path.join(folder, RANDOM_STATE), "rb") as file:
        return dict(codec.unpack(file.read()))
    return {}


class _Checkpoint:
    def __init__(self, saved: dict[str, Any], step: int) -> None:
        from hpd.trial.intercept import serialization

        self._saved, self._step, self.tracer = saved, step, sys.gettrace()
        self._states: dict[str, Any] = serialization.decode(saved["states"]) if saved else {}
        self.loops: list[_Loop] = [*map(tuple, saved.get("loops", ()))]

    def restore(self, sources: dict[str, Any]) -> None:
        if "torch" in sources and not _is_settled:  # the cards' states are not saved
            rng_state.branch_one(sources["torch"], self._step, only_cuda=True)
        leave_to_script()
        seeding.advance(self._step)
        self._put_back(sources)

    def _put_back(self, sources: dict[str, Any]) -> None:
        # Only the first rank's states are saved. Branching keeps ranks alike that were alike.
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
        for name, source in sources.items():
            state = self._states.get(name)
            if rng_state.listed(state) == rng_state.listed(rng_state.state_of(source)):
                continue  # the script has restored it, or has never drawn from it
            if state is not None and is_alone:
                rng_state.set_state(source, state)
            else:
                rng_state.branch_one(source, self._step)

    def trace(self) -> None:
        functions = {loop[1] for loop in self.loops}

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and _loops_at(frame, self.loops):
                stop_waiting()
            return on_line if _awaited else None

        def on_call(frame: FrameType, *_: object) -> Any:
            return on_line if frame.f_code.co_name in functions else None

        for frame in stack():
            frame.f_trace = on_call(frame) or frame.f_trace
        if functions:
            sys.settrace(on_call)


class _OwnFile(_Checkpoint):
    def restore(self, sources: dict[str, Any]) -> None:
        """Changes nothing that the loop had not, as it may only have been preparing data."""
        seeding.calls.update({(file, line): count for file, line, count in self._saved["calls"]})
        for name in self._states.keys() & set(rng_state.SHARED) - sources.keys():
            sources[name] = importlib.import_module(name)  # NumPy's loads on its first use
        self._put_back({name: x for name, x in sources.items() if name in self._states})


def _users_frames() -> list[FrameType]:
    return [x for x in stack() if is_users(x.f_code.co_filename)]


def _variables(data: object = None, release: bool = False) -> rng_state.Variables:
    """The variables of the script's running functions, outermost first."""
    found = rng_state.Variables(data=data)
    for frame in reversed(_users_frames()):
        names = frame.f_locals
        found.update({f"{frame.f_code.co_name} {name}": x for name, x in names.items()})
        # Before Python 3.13 this is a copy that the frame keeps, and with it a step's tensors.
        is_copy = type(names) is dict and frame.f_code.co_flags & 1  # CO_OPTIMIZED
        if release and is_copy and sys.getrefcount(names) <= 3:
            names.clear()
    return found


def _loops_at(frame: FrameType, among: list[_Loop]) -> list[_Loop]:
    place = os.path.basename(frame.f_code.co_filename), frame.f_code.co_name
    return [x for x in among if x[:2] == place and x[2] <= frame.f_lineno <= x[4]]


def _training_loops(frames: list[FrameType]) -> list[_Loop]:
    """The loops that the script is in now, outermost first."""
    found = []
    for frame in reversed(frames):
        code = frame.f_code
        has_file = not code.co_filename.startswith("<")
        for first, body, last in _loops_in(code.co_filename) if has_file else ():
            if code.co_firstlineno <= first <= frame.f_lineno <= last:
                found.append((os.path.basename(code.co_filename), code.co_name, first, body, last))
    return found[training_progress.is_in_a_fold :]  # the loop over folds draws the split


@functools.cache
def _loops_in(filename: str) -> list[tuple[int, int, int]]:
    import ast

    from hpd.trial.python_syntax import parse

    try:
        tree = parse(filename)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    found = [x for x in ast.walk(tree) if isinstance(x, (ast.For, ast.While))]
    return [(x.lineno, x.body[0].lineno, x.end_lineno or x.lineno) for x in found]
