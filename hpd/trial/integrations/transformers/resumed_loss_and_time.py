"""Carries a Trainer's running loss and clock over a resume, which would start them from zero."""

from __future__ import annotations

import sys
import time
from typing import Any

from hpd.trial.patching import stack

#: Attributes of a Trainer. Transformers 4 lacks some, as it counts from step 0 anyway.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)


class Totals:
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
