"""Pauses a Trainer at a checkpoint, and resumes it as if it had never stopped.

Only a script's first `train` call is followed: what led up to a later one is not in a checkpoint.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from types import ModuleType
from typing import Any

from hpd.trial import channel, checkpoints, early_exit, fsync, intercept, wire
from hpd.trial.constants import POSITIONING
from hpd.trial.files import copying
from hpd.trial.integrations.torch.distributed import agreed
from hpd.trial.patching import around, stack
from hpd.trial.randomness import resume as random_state

#: A checkpoint is of no use to a run that differs in these.
_MUST_MATCH = (*POSITIONING, "world_size")
#: Only a PBT clone may differ from its checkpoint in these.
_MAY_MUTATE = ("learning_rate", "weight_decay", "warmup_steps", "seed")
#: Attributes of a Trainer. Transformers 4 lacks some, as it counts from step 0 anyway.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)

current: Training | None = None
#: Set by a search whose rounds are counted in evaluations, which it then lists here.
evaluations: list[dict[str, Any]] | None = None
_calls = 0


def watch(module: ModuleType) -> None:
    @around(module.Trainer, "_save_checkpoint")
    def save_checkpoint(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        if current and current.trainer is self:
            current.totals.gather()
        return original(self, *arguments, **options)

    @around(module, "speed_metrics")
    def speeds(original: Any, split: str, start_time: float, *rest: Any, **named: Any) -> Any:
        earlier = current.totals.earlier if current and split == "train" else 0
        return original(split, start_time - earlier, *rest, **named)

    @around(module.Trainer, "train")
    def resumed_train(
        original: Any, self: Any, resume_from_checkpoint: Any = None, *rest: Any, **named: Any
    ) -> Any:
        global current, _calls
        _calls += 1
        random_state.leave_to_script()  # a Trainer restores the shared generators itself
        has_trial = (rest[0] if rest else named.get("trial")) is not None
        is_own_process = intercept.folder and os.environ.get("HPD_REDIRECT_OUTPUT") == "1"
        is_in_place_search = has_trial and not is_own_process
        if "HPD_CHANNEL" not in os.environ or _calls > 1 or is_in_place_search:
            checkpoints.unmark(self.args.output_dir)
            return original(self, resume_from_checkpoint, *rest, **named)
        current, eval_on_start = Training(self), getattr(self.args, "eval_on_start", False)
        try:
            return original(self, current.resume() or resume_from_checkpoint, *rest, **named)
        finally:
            current, self.args.eval_on_start = None, eval_on_start
            channel.tell(wire.Stage("past resuming"))

    @around(module.Trainer, "set_initial_training_values")
    def plan_what_is_left(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        """Resumed at its last step, a Trainer would take one more, or go on past an early stop."""
        epochs, *rest = original(self, *arguments, **options)
        mark = current.mark if current and current.trainer is self else None
        is_over = mark and (mark["step"] >= rest[-1] or mark.get("has_stopped"))
        return (0 if is_over else epochs, *rest)


class Training:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.mark: dict[str, Any] | None = None  # of the checkpoint that it resumes from
        self.totals = _Totals(trainer)
        self._arguments = {
            name: _plain(getattr(trainer.args, name, None)) for name in (*_MUST_MATCH, *_MAY_MUTATE)
        }
        self._resumed_from = ""
        self._began_at = self._evaluated_at = 0
        self._is_round = self._is_due = self._may_leave = False
        self._is_save_put_off = self._was_stopping = False

    def resume(self) -> str | None:
        if (path := checkpoints.offered()) is None:
            return None
        mark = checkpoints.read_mark(path)
        names = _MUST_MATCH if early_exit.interval() else (*_MUST_MATCH, *_MAY_MUTATE)
        changed = [name for name in names if mark["arguments"].get(name) != self._arguments[name]]
        if changed and early_exit.interval():
            raise ValueError(
                f"{changed[0]} cannot change in the middle of a Trainer's run. "
                "List only the other parameters under `pbt.mutate`."
            )
        if changed:
            checkpoints.start_afresh(changed[0])
            return None
        self.mark, self._began_at, self._resumed_from = mark, mark["step"], path
        if evaluations is not None:
            evaluations[:] = mark.get("results", [])
            self._evaluated_at = len(evaluations)
        if channel.is_first_rank():
            channel.ask(wire.Resumed(mark["step"]))
        return path

    def on_event(self, event: str, args: Any, state: Any, control: Any) -> None:
        if event == "on_train_begin":
            channel.tell(wire.Stage("resumable"))
            self.totals.begin(self.mark and self.mark.get("totals"))
            if self.mark:
                self._take_over(self.mark, args, state)
        elif event in ("on_step_end", "on_epoch_end"):
            self._was_stopping = control.should_training_stop
            self._save_after_the_epoch(event, args, state, control)
            self._consider_leaving(event, args, state, control)

    def on_evaluated(self) -> None:
        """Ends a round, where rounds are counted in evaluations."""
        assert evaluations is not None
        trainer, state = self.trainer, self.trainer.state
        is_at_a_round = early_exit.is_at_a_round(len(evaluations), self._evaluated_at)
        if is_at_a_round and state.global_step < state.max_steps:
            self._is_round = self._is_due = self._may_leave = True
            _force_save(trainer.args, trainer.control)

    def on_saved(self, folder: str, args: Any, state: Any) -> None:
        """Called in the first rank, once every rank's files are synced."""
        step, path, twin = int(state.global_step), folder, None
        if not args.save_only_model:
            mark = {
                "step": step,
                "epochs": state.num_train_epochs,
                "arguments": self._arguments,
                "totals": self.totals.saved(),
                "results": evaluations or [],
                "objective": getattr(self.trainer, "objective", None),
                # Only a stop for an evaluation is final. Any other may be a script's own pause.
                "has_stopped": self.trainer.control.should_training_stop and not self._was_stopping,
            }
            fsync.sync(random_state.save(folder, self._data()))
            checkpoints.write_mark(folder, mark)
        if self._may_leave and self._is_round:  # out of the reach of `save_total_limit`
            path, twin = checkpoints.place_for(step), folder
            _link(folder, path)
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        needed, resumable = best and os.path.abspath(best), not args.save_only_model
        checkpoints.announce(path, step, resumable, is_ours=bool(twin), twin=twin, needed=needed)

    def leave_if_due(self, args: Any, state: Any) -> None:
        if not self._may_leave:
            return
        if args.ignore_data_skip:
            text = "With ignore_data_skip, a resumed trial sees other data than it would have."
            channel.note("not exact", text)
        elif args.dataloader_num_workers:
            text = (
                "With dataloader_num_workers, a resumed trial is exact only if its dataset draws "
                "no random numbers, since the workers' generators are not in a checkpoint."
            )
            channel.note("not exact", text)
        step = len(evaluations) if self._is_round and evaluations else int(state.global_step)
        early_exit.pause(step, self._is_round)

    def _take_over(self, mark: dict[str, Any], args: Any, state: Any) -> None:
        args.eval_on_start = False  # an earlier attempt has done that
        # A stream is read again up to the checkpoint, which moves its generators on.
        stream = sys.modules["torch"].utils.data.IterableDataset
        if not isinstance(self.trainer.train_dataset, stream):
            random_state.restore_private(self._resumed_from, mark["step"], self._data())
        state.num_train_epochs = state.num_train_epochs or mark.get("epochs", 0)
        if mark.get("objective") is not None:  # of a search, to which no evaluation may be left
            self.trainer.objective = mark["objective"]
        # Trainer's way to restore callbacks makes them anew, which a subclass may not allow.
        for callback in self.trainer.callback_handler.callbacks:
            saved = (getattr(state, "stateful_callbacks", None) or {}).get(type(callback).__name__)
            if isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))
        best = state.best_model_checkpoint
        is_inside = best and checkpoints.is_in_trial_folder(best)
        if early_exit.interval():
            if not (is_inside and os.path.isdir(best)):  # it is a donor's, or has been deleted
                state.best_model_checkpoint = state.best_global_step = None
        elif best and not is_inside:
            # hpd's home may have moved since.
            beside = os.path.join(os.path.dirname(self._resumed_from), os.path.basename(best))
            if checkpoints.is_in_trial_folder(beside) and os.path.isdir(beside):
                state.best_model_checkpoint = beside

    def _data(self) -> list[Any]:
        return [self.trainer.train_dataset, self.trainer.eval_dataset, self.trainer.data_collator]

    def _save_after_the_epoch(self, event: str, args: Any, state: Any, control: Any) -> None:
        """A run that resumes from an epoch's last step skips that epoch's log and evaluation, so
        the step's checkpoint is written after them."""
        ends_an_epoch = float(state.epoch or 0).is_integer() or state.global_step >= state.max_steps
        acts_after_epochs = "epoch" in (args.logging_strategy, args.eval_strategy)
        if event == "on_epoch_end":
            control.should_save |= self._is_save_put_off
            self._is_save_put_off = False
        elif control.should_save and ends_an_epoch and acts_after_epochs:
            control.should_save, self._is_save_put_off = False, True

    def _consider_leaving(self, event: str, args: Any, state: Any, control: Any) -> None:
        if event == "on_step_end":
            is_at_a_round = early_exit.is_at_a_round(state.global_step, self._began_at)
            self._is_round = is_at_a_round and evaluations is None
            is_asked = agreed(early_exit.is_asked_to_pause(), args.world_size, args.device)
            self._is_due = is_asked or self._is_round
        if not self._is_due or control.should_training_stop or state.global_step >= state.max_steps:
            return
        if event == "on_step_end" and float(state.epoch).is_integer():
            # A resumed run starts with the next epoch, so this one must first be ended as usual.
            if self._is_round:
                control.should_evaluate = control.should_save = False
            return
        self._may_leave = True
        _force_save(args, control)
        if self._is_round:
            control.should_log = True
            control.should_evaluate |= self.trainer.eval_dataset is not None


class _Totals:
    """Carries a Trainer's running loss and clock over a resume, which would start them from 0."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._began = time.monotonic()
        self._unlogged: list[float] = []  # each rank's sum of losses since the last log
        self.earlier = 0.0  # seconds of training in the attempts before

    def begin(self, saved: dict[str, Any] | None) -> None:
        self._began = time.monotonic()
        if saved is None:
            return
        self.earlier = saved["seconds"]
        vars(self._trainer).update(saved["counters"])
        rank, running = self._trainer.args.process_index, self._running_loss()
        if running is not None and rank < len(saved["unlogged"]):
            running.fill_(saved["unlogged"][rank])

    def gather(self) -> None:
        """Called in every rank, before a checkpoint."""
        torch, running = sys.modules["torch"], self._running_loss()
        if running is None:
            return
        parts = [running.detach().reshape(1)]
        if self._trainer.args.world_size > 1 and torch.distributed.is_initialized():
            parts = [parts[0].clone() for _ in range(torch.distributed.get_world_size())]
            torch.distributed.all_gather(parts, running.detach().reshape(1))
        self._unlogged = [part.item() for part in parts]

    def saved(self) -> dict[str, Any]:
        held = vars(self._trainer)
        return {
            "seconds": self.earlier + time.monotonic() - self._began,
            "counters": {name: held[name] for name in _COUNTERS if name in held},
            "unlogged": self._unlogged,
        }

    def _running_loss(self) -> Any:
        """Transformers 4 keeps it in a variable of its loop."""
        running = getattr(self._trainer, "_tr_loss", None)
        for frame in stack():
            if running is None and frame.f_code.co_name == "_inner_training_loop":
                running = frame.f_locals.get("tr_loss")
        return running


def _force_save(args: Any, control: Any) -> None:
    """The process ends after this one, so the arguments need not be put back."""
    control.should_save, args.save_only_model = True, False
    if args.save_strategy == "best":  # which would overrule that
        args.save_strategy = type(args.save_strategy)("steps")


def _link(folder: str, place: str) -> None:
    """No file of a finished checkpoint is written again, so the two can share them."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(place)
    shutil.copytree(folder, place, symlinks=True, copy_function=copying.link_or_copy)
    fsync.sync_tree(place)


def _plain(value: object) -> object:
    return value if isinstance(value, (int, float)) else str(value)
