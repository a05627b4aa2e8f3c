"""Sees a Keras model begin to train, and go back to its best weights."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from hpd.trial import channel, intercept, training_progress, wire
from hpd.trial.files import wrappers
from hpd.trial.patching import around


def watch_steps(module: ModuleType) -> None:
    @around(module.BaseOptimizer, "apply")
    def apply(original: Any, *arguments: Any, **options: Any) -> Any:
        intercept.has_trained = True
        wrappers.begin_training()
        return original(*arguments, **options)


def watch_early_stopping(module: ModuleType) -> None:
    @around(module.EarlyStopping, "on_train_end")
    def on_train_end(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        history = getattr(self.model, "history", None)
        if self.restore_best_weights and history and self.best_epoch in history.epoch:
            at, epochs = history.epoch.index(self.best_epoch), len(history.epoch)
            scores = {name: x[at] for name, x in history.history.items() if len(x) == epochs}
            training_progress.tell(wire.Restored(channel.numbers_in(scores)))
