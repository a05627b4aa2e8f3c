"""Observes which training and which data set each of a Trainer's figures comes from.

A `train` call goes on with an earlier training if it starts from weights that this one produced,
and has the same validation set. Any other is a new training, as a fold or another seed is.
"""

from __future__ import annotations

import math
import os
import re
import weakref
from types import ModuleType
from typing import Any

from hpd.trial import channel, training_progress
from hpd.trial.data_and_weight_fingerprints import is_same_data, number_of, weights
from hpd.trial.patching import around, wrap
from hpd.trial.training_progress import origin
from hpd.trial.wire import Origin

#: So many batches in a row without a finite loss are no longer the odd bad batch.
_BAD_RUN = 5


class Training:
    def __init__(self, number: int) -> None:
        self.number = number
        self.validation: Any = None
        self.produced: set[tuple[float, ...]] = set()
        self.final: list[tuple[float, ...]] = []  # the weights with which `train` returned
        self.progress = 0.0
        self.has_stepped = False

    def may_validate_on(self, data: Any) -> bool:
        is_open = self.validation is None or data is None
        return is_open or is_same_data(self.validation, data)


class Run:
    """One `train` call."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.training: Training | None = None
        self._first: list[tuple[float, ...]] = []
        self._offset = 0.0
        self._bad_run = 0
        self._is_window_bad: bool | None = None  # no finite loss since the last log

    def source(self) -> tuple[Origin, float | None]:
        training = self.training
        if training is None or not training.has_stepped:
            return origin("baseline", training.number if training else 0, "before training"), None
        return origin("reported", training.number), training.progress

    def on_event(self, event: str, args: Any, state: Any) -> None:
        if event == "on_train_begin":
            self._begin(args, state)
        if self.training is None:
            return
        if event == "on_step_end" or (event == "on_train_begin" and state.global_step):
            self.training.has_stepped = True
            self.training.progress = self._offset + _progress(args, state)
        elif event in ("on_save", "on_train_end"):
            self.training.has_stepped = True
            now = weights(self.trainer.model, is_trainable=True)
            self.training.produced |= set(now) - set(self._first)
            self.training.final = now

    def on_loss(self, loss: Any) -> None:
        is_bad = not math.isfinite(channel.as_number(loss) or 0)
        self._bad_run = (self._bad_run + 1) * is_bad
        self._is_window_bad = is_bad and self._is_window_bad is not False

    def unmask(self, values: dict[str, float]) -> None:
        """Trainer logs a loss that is NaN as 0, or as the mean of the batches before it."""
        if "loss" in values:
            if self._is_window_bad or (self._bad_run and self._is_broken()):
                values["loss"] = math.nan
            self._is_window_bad = None
        if "train_loss" in values and self._is_broken():
            values["train_loss"] = math.nan

    def on_restored(self, state: Any) -> None:
        """`load_best_model_at_end` has made the best checkpoint's figures the trial's."""
        step = re.search(r"(\d+)/*$", str(state.best_model_checkpoint))
        rows = [x for x in state.log_history if step and x.get("step") == int(step[1])]
        rows.sort(key=lambda row: state.best_metric in row.values())  # its own set's goes last
        picks = {
            spelling: number
            for row in rows
            for name, number in channel.numbers_in(row).items()
            if name.startswith("eval_")
            for spelling in (name, name.replace("_", "/", 1))  # as it is logged to W&B
        }
        channel.summarize(picks, weights="restored")

    def _begin(self, args: Any, state: Any) -> None:
        trainer = self.trainer
        unsaved = _trainings[-1] if _trainings and not _trainings[-1].produced else None
        earlier = _training_of(trainer.model) or unsaved
        if earlier and earlier.may_validate_on(trainer.eval_dataset):
            self.training, self._offset = earlier, earlier.progress - _progress(args, state)
        else:
            self.training = Training(len(_trainings) + 1)
            _trainings.append(self.training)
        if trainer.eval_dataset is not None:
            self.training.validation = trainer.eval_dataset
        _trained[trainer] = self.training
        if not state.global_step:  # else it has been given weights that training produced
            self._first = weights(trainer.model, is_trainable=True)

    def _is_broken(self) -> bool:
        sample = weights(self.trainer.model, is_trainable=True)
        is_finite = all(math.isfinite(number) for numbers in sample for number in numbers)
        return self._bad_run >= _BAD_RUN or not is_finite


#: The `train` call that is under way.
current: Run | None = None
#: Whether `evaluate` is running, outside any callback. A call within it is then part of it.
is_evaluating = False
_trainings: list[Training] = []
_trained: weakref.WeakKeyDictionary[Any, Training] = weakref.WeakKeyDictionary()


def watch(module: ModuleType) -> None:
    """Subclasses replace these methods, so each class is attached to as it is first used."""

    @around(module.Trainer, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        for name, handler in _HANDLERS.items() if "HPD_CHANNEL" in os.environ else ():
            if not hasattr(getattr(type(self), name), "has_origin"):
                wrap(type(self), name, handler).has_origin = True
        original(self, *arguments, **options)


def _train(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    global current
    before = current, channel.trainer_origin
    current = Run(self)
    channel.trainer_origin = current.source
    try:
        return original(self, *arguments, **options)
    finally:
        current, channel.trainer_origin = before


def _step(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    loss = original(self, *arguments, **options)
    if current and self.args.logging_nan_inf_filter:  # which has waited for the card already
        current.on_loss(loss)
    return loss


def _evaluate(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
    global is_evaluating
    if is_evaluating:
        return original(self, *arguments, **options)
    given = [*arguments[:1], options.get("eval_dataset"), options.get("test_dataset")]
    data = next((x for x in given if x is not None and not isinstance(x, str)), None)
    source = _source(self, self.eval_dataset if data is None else data, data is None)
    before, channel.trainer_origin, is_evaluating = channel.trainer_origin, lambda: source, True
    try:
        return original(self, *arguments, **options)
    finally:
        channel.trainer_origin, is_evaluating = before, False


_HANDLERS = {"train": _train, "training_step": _step, "evaluate": _evaluate, "predict": _evaluate}


def _source(trainer: Any, data: Any, is_own: bool) -> tuple[Origin, float | None]:
    is_under_way = current is not None and current.trainer is trainer
    training = _trained.get(trainer) or _training_of(trainer.model)
    validation = training.validation if training else trainer.eval_dataset
    sets = [validation, *(validation.values() if isinstance(validation, dict) else ())]
    is_own = (is_own and is_under_way) or any(is_same_data(data, x) for x in sets)
    number, progress = (training.number, training.progress) if training else (0, None)
    if training and training.has_stepped and is_own:
        if not is_under_way and training.final != weights(trainer.model, is_trainable=True):
            channel.summarize({}, weights="changed")  # pruned, say, or quantized
        return origin("reported", number), progress
    is_trained = training.has_stepped if training else training_progress.has_stepped or _trainings
    if not is_trained and is_own:
        return origin("baseline", number, "before training"), None
    if is_trained and data is trainer.train_dataset:
        return origin("train", number, "training set"), None
    name = f"data set {number_of(data)}"
    if not is_trained:
        return origin("other baseline", number, f"{name}, before training"), None
    kind = "reported" if is_own and not _trainings else "other"  # a loop of its own has trained
    return origin(kind, number, name), progress


def _training_of(model: Any) -> Training | None:
    found = set(weights(model)) if _trainings else set()
    return next((x for x in reversed(_trainings) if x.produced & found), None)


def _progress(args: Any, state: Any) -> float:
    """Counts in the unit of the training's length, so that it is the same for any batch size."""
    return float(state.global_step if args.max_steps > 0 else state.epoch or 0)
