"""Sees a script copy its model's weights and load them back, as early stopping does.

The shim knows what was reported while each copy's weights were in force. A trial that goes back to
a copy, or that saves only its best, then has the value of that model.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.hooks import fingerprints, loops

_MOST_MODELS = 4


def watch_torch(module: ModuleType) -> None:
    kind = module.Module
    save, load, pickle = kind.state_dict, kind.load_state_dict, kind.__reduce_ex__

    @functools.wraps(save)
    def state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        if not options.get("prefix") and len(loops.copied) < _MOST_MODELS:  # not for its parts
            _note_copy(self)
        return save(self, *arguments, **options)

    def reduce_ex(self: Any, protocol: int) -> Any:
        """For `deepcopy(model)` and `torch.save(model)`, which come to its parts next."""
        if not loops.copied:
            _note_copy(self)
        return pickle(self, protocol)

    @functools.wraps(load)
    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        result = load(self, *arguments, **options)
        if _is_watched() and (fingerprint := _fingerprint(self)):
            loops.tell_copies()
            loops.tell("loaded", fingerprint=fingerprint)
        return result

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict
    kind.__reduce_ex__ = reduce_ex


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
            loops.tell("restored", scores={x: y for x, y in numbers.items() if y is not None})

    module.EarlyStopping.on_train_end = on_train_end


def _is_watched() -> bool:
    """A trainer that hpd is attached to says for itself which model it keeps."""
    return loops.has_stepped and channel.training is None and loops.is_heard()


def _note_copy(model: Any) -> None:
    if _is_watched() and (fingerprint := _fingerprint(model)):
        loops.copied.append(fingerprint)


def _fingerprint(model: Any) -> int | None:
    """Few tensors are read, as a moving average takes a copy at every step."""
    sample = fingerprints.weights(model, is_trainable=True, most=4)
    return hash(tuple(sample)) if sample else None
