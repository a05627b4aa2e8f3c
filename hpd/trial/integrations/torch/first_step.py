"""Marks where training begins: at the first step of any optimizer."""

from __future__ import annotations

import atexit
import os
from types import ModuleType
from typing import Any

from hpd.trial import intercept, training_progress, wire
from hpd.trial.files import wrappers
from hpd.trial.integrations.torch import weight_copies
from hpd.trial.patching import around


def watch(module: ModuleType) -> None:
    """What is reported between the making of an optimizer and its first step is a baseline."""

    def on_step(*_: object) -> None:
        weight_copies.tell_copies()
        if not training_progress.has_stepped:
            training_progress.has_stepped = intercept.has_trained = True
            wrappers.begin_training()
            atexit.register(weight_copies.tell_copies)
            training_progress.tell(wire.Untrained(holds=False))

    module.register_optimizer_step_pre_hook(on_step)

    @around(module.Optimizer, "__init__")
    def init(original: Any, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        if not training_progress.has_stepped and not os.environ.get("HPD_RESUME"):
            training_progress.tell(wire.Untrained(holds=True))
