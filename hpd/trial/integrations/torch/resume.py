"""Moves the generators on where a resumed script begins to train with the optimizer it has loaded.

This is for a script that resumes from files of its own, as Lightning's do, or that starts a loader
ahead of its loop. It is attached only in an attempt that may resume.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from hpd.trial.patching import around, stack
from hpd.trial.randomness import resume


def watch(torch: ModuleType) -> None:
    data, optimizer, generator = torch.utils.data, torch.optim.Optimizer, torch.default_generator
    seed_at_load: int | None = None

    def move_on(*_: object) -> None:
        if seed_at_load is not None:
            resume.move_on(is_seeded_anew=seed_at_load != generator.initial_seed())

    @around(optimizer, "load_state_dict")
    def load_state_dict(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal seed_at_load
        result = original(self, *arguments, **options)
        # Accelerate reloads every new optimizer, to move it to the card.
        callers = (frame.f_globals.get("__name__") for frame in stack())
        if self.state or "accelerate.optimizer" not in callers:
            seed_at_load = generator.initial_seed()
        return result

    @around(data.DataLoader, "__iter__")
    def iterate_loader(original: Any, self: Any) -> Any:
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        if not isinstance(getattr(sampler, "sampler", sampler), data.SequentialSampler):
            move_on()
        return original(self)

    @around(torch, "set_rng_state")
    def set_rng_state(original: Any, new_state: Any) -> None:
        before = generator.get_state()
        original(new_state)
        if not before.equal(generator.get_state()):
            resume.leave_to_script()

    torch.random.set_rng_state = set_rng_state
    sys.modules[optimizer.__module__].register_optimizer_step_pre_hook(move_on)
