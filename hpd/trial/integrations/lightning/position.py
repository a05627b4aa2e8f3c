"""Saves and restores what Lightning's checkpoint lacks of a fit's position.

Lightning would begin the epoch's data again, with other random numbers, and repeat or skip the
hooks around the checkpoint. Here its loops are never told of a restart. Instead the loader is
started as it was and read up to the same batch, and then the generators are put back.
"""

from __future__ import annotations

import math
import os
import sys
from typing import Any

from hpd.trial import channel
from hpd.trial.integrations.lightning.attributes import Attributes
from hpd.trial.randomness import resume as random_state

_LOGGED = ("_callback_metrics", "_progress_bar_metrics", "_logged_metrics", "_first_loop_iter")
_LAST_SAVE = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
_SUMS = ("value", "cumulated_batch_size")


class Position:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self._own, self._of_data = Attributes(), Attributes(only_scalars=True)
        #: The generators as the loader was made, was started, and gave its first batch.
        self._moments: dict[str, Any] = {}
        self._skipped = 0  # Lightning's own restart counts batches that this loader has not given
        self._sums: dict[str, Any] = {}
        self._was_strict: bool | None = None
        #: What is being resumed from, until training has got there.
        self.saved: dict[str, Any] | None = None
        self.is_clone = self.is_reentering = False
        self._saved_in = ""

    def can_stop_mid_epoch(self) -> bool:
        """A step that takes `dataloader_iter` draws any number of batches."""
        loop = self._loop.epoch_loop
        is_last = loop._is_training_done or self._trainer.should_stop
        return not is_last and "Iter" not in type(self._loop._data_fetcher).__name__

    def state(self, is_mid_epoch: bool) -> dict[str, Any]:
        trainer, loop = self._trainer, self._loop.epoch_loop
        model, loaders = trainer.lightning_module, self._loop._combined_loader.flattened
        named = dict(model.named_parameters())
        names = {id(x): name for name, x in named.items()}
        sums = {
            key: _held(x, _SUMS)
            for key, x in loop._results.items()
            if x.is_tensor and x.meta.on_epoch and not x.has_reset
        }
        is_stateful = is_mid_epoch and all(hasattr(x, "load_state_dict") for x in loaders)
        is_manual = not model.automatic_optimization  # so it may be accumulating them itself
        return {
            "trial": os.environ["HPD_TRIAL"],
            "folder": os.environ["HPD_TRIAL_DIR"],
            "is_mid_epoch": is_mid_epoch,
            "batches": (trainer.num_training_batches, self._skipped),
            "moments": {**self._moments, "now": self._moment()},
            "loaders": [x.state_dict() for x in loaders] if is_stateful else None,
            "prefetched": self._loop._data_fetcher.batches if is_mid_epoch else [],
            "attributes": self._own.changes(self._owners()),
            "trainable": {name: x.requires_grad for name, x in named.items()},
            "gradients": {name: x.grad for name, x in named.items() if is_manual},
            "groups": [
                [[names.get(id(x)) for x in group["params"]] for group in each.param_groups]
                for each in trainer.optimizers
            ],
            "sums": {**self._sums, **sums} if is_mid_epoch else {},
            "logged": _held(trainer._logger_connector, _LOGGED),
            "trainer": {x: getattr(trainer, x) for x in ("should_stop", "accumulate_grad_batches")},
            "has_validated": loop.val_loop._has_run,
            "savers": [_held(x, _LAST_SAVE) for x in trainer.checkpoint_callbacks],
        }

    def load(self, saved: dict[str, Any]) -> None:
        self.saved, self._saved_in = saved, saved["folder"]
        self.is_clone = saved["trial"] != os.environ["HPD_TRIAL"]
        # A script that leaves its frozen weights out of checkpoints may never have resumed.
        model = vars(self._trainer.lightning_module)
        self._was_strict, model["_strict_loading"] = model.get("_strict_loading"), False

    def relocated(self, value: Any) -> Any:
        """Mends the paths in a state, as hpd's home may have moved."""
        if isinstance(value, dict):
            return {self.relocated(key): self.relocated(x) for key, x in value.items()}
        if isinstance(value, str) and f"{value}/".startswith(f"{self._saved_in}/"):
            return os.environ["HPD_TRIAL_DIR"] + value[len(self._saved_in) :]
        return value

    def before_loading_optimizers(self) -> None:
        """By now Lightning has loaded the model and the loops' counters."""
        assert self.saved
        model = self._trainer.lightning_module
        vars(model)["_strict_loading"], named = self._was_strict, dict(model.named_parameters())
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            getattr(loop, "on_iteration_done", bool)()
            loop._restarting = False
        self._loop._combined_loader_states_to_load = []
        for optimizer, groups in zip(self._trainer.optimizers, self.saved["groups"]):
            for group in groups[len(optimizer.param_groups) :]:  # a hook has added them
                optimizer.add_param_group({"params": [named[name] for name in group]})

    def before_the_loop(self) -> None:
        self._own.look(self._owners())
        self._note_loading(is_first=True)
        if not self.saved:
            return
        loop, (epoch, moment) = self._loop, self.saved["moments"]["loaded"]
        counter, self._moments["loaded"] = loop.epoch_progress.current, (epoch, moment)
        if moment:
            self._restore(moment)
        now, counter.completed = counter.completed, epoch
        loop.setup_data()
        counter.completed = loop._last_train_dl_reload_epoch = now  # or it would load once more
        if loop.skip:  # it was saved after its last step, and Lightning would skip these
            loop.on_run_start()
            loop.on_run_end()

    def begin(self) -> None:
        self._own.look_again(self._owners())
        if not (saved := self.saved):
            return
        trainer = self._trainer
        self._own.restore(self._owners(), saved["attributes"], self.is_clone)
        for name, x in trainer.lightning_module.named_parameters():
            x.requires_grad_(saved["trainable"].get(name, x.requires_grad))
            x.grad = saved["gradients"].get(name)
        vars(trainer._logger_connector).update(saved["logged"])
        trainer.should_stop = saved["trainer"]["should_stop"]
        if not self.is_clone:
            vars(trainer).update(saved["trainer"])
            for saver, last in zip(trainer.checkpoint_callbacks, saved["savers"]):
                vars(saver).update(self.relocated(last))
        self._loop._last_train_dl_reload_epoch = saved["moments"]["loaded"][0]
        self._loop.epoch_loop.val_loop._has_run = saved["has_validated"]
        self._sums, self.is_reentering = saved["sums"], saved["is_mid_epoch"]
        if not self.is_reentering:
            self._arrive()

    def reenter_epoch(self) -> bool:
        """Called as an epoch begins. If it had begun before, the script's hooks have had their
        effect, and only Lightning's own are called again, such as the progress bar's."""
        if not self.is_reentering:
            self._sums = {}
            self._note_loading(is_first=False)
            return False
        trainer, module = self._trainer, sys.modules[type(self._loop).__module__]
        for loader in self._loop._combined_loader.flattened:
            module._set_sampler_epoch(loader, trainer.current_epoch)
        for callback in trainer.callbacks:
            source = getattr(callback.on_train_epoch_start, "__module__", "")
            is_lightnings = source.startswith(("lightning.", "pytorch_lightning."))
            is_repeatable = is_lightnings and not source.endswith(".finetuning")
            if is_repeatable or callback is trainer.progress_bar_callback:
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        return True

    def before_iterating(self) -> None:
        self._moments["started"] = self._moment()

    def before_first_batch(self) -> None:
        """A sampler may draw its order only now."""
        progress = self._loop.epoch_loop.batch_progress.current
        if not self.is_reentering:
            self._moments["first"], self._skipped = self._moment(), progress.ready
            return
        assert self.saved
        moments, (length, self._skipped) = self.saved["moments"], self.saved["batches"]
        fetcher, batches = self._loop._data_fetcher, self._trainer.num_training_batches
        if length != batches and math.inf not in (length, batches):  # a clone's batch size differs
            done, self._skipped = progress.ready * batches // length, 0
            done -= done % self._trainer.accumulate_grad_batches
            vars(progress).update(dict.fromkeys(vars(progress), done))
        self._restore(moments["started"])
        for loader, state in zip(
            self._loop._combined_loader.flattened, self.saved["loaders"] or ()
        ):
            loader.load_state_dict(state)
        iter(fetcher)
        ahead = 0 if self.saved["loaders"] else progress.ready - self._skipped
        fetcher.fetched += progress.ready - ahead
        self._restore(moments["first"] if ahead else moments["now"])
        for _ in range(ahead):
            next(fetcher)
        if self.saved["prefetched"] and not self.is_clone:  # a stream is read a batch ahead
            fetcher.batches = self.saved["prefetched"]
        self._moments.update(started=moments["started"], first=moments["first"])
        self._arrive()

    def on_new_result(self, key: str, result: Any) -> None:
        """What is logged for the epoch goes on from the sums of its earlier batches."""
        vars(result).update(self._sums.pop(key, {}))

    def note_if_inexact(self) -> None:
        if any(getattr(x, "persistent_workers", False) for x in self._loaders()):
            text = (
                "With persistent_workers, a resumed trial is exact only if its dataset draws no "
                "random numbers, since the workers' generators are not in a checkpoint."
            )
            channel.note("not exact", text)

    def _arrive(self) -> None:
        assert self.saved
        self._restore(self.saved["moments"]["now"])
        self.saved, self.is_reentering = None, False

    def _note_loading(self, is_first: bool) -> None:
        if is_first or self._loop._should_reload_train_dl:
            self._moments["loaded"] = self._trainer.current_epoch, not is_first and self._moment()

    def _moment(self) -> dict[str, Any]:
        return {
            "generators": random_state.exact_states(self._holders()),
            "workers": [getattr(x, "_iterator", None) is not None for x in self._loaders()],
            "attributes": self._of_data.changes(self._data()),
        }

    def _restore(self, moment: dict[str, Any]) -> None:
        """A loader draws a seed as it starts its workers, which persistent ones need only once."""
        for loader, had_workers in zip(self._loaders(), moment["workers"]):
            if getattr(loader, "persistent_workers", False):
                loader._iterator = (loader._iterator or iter(loader)) if had_workers else None
        self._of_data.restore(self._data(), moment["attributes"], self.is_clone)
        random_state.restore_exactly(moment["generators"], self._holders())

    def _loaders(self) -> list[Any]:
        combined = self._loop._combined_loader, self._loop.epoch_loop.val_loop._combined_loader
        return [loader for x in combined if x is not None for loader in x.flattened]

    def _holders(self) -> list[Any]:
        trainer = self._trainer
        return [self._loaders(), trainer.lightning_module, trainer.datamodule, trainer.callbacks]

    def _data(self) -> dict[str, Any]:
        found = {}
        for at, part in enumerate(self._loaders()):
            found.update(
                {f"{at} {x}": getattr(part, x, None) for x in ("sampler", "batch_sampler")}
            )
            for depth in range(5):  # a Subset has a data set in it
                found[f"{at} {depth}"], part = part, getattr(part, "dataset", None)
        return found

    def _owners(self) -> dict[str, Any]:
        """Lightning's callbacks save their own state."""
        trainer = self._trainer
        found = {f"model {name}": x for name, x in trainer.lightning_module.named_modules()}
        for at, callback in enumerate(trainer.callbacks):
            is_lightnings = type(callback).__module__.startswith(
                ("lightning.", "pytorch_lightning.")
            )
            if not is_lightnings and callback not in trainer.checkpoint_callbacks:
                found[f"callback {at}"] = callback
        return {**found, "datamodule": trainer.datamodule}


def _held(owner: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the attributes that this version of Lightning has."""
    return {name: vars(owner)[name] for name in names if name in vars(owner)}
