"""Listens on a Trainer's loops, which leaves its callbacks alone, and passes on what happens."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from hpd.trial.integrations.lightning import metric_series, output_folders, resume, saved_models
from hpd.trial.parameter_receipts import module_of
from hpd.trial.patching import around, stack

_TUNERS = ("lightning.pytorch.tuner.", "pytorch_lightning.tuner.")


class Fit:
    """One `fit` call."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.models = saved_models.Models(trainer)
        self.reports = metric_series.Reports(trainer, self.models)
        self.pauses = resume.Pauses(trainer, self.reports) if resume.may_follow(trainer) else None


_fit: Fit | None = None


def fit_of(trainer: Any) -> Fit | None:
    return _fit if _fit and _fit.trainer is trainer and trainer.state.fn == "fit" else None


def pauses_of(trainer: Any) -> resume.Pauses | None:
    return fit.pauses if (fit := fit_of(trainer)) else None


def watch(module: ModuleType) -> None:
    """The last wrapper is what makes a `Fit`, so a version that lacks anything is left alone."""
    _watch_fit_loop(module._FitLoop)
    _watch_epoch_loop(module._TrainingEpochLoop)
    _watch_hooks(module.call)

    @around(module._CheckpointConnector, "restore_optimizers_and_schedulers")
    def restore_optimizers(original: Any, self: Any) -> None:
        if (pauses := pauses_of(self.trainer)) and pauses.is_resumed:
            pauses.position.before_loading_optimizers()
        original(self)

    @around(module.Trainer, "save_checkpoint")
    def save_checkpoint(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if pauses := pauses_of(self):
            pauses.is_save_due = True

    @around(module.Trainer, "_run")
    def run(original: Any, self: Any, model: Any, **options: Any) -> Any:
        global _fit
        if self.state.fn != "fit" or not _is_real_run():
            return original(self, model, **options)
        if hasattr(self.strategy, "set_world_ranks"):
            self.strategy.set_world_ranks()  # a spawned rank would learn its own only later
        outer, _fit = _fit, Fit(self)
        pauses = _fit.pauses
        try:
            return original(self, model, **(pauses.resume(options) if pauses else options))
        finally:
            _fit = outer
            if pauses:
                pauses.end()


def _watch_fit_loop(kind: type) -> None:
    @around(kind, "run")
    def run(original: Any, self: Any) -> None:
        global _fit
        fit = fit_of(self.trainer)
        if fit and _is_real_run():
            if fit.pauses:
                fit.pauses.position.before_the_loop()
            original(self)
            return
        outer, _fit = _fit, None
        try:
            original(self)
        finally:
            _fit = outer

    @around(kind, "on_run_start")
    def on_run_start(original: Any, self: Any) -> None:
        if fit := fit_of(self.trainer):
            fit.reports.begin()
        original(self)
        if fit and fit.pauses:
            fit.pauses.begin()

    @around(kind, "on_advance_start")
    def on_epoch_start(original: Any, self: Any) -> None:
        pauses = pauses_of(self.trainer)
        if not (pauses and pauses.position.reenter_epoch()):
            original(self)

    @around(kind, "on_advance_end")
    def on_epoch_end(original: Any, self: Any) -> None:
        original(self)
        if pauses := pauses_of(self.trainer):
            pauses.after_epoch()

    @around(kind, "on_run_end")
    def on_run_end(original: Any, self: Any) -> None:
        original(self)
        if fit := fit_of(self.trainer):
            fit.reports.end()


def _watch_epoch_loop(kind: type) -> None:
    @around(kind, "reset")
    def reset(original: Any, self: Any) -> None:
        pauses = pauses_of(self.trainer)
        if not (pauses and pauses.position.is_reentering):
            original(self)

    @around(kind, "on_run_start")
    def on_run_start(original: Any, self: Any, *arguments: Any) -> None:
        original(self, *arguments)
        if pauses := pauses_of(self.trainer):
            pauses.position.before_first_batch()

    @around(kind, "_should_check_val_fx")
    def should_validate(original: Any, self: Any, *arguments: Any) -> bool:
        pauses = pauses_of(self.trainer)
        is_forced = pauses and pauses.wants_scores and self.trainer.enable_validation
        return bool(original(self, *arguments) or is_forced)

    @around(kind, "on_advance_end")
    def after_batch(original: Any, self: Any, *arguments: Any) -> None:
        """The original validates, if that is due."""
        fit = fit_of(self.trainer)
        if fit:
            fit.reports.after_batch(is_wanted=bool(fit.pauses and fit.pauses.look_for_a_round()))
        original(self, *arguments)
        if fit:
            fit.reports.announce()
            if fit.pauses:
                fit.pauses.after_batch()


def _watch_hooks(call: ModuleType) -> None:
    @around(call, "_call_callback_hooks")
    def call_callback_hooks(
        original: Any, trainer: Any, hook_name: str, *rest: Any, **named: Any
    ) -> None:
        original(trainer, hook_name, *rest, **named)
        fit = fit_of(trainer)
        if fit is None:
            is_alone = (
                hook_name in ("on_validation_end", "on_test_end") and trainer.state.fn != "fit"
            )
            if is_alone and _is_real_run():
                metric_series.report_evaluation(trainer)
        elif hook_name == "on_validation_epoch_end":
            fit.reports.on_validated_weights()
        elif hook_name == "on_validation_end":
            fit.reports.after_validation()
        elif hook_name == "on_train_epoch_end" and named.get("monitoring_callbacks") is not False:
            fit.reports.after_epoch()  # callbacks are called twice, and all is logged by now


def watch_fetchers(module: ModuleType) -> None:
    @around(module._DataFetcher, "__iter__")
    def iterate(original: Any, self: Any) -> Any:
        if _fit and _fit.pauses and self is _fit.trainer.fit_loop._data_fetcher:
            _fit.pauses.position.before_iterating()
        return original(self)


def watch_results(module: ModuleType) -> None:
    @around(module._ResultCollection, "__setitem__")
    def add(original: Any, self: Any, key: str, result: Any) -> None:
        original(self, key, result)
        if _fit and _fit.pauses and self.training:
            _fit.pauses.position.on_new_result(key, result)


def watch_model_checkpoint(module: ModuleType) -> None:
    kind = module.ModelCheckpoint

    @around(kind, "_save_checkpoint")
    def save_checkpoint(original: Any, self: Any, trainer: Any, filepath: str) -> None:
        original(self, trainer, filepath)
        if fit := fit_of(trainer):
            fit.reports.on_saved(filepath)

    @around(kind, "file_exists")
    def file_exists(original: Any, self: Any, filepath: str, trainer: Any) -> Any:
        fit = fit_of(trainer)
        if fit and (not trainer.ckpt_path or (fit.pauses and fit.pauses.is_resumed)):
            fit.models.remove_if_stale(filepath)
        return original(self, filepath, trainer)

    @around(kind, "load_state_dict")
    def load_state_dict(original: Any, self: Any, state_dict: dict[str, Any]) -> None:
        if not (_fit and _fit.pauses and _fit.pauses.is_resumed):
            original(self, state_dict)
        elif not _fit.pauses.position.is_clone:  # else the files are its parent's
            state = _fit.pauses.position.relocated(state_dict)
            output_folders.keep(self, state["dirpath"], _fit.trainer)
            original(self, state)


def _is_real_run() -> bool:
    """The tuner's search for a rate or a batch size also fits."""
    is_tuning = any(module_of(frame).startswith(_TUNERS) for frame in stack())
    return "HPD_CHANNEL" in os.environ and not is_tuning
