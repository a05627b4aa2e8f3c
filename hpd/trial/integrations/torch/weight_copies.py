"""Sees a script copy its model's weights and load them back, as early stopping does.

The shim knows what was reported while each copy's weights were in force. A trial that goes back to
a copy, or that saves its best, then has the value of that model.
"""

from __future__ import annotations

import os
import shutil
import sys
from types import ModuleType
from typing import Any

from hpd.trial import channel, training_progress, wire
from hpd.trial.data_and_weight_fingerprints import weights
from hpd.trial.parameter_receipts import module_of
from hpd.trial.patching import around, stack, wrap

_MOST_SITES = 16
_PLUMBING = ("torch.", "hpd.", "copy", "pickle", "shutil")
#: The places that have copied or saved since the last step, each with its model's fingerprint.
_copied: dict[int, int | None] = {}
#: The file that each of them wrote, if any.
_written: dict[int, str] = {}


def watch(torch: ModuleType) -> None:
    kind = torch.nn.Module

    @around(kind, "load_state_dict")
    def load_state_dict(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        before = _is_watched() and _fingerprint(self)
        result = original(self, *arguments, **options)
        if before and (after := _fingerprint(self)):
            training_progress.tell(wire.Loaded(after, after == before, _fingerprints()))
            _copied.update(dict.fromkeys(_copied))
        return result

    wrap(kind, "state_dict", _note_copy)
    wrap(kind, "__reduce_ex__", _note_copy)  # for `deepcopy(model)` and `pickle`
    wrap(torch.jit.RecursiveScriptModule, "save", _note_copy)
    wrap(shutil, "_samefile", _note_copy)  # `copyfile` calls it, however that was imported
    vars(torch)["save"] = wrap(torch.serialization, "save", _note_copy)


def tell_copies() -> None:
    """Called before each step, and at exit."""
    if _copied:
        training_progress.tell(wire.Copied(_fingerprints(), {x: _written.get(x) for x in _copied}))
        _copied.clear()
        _written.clear()


def _fingerprints() -> list[int]:
    return [x for x in _copied.values() if x]


def _is_watched() -> bool:
    """A trainer that hpd is attached to says for itself which model it keeps."""
    is_own_loop = training_progress.has_stepped and channel.trainer_origin is None
    return is_own_loop and training_progress.is_heard()


def _note_copy(original: Any, *arguments: Any, **options: Any) -> Any:
    is_part = bool(options.get("prefix"))  # of a `state_dict`
    if not is_part and len(_copied) < _MOST_SITES and _is_watched():
        site = _site()
        if not _copied.get(site):
            is_model = arguments and isinstance(arguments[0], sys.modules["torch"].nn.Module)
            _copied[site] = _fingerprint(arguments[0]) if is_model else None
        if arguments[1:] and isinstance(arguments[1], (str, os.PathLike)):
            _written[site] = os.fsdecode(os.path.abspath(arguments[1]))
    return original(*arguments, **options)


def _site() -> int:
    """The whole stack counts, as one function may save both the best model and the last."""
    frames = [x for x in stack() if not module_of(x).startswith(_PLUMBING)]
    return hash(tuple((x.f_code.co_filename, x.f_lineno) for x in frames))


def _fingerprint(model: Any) -> int | None:
    """Few tensors are read, as a moving average takes a copy at every step."""
    sample = weights(model, is_trainable=True, most=4)
    return hash(tuple(sample)) if sample else None
