"""Reports the logs of a Keras model's epochs and evaluations, and sees which weights it keeps."""

from __future__ import annotations

import weakref
from types import ModuleType
from typing import Any

from hpd.trial import channel, early_exit, intercept, training_progress, wire
from hpd.trial.constants import CLAIMS
from hpd.trial.data_and_weight_fingerprints import is_same_data, number_of
from hpd.trial.files import wrappers
from hpd.trial.integrations import loggers, tensorboard
from hpd.trial.patching import around, wrap

_NAME = "Keras"
#: Where `fit` takes it, after `x`.
_VALIDATION_AT = 6
_MOST_INPUTS = 16  # a longer list holds rows


class _Training:
    """A model's, however many calls of `fit` it takes."""

    def __init__(self, number: int) -> None:
        self.name = str(number)
        self.epoch = -1
        self.splits: dict[str, Any] = {}  # the data that `fit` had
        self.restored: dict[str, float] = {}  # the scores of weights that have been put back
        self.saved: dict[str, float] = {}  # the scores of what `save_best_only` last saved


_trainings: weakref.WeakKeyDictionary[Any, _Training] = weakref.WeakKeyDictionary()
_models_seen = 0
_has_fitted = False
#: The logs of the latest evaluation, which `evaluate` itself gives without their names.
_evaluated: dict[str, Any] = {}
#: Those of the latest epoch, with what the script's callbacks have added to them.
_epoch_logs: dict[str, Any] = {}


def watch_history(module: ModuleType) -> None:
    @around(module.History, "on_epoch_end")
    def on_epoch_end(original: Any, self: Any, epoch: int, logs: Any = None) -> None:
        global _epoch_logs
        original(self, epoch, logs)
        _epoch_logs = logs or {}


def watch_callbacks(module: ModuleType) -> None:
    """Listens on the dispatcher, which serves every backend and leaves the callbacks alone."""

    @around(module.CallbackList, "on_epoch_end")
    def on_epoch_end(original: Any, self: Any, epoch: int, logs: Any = None) -> None:
        global _epoch_logs
        _epoch_logs = logs or {}
        savers = [(x, x.best) for x in self.callbacks if getattr(x, "save_best_only", False)]
        original(self, epoch, logs)
        if self.model is None or not loggers.is_in_trial():
            return
        training, values = _training_of(self.model), channel.numbers_in(_epoch_logs)
        training.epoch = max(epoch, training.epoch + 1)
        if any(x.best != best and str(x.monitor).startswith("val_") for x, best in savers):
            training.saved = values
        try:
            loggers.report(_NAME, training.name, training.epoch, values)
        except early_exit.Leaving:
            self.on_train_end(logs)  # where callbacks close their logs
            raise

    @around(module.CallbackList, "on_train_end")
    def on_train_end(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        if self.model is not None and (saved := _training_of(self.model).saved):
            training_progress.tell(wire.Restored(saved))
        original(self, *arguments, **options)

    @around(module.CallbackList, "on_test_end")
    def on_test_end(original: Any, self: Any, logs: Any = None) -> None:
        global _evaluated
        original(self, logs)
        _evaluated = logs or {}


def watch_model(module: ModuleType) -> None:
    @around(module.Model, "fit")
    def fit(original: Any, self: Any, x: Any = None, *rest: Any, **named: Any) -> Any:
        global _has_fitted
        given = [*rest[_VALIDATION_AT : _VALIDATION_AT + 1], named.get("validation_data")][0]
        validation = _data(*given) if isinstance(given, (tuple, list)) and given else _data(given)
        training, _has_fitted = _training_of(self), True
        training.splits = {"val": validation, "train": _data(x, *rest, **named)}
        training.saved, training.restored = {}, {}
        _mute_progress_bar()
        return original(self, x, *rest, **named)

    @around(module.Model, "evaluate")
    def evaluate(original: Any, self: Any, x: Any = None, *rest: Any, **named: Any) -> Any:
        if "_use_cached_eval_dataset" in named:  # `fit` is validating
            return original(self, x, *rest, **named)
        _mute_progress_bar()
        result = original(self, x, *rest, **named)
        if not loggers.is_in_trial():
            return result
        training, data = _training_of(self), _data(x, *rest, **named)
        run, step = training.name, loggers.as_step(training.epoch)
        if _has_fitted or intercept.has_trained:
            known = (name for name, each in training.splits.items() if is_same_data(data, each))
            split = next(known, "test")
            number = number_of(data) if split == "test" else 1
            label = f"test set {number}" if number > 1 else ""
            loggers.report(_NAME, run, step, _evaluated, split, label)
        else:
            before = wire.Origin(CLAIMS["other baseline"], "logged before training")
            loggers.send(_NAME, None, channel.numbers_in(_evaluated), before, run)
        return result

    def save(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        if self in _trainings and (scores := _trainings[self].restored):
            training_progress.tell(wire.Restored(scores, is_saved=True))
        return result

    wrap(module.Model, "save", save)
    wrap(module.Model, "save_weights", save)


def _data(x: Any, y: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    """A data set in a form that can be compared, as a script may slice or load it anew."""

    def parts(given: Any) -> Any:
        if isinstance(given, (list, tuple)) and len(given) <= _MOST_INPUTS:
            return dict(enumerate(given))
        if hasattr(given, "batch_sampler"):  # a DataLoader, whose sampler may choose the rows
            return {"rows": given.dataset, "chosen": getattr(given.sampler, "indices", None)}
        return given

    return {"x": parts(x), "y": parts(y)}


def watch_tensorboard(module: ModuleType) -> None:
    @around(module.TensorBoard, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        self.log_dir = tensorboard.for_this_trial(self.log_dir)


def _training_of(model: Any) -> _Training:
    global _models_seen
    if model not in _trainings:
        _models_seen += 1
        _trainings[model] = _Training(_models_seen)
    return _trainings[model]


def _mute_progress_bar() -> None:
    """It prints rounded values, and at each batch those of the epoch so far."""
    if channel.is_first_rank():
        channel.ask(wire.Mute("s/step - "))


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
            restored = _training_of(self.model).restored = channel.numbers_in(scores)
            training_progress.tell(wire.Restored(restored))
