"""Makes a Transformers Trainer report its logs and checkpoints, and save in the trial's folder."""

from __future__ import annotations

import contextlib
import os
import sys
from types import ModuleType
from typing import Any

from hpd.trial import channel, checkpoints, early_exit, intercept, wire
from hpd.trial.files import wrappers
from hpd.trial.integrations.transformers import metric_series, resume
from hpd.trial.intercept import script_start
from hpd.trial.patching import around

#: Where the last checkpoint went. In a search that is a folder inside `output_dir`.
_saved_in: str | None = None


def watch(module: ModuleType) -> None:
    """Listens on the dispatcher, which serves every subclass and leaves its callbacks alone."""

    @around(module.CallbackHandler, "call_event")
    def call_event(
        original: Any, self: Any, event: str, args: Any, state: Any, *rest: Any, **given: Any
    ) -> Any:
        run = metric_series.current
        run = run if run and run.trainer.callback_handler is self else None
        if run:
            run.on_event(event, args, state)
        was_evaluating, metric_series.is_evaluating = metric_series.is_evaluating, False
        try:
            control = original(self, event, args, state, *rest, **given)
        finally:
            metric_series.is_evaluating = was_evaluating
        # The rest comes afterwards, because callbacks may add to the logs.
        training = resume.current
        training = training if training and training.trainer.callback_handler is self else None
        if event == "on_init_end":
            _redirect(args)  # the script may have set output_dir after making the arguments
            channel.tell(wire.Stage("training"))
        elif event in ("on_step_end", "on_evaluate"):
            channel.run_watchers()
            if event == "on_evaluate" and state.global_step:
                channel.tell(wire.Stage("exercised"))
        elif event == "on_save" and "HPD_CHANNEL" in os.environ:
            _on_save(args, state, training)
        elif state.is_world_process_zero:
            _observe(event, args, state, given, run)
        if training:
            training.on_event(event, args, state, control)
        return control

    @around(module.TrainerState, "save_to_json")
    def save_to_json(original: Any, self: Any, json_path: str) -> None:
        global _saved_in
        original(self, json_path)
        # The state is a checkpoint's last file, and next `save_total_limit` deletes older ones.
        folder = os.path.dirname(json_path)
        if "checkpoint-" in os.path.basename(folder) and "HPD_CHANNEL" in os.environ:
            checkpoints.is_synced(folder)
            _saved_in = os.path.dirname(folder)


def redirect_output(module: ModuleType) -> None:
    @around(module.TrainingArguments, "__post_init__")
    def post_init(original: Any, self: Any) -> None:
        script_start.mark("make TrainingArguments")
        _redirect(self)  # first, as other folders are derived from it
        original(self)


def _observe(
    event: str, args: Any, state: Any, given: dict[str, Any], run: metric_series.Run | None
) -> None:
    if event in ("on_log", "on_predict"):
        logs = given.get("logs") or given.get("metrics") or {}
        values = channel.numbers_in(logs)
        if run:
            run.unmask(values)
        early_exit.report(int(state.global_step), values)
    elif event == "on_train_end" and (best := state.best_model_checkpoint):
        # Trainer may just have deleted the latest one in favour of this.
        latest = os.path.join(_saved_in or args.output_dir, f"checkpoint-{state.global_step}")
        is_result = args.load_best_model_at_end or not os.path.isdir(latest)
        if is_result and os.path.isdir(best):
            channel.tell(wire.Checkpoint(os.path.abspath(best)))
        if args.load_best_model_at_end and run:
            run.on_restored(state)


def _on_save(args: Any, state: Any, training: resume.Training | None) -> None:
    distributed = sys.modules["torch"].distributed
    if args.world_size > 1 and distributed.is_initialized():
        distributed.barrier()  # each rank saves files of its own
    name = f"checkpoint-{state.global_step}"
    folder = os.path.abspath(os.path.join(_saved_in or args.output_dir, name))
    if state.is_world_process_zero and os.path.isdir(folder) and checkpoints.is_synced(folder):
        if training:
            training.on_saved(folder, args, state)
        else:
            needed = state.best_model_checkpoint and os.path.abspath(state.best_model_checkpoint)
            checkpoints.announce(folder, int(state.global_step), resumable=False, needed=needed)
    if training:
        training.leave_if_due(args, state)


def _redirect(args: Any) -> None:
    """Keeps trials from overwriting, or resuming from, each other's checkpoints."""
    asked = os.fspath(args.output_dir or "trainer_output")
    is_repeating = intercept.role == "trial"  # the lines above a script's search
    if not wrappers.writer or is_repeating or (moved := wrappers.move_folder(asked)) == asked:
        return
    # Trainer would have made this folder, and the script may write files of its own there.
    with contextlib.suppress(OSError):
        os.makedirs(os.path.expanduser(asked), exist_ok=True)
    args.output_dir = moved
    if intercept.folder:
        return  # the script gets these files after its search
    channel.note(
        "output_dir",
        f"Trainer's output_dir ({asked}) is redirected into each trial's own folder, so that "
        "trials do not overwrite each other. Pass ${trial_dir} to choose the place yourself.",
    )
