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

from hpd.trial import channel
from hpd.trial.integrations import fingerprints, receipts, training_loops

_MOST_SITES = 16
_PLUMBING = ("torch.", "hpd.", "copy", "pickle", "shutil")


def watch_torch(torch: ModuleType) -> None:
    kind = torch.nn.Module
    load = kind.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        before = _is_watched() and _fingerprint(self)
        result = load(self, *arguments, **options)
        if before and (after := _fingerprint(self)):
            copies, training_loops.copied = (
                training_loops.copied,
                dict.fromkeys(training_loops.copied),
            )
            told = {"copies": [x for x in copies.values() if x], "is_unchanged": after == before}
            training_loops.tell("loaded", fingerprint=after, **told)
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


def watch_keras(module: ModuleType) -> None:
    end = module.EarlyStopping.on_train_end

    @functools.wraps(end)
    def on_train_end(self: Any, *arguments: Any, **options: Any) -> None:
        end(self, *arguments, **options)
        history = getattr(self.model, "history", None)
        if self.restore_best_weights and history and self.best_epoch in history.epoch:
            at = history.epoch.index(self.best_epoch)
            rows = [(x, y) for x, y in history.history.items() if len(y) == len(history.epoch)]
            numbers = {name: channel.as_number(values[at]) for name, values in rows}
            training_loops.tell(
                "restored", scores={x: y for x, y in numbers.items() if y is not None}
            )

    module.EarlyStopping.on_train_end = on_train_end


def _is_watched() -> bool:
    """A trainer that hpd is attached to says for itself which model it keeps."""
    return training_loops.has_stepped and channel.training is None and training_loops.is_heard()


def _noting(copy: Any) -> Any:
    @functools.wraps(copy)
    def noted(*arguments: Any, **options: Any) -> Any:
        is_part = bool(options.get("prefix"))  # of a `state_dict`
        if not is_part and len(training_loops.copied) < _MOST_SITES and _is_watched():
            site = _site()
            if not training_loops.copied.get(site):
                is_model = arguments and isinstance(arguments[0], sys.modules["torch"].nn.Module)
                training_loops.copied[site] = _fingerprint(arguments[0]) if is_model else None
            if arguments[1:] and isinstance(arguments[1], (str, os.PathLike)):
                training_loops.written[site] = os.fsdecode(os.path.abspath(arguments[1]))
        return copy(*arguments, **options)

    return noted


def _site() -> int:
    """The whole stack counts, as one function may save both the best model and the last."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in walk_stack(sys._getframe())
        if not receipts.module_of(frame).startswith(_PLUMBING)
    ]
    return hash(tuple(places))


def _fingerprint(model: Any) -> int | None:
    """Few tensors are read, as a moving average takes a copy at every step."""
    sample = fingerprints.weights(model, is_trainable=True, most=4)
    return hash(tuple(sample)) if sample else None
