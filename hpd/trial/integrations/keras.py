"""Sees a Keras model begin to train, and go back to its best weights."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from hpd.trial import channel, intercept, training_loop, wire
from hpd.trial.files import wrappers


def watch_steps(module: ModuleType) -> None:
    step = module.BaseOptimizer.apply

    @functools.wraps(step)
    def apply(*arguments: Any, **options: Any) -> Any:
        intercept.has_trained = True
        wrappers.begin_training()
        return step(*arguments, **options)

    module.BaseOptimizer.apply = apply


def watch_early_stopping(module: ModuleType) -> None:
    end = module.EarlyStopping.on_train_end

    @functools.wraps(end)
    def on_train_end(self: Any, *arguments: Any, **options: Any) -> None:
        end(self, *arguments, **options)
        history = getattr(self.model, "history", None)
        if self.restore_best_weights and history and self.best_epoch in history.epoch:
            at, epochs = history.epoch.index(self.best_epoch), len(history.epoch)
            scores = {name: x[at] for name, x in history.history.items() if len(x) == epochs}
            training_loop.tell(wire.Restored(channel.numbers_in(scores)))

    module.EarlyStopping.on_train_end = on_train_end
