"""Reports what a LightningModule logs, each value with the training and data that it comes from.

As with a Transformers Trainer, a fit goes on with the training before it if it starts from weights
that this one produced, and has the same validation set. Any other is a new training.
"""

from __future__ import annotations

import math
import os
from typing import Any

from hpd.trial import channel, early_exit, wire
from hpd.trial.constants import base_name
from hpd.trial.data_and_weight_fingerprints import is_same_data, number_of, weights
from hpd.trial.integrations.lightning import saved_models
from hpd.trial.integrations.torch.distributed import agreed
from hpd.trial.training_progress import as_trainer, origin
from hpd.trial.wire import Origin

#: Each loader's data set, by the loader's place and the rows that its sampler keeps to.
_Data = dict[tuple[int, ...], Any]


class _Training:
    def __init__(self, number: int) -> None:
        self.number = number
        self.validation: _Data | None = None
        self.validated: set[str] = set()  # the names that validation logs
        self.produced: set[tuple[float, ...]] = set()
        self.step = 0
        self.progress = 0.0

    def may_own(self, model: Any) -> bool:
        """Whether it has begun, and has produced the model's weights, or none so far."""
        if not self.produced:
            return self.number > 0
        return not self.produced.isdisjoint(weights(model))


_latest = _Training(0)


class Reports:
    """Those of one `fit` call. Every rank takes part, as values may be reduced across the ranks."""

    def __init__(self, trainer: Any, models: saved_models.Models) -> None:
        self._trainer, self.models, self._training = trainer, models, _latest
        self._first: set[tuple[float, ...]] = set()
        self._offset = 0.0
        self._validated: set[str] | None = None  # until it has validated, or checked its sanity
        self._is_checked = False  # its validation set has been compared with the training's
        self._logged_at = self._stepped_at = -1
        #: Training's values under the objective's name, until it is known if validation uses that.
        self._held: list[tuple[int, float, dict[str, float]]] = []
        self.has_objective = False

    @property
    def origin(self) -> Origin:
        return origin("reported", self._training.number)

    def begin(self) -> None:
        trainer = self._trainer
        if not self._training.may_own(trainer.lightning_module):
            self._begin_another()
        self._first = set(weights(trainer.lightning_module, is_trainable=True))
        self._offset = self._training.progress - _progress(trainer)
        self._stepped_at = trainer.global_step
        saved_models.disown(trainer.is_global_zero)

    def state(self) -> dict[str, Any]:
        own = {x: vars(self)[x] for x in ("_first", "_offset", "_validated", "_held", "_logged_at")}
        training = {**vars(self._training), "validation": None}
        return {"own": own, "training": training, "models": self.models.state()}

    def restore(self, state: dict[str, Any], is_clone: bool) -> None:
        vars(self).update(state["own"])
        vars(self._training).update(state["training"])
        self.models.restore(state["models"], is_clone)
        if (loop := self._trainer.fit_loop.epoch_loop.val_loop)._combined_loader is not None:
            self._training.validation, self._is_checked = _data_of(loop), True

    def after_batch(self, is_wanted: bool) -> None:
        """Reading a value waits for the card, so that is done only where loggers do it too."""
        trainer = self._trainer
        channel.run_watchers()
        before, self._stepped_at = self._stepped_at, trainer.global_step
        is_due = is_wanted or trainer._logger_connector.should_update_logs
        if is_due and before != trainer.global_step:
            self._report_training(self._of_this_step())

    def after_epoch(self) -> None:
        self._remember()
        self._report_training({**self._of_this_step(), **_of_this_epoch(self._trainer)})
        if not self._trainer.enable_validation:
            channel.tell(wire.Stage("exercised"))

    def on_validated_weights(self) -> None:
        """By the validation's end, a callback may have swapped its average out again."""
        if not self._trainer.sanity_checking:
            self._check_validation_set()
            self._remember()

    def after_validation(self) -> None:
        trainer = self._trainer
        self._validated = (self._validated or set()) | set(_epoch_names(trainer._results))
        if trainer.sanity_checking:
            return
        self._training.validated |= self._validated
        self._report_training({})
        self._report(_of_this_epoch(trainer))
        channel.run_watchers()
        channel.tell(wire.Stage("exercised"))

    def on_saved(self, path: str) -> None:
        self._remember()
        self.models.on_saved(path)

    def announce(self) -> None:
        self.models.announce(self.origin)

    def end(self) -> None:
        self._validated = self._validated or set()
        self._report_training({})
        self._remember()
        self.models.end(self.origin)

    def _begin_another(self) -> None:
        global _latest
        self._training = _latest = _Training(_latest.number + 1)

    def _check_validation_set(self) -> None:
        if not self._is_checked:
            data, known = _data_of(self._trainer._active_loop), self._training.validation
            if known is not None and not is_same_data(known, data):
                self._begin_another()
                self._offset = 0.0
            self._training.validation, self._is_checked = data, True

    def _remember(self) -> None:
        now = weights(self._trainer.lightning_module, is_trainable=True)
        self._training.produced |= set(now) - self._first
        self.models.on_weights()

    def _of_this_step(self) -> dict[str, float]:
        trainer = self._trainer
        if self._logged_at == trainer.global_step:
            return {}
        self._logged_at, results = trainer.global_step, trainer._results
        logged = (x for x in results.values() if x.meta.on_step and not x.has_reset)
        return channel.numbers_in(
            {results._forked_name(x, True)[1]: x._forward_cache for x in logged}
        )

    def _report_training(self, values: dict[str, float]) -> None:
        """A name that validation logs too is the validation's."""
        trainer, metric = self._trainer, base_name(os.environ.get("HPD_METRIC", ""))
        now = trainer.global_step, self._offset + _progress(trainer)
        if self._validated is None and trainer.enable_validation:
            if "train" not in metric:
                self._held.append((*now, {metric: values.pop(metric)} if metric in values else {}))
            self._report(values)
            return
        batches, self._held = [*self._held, (*now, values)], []
        for step, progress, some in batches:
            names = (self._training.validated | (self._validated or set())) & some.keys()
            shared = {name: some.pop(name) for name in names}
            if shared and trainer.is_global_zero:
                with as_trainer(origin("train", self._training.number, "training set")):
                    channel.report(step, shared)
            self._report(some, (step, progress))

    def _report(self, values: dict[str, float], when: tuple[int, float] | None = None) -> None:
        trainer, training = self._trainer, self._training
        step, progress = when or (trainer.global_step, self._offset + _progress(trainer))
        training.step, training.progress = step, progress
        self.has_objective |= base_name(os.environ.get("HPD_METRIC", "")) in values
        if step == trainer.global_step:
            self.models.on_scores(values)
        self.announce()  # first, as a trial that is pruned leaves at its report
        _report(trainer, step, values, self.origin, progress)


def report_evaluation(trainer: Any) -> None:
    """For `validate` and `test`."""
    training, data = _latest, _data_of(trainer._active_loop)
    values, is_trained = _of_this_epoch(trainer), training.may_own(trainer.lightning_module)
    if is_own := is_trained and is_same_data(training.validation, data):
        source = origin("reported", training.number)
    else:
        name = f"{'test' if trainer.testing else 'data'} set {number_of(data)}"
        if is_trained:
            is_validation = trainer.validating and training.validation is None
            source = origin("reported" if is_validation else "other", training.number, name)
        else:
            kind = "other baseline" if trainer.testing else "baseline"
            source = origin(kind, 0, f"{name}, before training")
    saved_models.disown(trainer.is_global_zero)
    _report(trainer, training.step, values, source, None)
    saved_models.on_evaluated(trainer.lightning_module, values, is_own)


def _report(
    trainer: Any, step: int, values: dict[str, float], source: Origin, progress: float | None
) -> None:
    """The ranks of a pruned trial leave together, since on its way out one may wait for another."""
    is_pruned = False
    try:
        if trainer.is_global_zero and values:
            with as_trainer(source, progress):
                early_exit.report(step, values)
    except early_exit.Leaving:
        is_pruned = True
    if os.environ.get("HPD_JUDGED") == "1":
        is_pruned = agreed(is_pruned, trainer.world_size, trainer.strategy.root_device)
    if is_pruned:
        raise early_exit.Leaving(0)


def _epoch_names(results: Any) -> list[str]:
    logged = (x for x in results.values() if x.meta.on_epoch and not x.has_reset)
    return [name for x in logged for name in results._forked_name(x, False)]


def _of_this_epoch(trainer: Any) -> dict[str, float]:
    """`callback_metrics` also holds what other loops logged long ago."""
    known, names = trainer.callback_metrics, _epoch_names(trainer._results)
    return channel.numbers_in({name: known[name] for name in names if name in known})


def _progress(trainer: Any) -> float:
    """Counts in the unit of the training's length, so that it is the same for any batch size."""
    if trainer.max_steps > 0:
        return float(trainer.global_step)
    loop, batches = trainer.fit_loop, trainer.num_training_batches
    epochs, done = loop.epoch_progress.current, loop.epoch_loop.batch_progress.current.processed
    if epochs.started == epochs.completed or epochs.started == epochs.processed:
        return float(epochs.started)
    return float(epochs.completed + (done / batches if 0 < batches < math.inf else bool(done)))


def _data_of(loop: Any) -> _Data:
    found = {}
    for at, loader in enumerate(loop._combined_loader.flattened):
        rows = getattr(getattr(loader, "sampler", None), "indices", ())
        found[(at, *map(int, rows))] = getattr(loader, "dataset", loader)
    return found
