"""Moves the generators on where a resumed script begins to train with the optimizer it has loaded.

This is for a script that resumes from files of its own, as Lightning's do, or that starts a loader
ahead of its loop. It is attached only in an attempt that may resume.
"""

from __future__ import annotations

import functools
import sys
from traceback import walk_stack
from types import ModuleType
from typing import Any

from hpd.trial.randomness import resume


def watch(torch: ModuleType) -> None:
    data, optimizer, generator = torch.utils.data, torch.optim.Optimizer, torch.default_generator
    load, iterate = optimizer.load_state_dict, data.DataLoader.__iter__
    set_state = torch.set_rng_state
    seed_at_load: int | None = None

    def move_on(*_: object) -> None:
        if seed_at_load is not None:
            resume.move_on(is_seeded_anew=seed_at_load != generator.initial_seed())

    @functools.wraps(load)
    def load_state_dict(self: Any, *arguments: Any, **options: Any) -> Any:
        nonlocal seed_at_load
        result = load(self, *arguments, **options)
        # Accelerate reloads every new optimizer, to move it to the card.
        callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
        if self.state or "accelerate.optimizer" not in callers:
            seed_at_load = generator.initial_seed()
        return result

    @functools.wraps(iterate)
    def iterate_loader(self: Any) -> Any:
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        if not isinstance(getattr(sampler, "sampler", sampler), data.SequentialSampler):
            move_on()
        return iterate(self)

    @functools.wraps(set_state)
    def set_rng_state(new_state: Any) -> None:
        before = generator.get_state()
        set_state(new_state)
        if not before.equal(generator.get_state()):
            resume.leave_to_script()

    optimizer.load_state_dict, data.DataLoader.__iter__ = load_state_dict, iterate_loader
    vars(torch)["set_rng_state"] = torch.random.set_rng_state = set_rng_state
    sys.modules[optimizer.__module__].register_optimizer_step_pre_hook(move_on)
