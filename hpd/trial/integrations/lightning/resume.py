"""Pauses a fit between two steps, and resumes it there.

ModelCheckpoint saves in the middle of a step's or an epoch's bookkeeping, and perhaps only weights.
So hpd writes a checkpoint of its own once that is done: to pause, and after each of the script's.
Only a trial's first fit is followed, as what led up to a later one is not in a checkpoint.
"""

from __future__ import annotations

import inspect
import os
import shutil
import sys
from typing import Any

from hpd.trial import api, channel, checkpoints, early_exit, intercept, wire
from hpd.trial.constants import LIGHTNING_FILE, LIGHTNING_FOLDER
from hpd.trial.integrations.lightning import saved_models
from hpd.trial.integrations.lightning.metric_series import Reports
from hpd.trial.integrations.lightning.position import Position
from hpd.trial.integrations.torch.distributed import agreed
from hpd.trial.randomness import resume as random_state
from hpd.trial.training_progress import as_trainer

_FINDERS = {"LearningRateFinder", "BatchSizeFinder"}
_has_begun: set[str] = set()  # the trials, as those of a script's search inherit this


def may_follow(trainer: Any) -> bool:
    is_own_process = os.environ.get("HPD_REDIRECT_OUTPUT") == "1" and intercept.role is None
    if intercept.folder and intercept.role != "job" and not is_own_process:
        return False  # a search runs in place, or the lines above it run again
    if _folder() in _has_begun or os.path.exists(_end_of_first_fit()):
        if not early_exit.interval():  # a clone may be about to start from one
            checkpoints.unmark(_folder())
        return False
    _has_begun.add(_folder())
    if any(x.__name__ in _FINDERS for each in trainer.callbacks for x in type(each).__mro__):
        text = (
            "A fit with a LearningRateFinder or a BatchSizeFinder callback cannot be resumed, so "
            "it runs to its end. To pause it, call Tuner before the fit instead."
        )
        channel.note("not resumable", text)
        return False
    is_duplicated = trainer.world_size == 1 and "TORCHELASTIC_RUN_ID" in os.environ
    is_duplicated = is_duplicated and os.environ.get("WORLD_SIZE") != "1"
    return not (trainer.fast_dev_run or is_duplicated or api.resumes_by_itself())


def is_resuming() -> bool:
    """Whether the script is on its way to a fit that resumes, or in that fit."""
    path = None if os.path.exists(_end_of_first_fit()) else checkpoints.offered()
    return os.path.basename(os.path.dirname(path or "")) == LIGHTNING_FOLDER


class Pauses:
    def __init__(self, trainer: Any, reports: Reports) -> None:
        self._trainer, self._reports, self.position = trainer, reports, Position(trainer)
        self._identity = _identity(trainer)
        self._resumed_from = ""
        self._began_at = self._rested_at = 0
        self._has_asked_for_scores = self._cannot_save = False
        #: The script has saved since hpd did.
        self.is_save_due = False
        #: A round of PBT has come, so this step is to be validated and reported.
        self.wants_scores = False

    @property
    def is_resumed(self) -> bool:
        return bool(self._resumed_from)

    def resume(self, options: dict[str, Any]) -> dict[str, Any]:
        """Gives the options for `Trainer._run`."""
        trainer, path = self._trainer, checkpoints.offered()
        if not (path and is_resuming()):
            return options
        mark = checkpoints.read_mark(path)
        expected = mark["identity"] if not early_exit.interval() else {}
        if changed := [name for name, x in expected.items() if self._identity.get(name) != x]:
            checkpoints.start_afresh(changed[0])
            return options
        self._resumed_from, state = path, _state_file(path, trainer.global_rank % mark["ranks"])
        self.position.load(sys.modules["torch"].load(state, weights_only=False))
        random_state.leave_to_script()
        for callback in trainer.callbacks:
            if hasattr(callback, "config_filename"):  # LightningCLI's would find its own file
                callback.overwrite = True
        if trainer.is_global_zero:
            channel.ask(wire.Resumed(mark["step"]))
        is_guarded = "weights_only" in inspect.signature(trainer._run).parameters
        trusted = {"weights_only": False} if is_guarded else {}
        return {**options, "ckpt_path": os.path.join(path, LIGHTNING_FILE), **trusted}

    def begin(self) -> None:
        """Called once the script's own `on_train_start` has run."""
        self._began_at = self._rested_at = self._trainer.global_step
        if saved := self.position.saved:
            self._reports.restore(self.position.relocated(saved["reports"]), self.position.is_clone)
        self.position.begin()
        channel.tell(wire.Stage("resumable"))

    def end(self) -> None:
        os.makedirs(_folder(), exist_ok=True)
        open(_end_of_first_fit(), "w").close()  # the command may run another script next
        channel.tell(wire.Stage("past resuming"))
        for saver in self._trainer.checkpoint_callbacks if self.position.is_clone else ():
            if getattr(saver, "best_model_path", None) == "":  # it has saved none of its own
                saver.best_model_path = os.path.join(self._resumed_from, LIGHTNING_FILE)

    def look_for_a_round(self) -> bool:
        """Called after each batch, before its validation."""
        is_last = self._trainer.fit_loop.epoch_loop._num_ready_batches_reached()
        is_new = is_last or not self._has_asked_for_scores
        self.wants_scores = is_new and self._is_at_a_round() and self._has_stepped()
        self._has_asked_for_scores |= self.wants_scores
        return self.wants_scores

    def after_batch(self) -> None:
        has_stepped, self.wants_scores = self._has_stepped(), False
        self._rested_at = self._trainer.global_step
        if has_stepped and self.position.can_stop_mid_epoch():
            # An objective that comes only with the epoch's end is waited for.
            self._rest(self._is_at_a_round() and self._reports.has_objective, is_mid_epoch=True)

    def after_epoch(self) -> None:
        self._rest(self._is_at_a_round(), is_mid_epoch=False)

    def _has_stepped(self) -> bool:
        """Otherwise gradients are being accumulated."""
        return bool(self._trainer.global_step != self._rested_at)

    def _is_at_a_round(self) -> bool:
        return early_exit.is_at_a_round(self._trainer.global_step, self._began_at)

    def _rest(self, is_round: bool, is_mid_epoch: bool) -> None:
        if self._cannot_save:
            return
        is_leaving = self._agreed(is_round or early_exit.is_asked_to_pause())
        is_leaving = is_leaving and (is_mid_epoch or not _is_over(self._trainer))
        if is_leaving or self.is_save_due:
            self._save(is_mid_epoch)
        if is_leaving and not self._cannot_save:
            self.position.note_if_inexact()
            if self._trainer.is_global_zero:
                early_exit.pause(self._trainer.global_step, is_round)
            raise early_exit.Leaving(0)

    def _save(self, is_mid_epoch: bool) -> None:
        trainer, reports, step = self._trainer, self._reports, self._trainer.global_step
        folder, self.is_save_due = os.path.join(_folder(), f"checkpoint-{step}"), False
        if trainer.is_global_zero:
            shutil.rmtree(folder, ignore_errors=True)
            os.makedirs(folder)
        trainer.strategy.barrier()
        with as_trainer(reports.origin):
            self._cannot_save = self._agreed(not self._write(folder, is_mid_epoch))
            trainer.strategy.barrier()
            if trainer.is_global_zero and self._cannot_save:
                shutil.rmtree(folder)
                channel.tell(wire.Stage("past resuming"))
            elif trainer.is_global_zero and checkpoints.is_synced(folder):
                mark = {"step": step, "ranks": trainer.world_size, "identity": self._identity}
                checkpoints.write_mark(folder, mark)
                scores, needs = reports.models.scores_now(), reports.models.needed()
                checkpoints.announce(folder, step, is_ours=True, scores=scores, needs=needs)

    def _write(self, folder: str, is_mid_epoch: bool) -> bool:
        """A script that saves only weights, or nothing, may hold what cannot be saved."""
        trainer = self._trainer
        try:
            state = {**self.position.state(is_mid_epoch), "reports": self._reports.state()}
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            trainer.strategy.save_checkpoint(checkpoint, os.path.join(folder, LIGHTNING_FILE))
            saved_models.wait_for_writes(trainer)
            sys.modules["torch"].save(state, _state_file(folder, trainer.global_rank))
        except OSError:
            raise
        except Exception as error:
            text = f"Lightning cannot save a full checkpoint, so trials cannot pause: {error!r}"
            channel.note("not resumable", text)
            return False
        return True

    def _agreed(self, wish: bool) -> bool:
        return agreed(wish, self._trainer.world_size, self._trainer.strategy.root_device)


def _is_over(trainer: Any) -> bool:
    """`fit_loop.done` would also print why."""
    loop = trainer.fit_loop
    ends = [(loop.max_steps, trainer.global_step), (loop.max_epochs, trainer.current_epoch)]
    has_stopped = trainer.should_stop and loop._can_stop_early
    return bool(has_stopped or any(0 <= most <= done for most, done in ends))


def _identity(trainer: Any) -> dict[str, Any]:
    """A checkpoint is of no use to a fit that differs in these. Text may hold the time of day."""
    model = trainer.lightning_module
    given = {**{x: vars(model).get(x) for x in ("lr", "learning_rate")}, **model.hparams}
    given.update({x: getattr(trainer, x) for x in ("max_epochs", "max_steps", "world_size")})
    numbers = {str(name): repr(x) for name, x in given.items() if type(x) in (int, float)}
    return {"model": type(model).__name__, **numbers}


def _folder() -> str:
    return os.path.join(os.environ["HPD_TRIAL_DIR"], LIGHTNING_FOLDER)


def _end_of_first_fit() -> str:
    return os.path.join(_folder(), f".ended-{os.environ.get('HPD_ATTEMPT')}")


def _state_file(folder: str, rank: int) -> str:
    return os.path.join(folder, f"rank-{rank}.state")
