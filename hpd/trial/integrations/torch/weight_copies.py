"""Sees a script copy its model's weights and load them back, as early stopping does.

The shim knows what was reported while each copy's weights were in force. A trial that goes back to
a copy, or that saves its best, then has the value of that model.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
from traceback import walk_stack
from types import ModuleType
from typing import Any

from hpd.trial import channel, fingerprints, parameter_receipts, training_loop, wire

_MOST_SITES = 16
_PLUMBING = ("torch.", "hpd.", "copy", "pickle", "shutil")
#: The places that have copied or saved since the last step, each with its model's fingerprint.
_copied: dict[int, int | None] = {}
#: The file that each of them wrote, if any.
_written: dict[int, str] = {}


def watch(torch: ModuleType) -> None:
    kind = torch.nn.Module
    load = kind.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        before = _is_watched() and _fingerprint(self)
        result = load(self, *arguments, **options)
        if before and (after := _fingerprint(self)):
            training_loop.tell(wire.Loaded(after, after == before, _fingerprints()))
            _copied.update(dict.fromkeys(_copied))
        return result

    kind.load_state_dict = load_state_dict
    for owner, name in [
        (kind, "state_dict"),
        (kind, "__reduce_ex__"),  # for `deepcopy(model)` and `pickle`
        (torch.jit.RecursiveScriptModule, "save"),
        (torch.serialization, "save"),
        (shutil, "_samefile"),  # `copyfile` calls it, however that was imported
    ]:
        setattr(owner, name, _noting(getattr(owner, name)))
    vars(torch)["save"] = torch.serialization.save


def tell_copies() -> None:
    """Called before each step, and at exit."""
    if _copied:
        training_loop.tell(wire.Copied(_fingerprints(), {x: _written.get(x) for x in _copied}))
        _copied.clear()
        _written.clear()


def _fingerprints() -> list[int]:
    return [x for x in _copied.values() if x]


def _is_watched() -> bool:
    """A trainer that hpd is attached to says for itself which model it keeps."""
    return training_loop.has_stepped and channel.trainer_origin is None and training_loop.is_heard()


def _noting(copy: Any) -> Any:
    @functools.wraps(copy)
    def noted(*arguments: Any, **options: Any) -> Any:
        is_part = bool(options.get("prefix"))  # of a `state_dict`
        if not is_part and len(_copied) < _MOST_SITES and _is_watched():
            site = _site()
            if not _copied.get(site):
                is_model = arguments and isinstance(arguments[0], sys.modules["torch"].nn.Module)
                _copied[site] = _fingerprint(arguments[0]) if is_model else None
            if arguments[1:] and isinstance(arguments[1], (str, os.PathLike)):
                _written[site] = os.fsdecode(os.path.abspath(arguments[1]))
        return copy(*arguments, **options)

    return noted


def _site() -> int:
    """The whole stack counts, as one function may save both the best model and the last."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in walk_stack(sys._getframe())
        if not parameter_receipts.module_of(frame).startswith(_PLUMBING)
    ]
    return hash(tuple(places))


def _fingerprint(model: Any) -> int | None:
    """Few tensors are read, as a moving average takes a copy at every step."""
    sample = fingerprints.weights(model, is_trainable=True, most=4)
    return hash(tuple(sample)) if sample else None
