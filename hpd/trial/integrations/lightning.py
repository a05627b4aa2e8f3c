"""Reports what a LightningModule logs, at the end of each evaluation and each training epoch.

As with a Transformers Trainer, a fit goes on with the training before it if it starts from weights
that this one produced, and has the same validation set. Any other is a new training.
"""

from __future__ import annotations

import math
import os
from types import ModuleType
from typing import Any

from hpd.trial import channel, early_exit
from hpd.trial.data_and_weight_fingerprints import is_same_data, number_of, weights
from hpd.trial.files import wrappers
from hpd.trial.parameter_receipts import module_of
from hpd.trial.patching import around, stack
from hpd.trial.training_progress import origin
from hpd.trial.wire import Origin

_EVENTS = ("on_train_start", "on_train_epoch_end", "on_validation_end", "on_test_end")
_TUNERS = (".tuner.lr_finder", ".tuner.batch_size_scaling")
#: Each loader's data set, by the loader's place and the rows that its sampler keeps to.
_Data = dict[tuple[int, ...], Any]


class _Training:
    def __init__(self, number: int) -> None:
        self.number = number
        self.validation: _Data | None = None
        self.validated: set[str] = set()  # the names that validation logs
        self.first: set[tuple[float, ...]] = set()
        self.produced: set[tuple[float, ...]] = set()
        self.step = 0
        self.progress = self.offset = 0.0
        self.is_unchecked = True  # the current fit has yet to validate

    def may_own(self, model: Any) -> bool:
        """Whether it has begun, and has produced the model's weights, or none so far."""
        if not self.produced:
            return self.number > 0
        return not self.produced.isdisjoint(weights(model))

    def remember(self, model: Any) -> None:
        self.produced |= set(weights(model, is_trainable=True)) - self.first


_training = _Training(0)


def watch(module: ModuleType) -> None:
    """Listens on the dispatcher, which leaves the script's callbacks alone."""

    @around(module, "_call_callbacks_on_save_checkpoint")
    def on_save_checkpoint(original: Any, trainer: Any, *rest: Any, **named: Any) -> None:
        original(trainer, *rest, **named)
        if _training.number and trainer.training and _is_real_run(trainer):
            _training.remember(trainer.lightning_module)

    @around(module, "_call_callback_hooks")
    def call_callback_hooks(
        original: Any, trainer: Any, hook_name: str, *rest: Any, **named: Any
    ) -> None:
        original(trainer, hook_name, *rest, **named)
        # At an epoch's end callbacks are called twice, and all has been logged by the second time.
        is_early = named.get("monitoring_callbacks") is False
        if hook_name not in _EVENTS or is_early or not _is_real_run(trainer):
            return
        # Every rank must ask for the values, since they may be reduced across the ranks.
        values = None if hook_name == "on_train_start" else _logged(trainer)
        if not trainer.is_global_zero:
            return
        if values is None:
            _begin(trainer)
        elif trainer.state.fn == "fit":
            _report_fit(trainer, values)
        else:
            early_exit.report(_training.step, values, origin=_origin_outside_a_fit(trainer))


def _is_real_run(trainer: Any) -> bool:
    """The tuner's search for a rate or a batch size also fits."""
    if "HPD_CHANNEL" not in os.environ or trainer.sanity_checking:
        return False
    return not any(module_of(frame).endswith(_TUNERS) for frame in stack())


def _logged(trainer: Any) -> dict[str, float]:
    """`callback_metrics` also holds what other loops logged long ago."""
    known = trainer.callback_metrics
    own = [x.meta.name for x in trainer._results.values() if not x.has_reset]
    names = [name + ending for name in own for ending in ("", "_epoch")]
    return channel.numbers_in({name: known[name] for name in names if name in known})


def _begin(trainer: Any) -> None:
    global _training
    model = trainer.lightning_module
    if not _training.may_own(model):
        _training = _Training(_training.number + 1)
    _training.first = set(weights(model, is_trainable=True))
    _training.offset, _training.is_unchecked = _training.progress - _progress(trainer), True


def _report_fit(trainer: Any, values: dict[str, float]) -> None:
    global _training
    if trainer.validating and _training.is_unchecked:
        data = _data_of(trainer)
        if _training.validation is not None and not is_same_data(_training.validation, data):
            first, _training = _training.first, _Training(_training.number + 1)
            _training.first = first
        _training.validation, _training.is_unchecked = data, False
    training = _training
    training.remember(trainer.lightning_module)
    training.step, training.progress = trainer.global_step, training.offset + _progress(trainer)
    if trainer.validating:
        training.validated.update(values)
    elif shared := {name: values.pop(name) for name in training.validated & values.keys()}:
        channel.report(training.step, shared, origin("train", training.number, "training set"))
    early_exit.report(training.step, values, origin("reported", training.number), training.progress)


def _progress(trainer: Any) -> float:
    """Counts in the unit of the training's length, so that it is the same for any batch size."""
    if trainer.max_steps > 0:
        return float(trainer.global_step)
    batches = trainer.num_training_batches
    done = trainer.fit_loop.epoch_loop.batch_progress.current.processed
    share = done / batches if 0 < batches < math.inf else bool(done)
    return float(trainer.current_epoch + share)


def _origin_outside_a_fit(trainer: Any) -> Origin:
    training, data = _training, _data_of(trainer)
    is_trained = training.may_own(trainer.lightning_module)
    if is_trained and is_same_data(training.validation, data):
        return origin("reported", training.number)
    name = f"{'test' if trainer.testing else 'data'} set {number_of(data)}"
    if is_trained:
        is_validation = trainer.validating and training.validation is None
        return origin("reported" if is_validation else "other", training.number, name)
    kind = "other baseline" if trainer.testing else "baseline"
    return origin(kind, 0, f"{name}, before training")


def _data_of(trainer: Any) -> _Data:
    found = {}
    for at, loader in enumerate(trainer._active_loop._combined_loader.flattened):
        rows = getattr(getattr(loader, "sampler", None), "indices", ())
        found[(at, *map(int, rows))] = getattr(loader, "dataset", loader)
    return found


def redirect_output(module: ModuleType) -> None:
    """Gives a run's folder a place in the trial's own."""

    @around(module.Trainer, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        asked = os.fspath(options.get("default_root_dir") or ".")
        if wrappers.writer and os.path.abspath(asked) == os.getcwd():
            for name in ("lightning_logs", "checkpoints"):  # and not all of the project
                wrappers.move_folder(name, is_made=False)
            options["default_root_dir"] = os.environ["HPD_TRIAL_DIR"]
        elif wrappers.writer and "://" not in asked:
            options["default_root_dir"] = wrappers.move_folder(asked)
        original(self, *arguments, **options)
