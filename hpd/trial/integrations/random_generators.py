"""Seeds the generators of `random`, NumPy and torch that a script leaves unseeded.

The hook runs inside other imports, so this imports only what is built in.
"""

from __future__ import annotations

import os
import sys

from hpd.trial.randomness import seeding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def seed(module: ModuleType) -> None:
    if not hasattr(module, seeding.SIGNS[module.__name__]):
        return
    if module.__name__ == "random":
        _fix_random(module)
        os.register_at_fork(after_in_child=seeding.after_fork)  # after its own, which reseeds it
    elif module.__name__ == "numpy.random" and hasattr(module.bit_generator, "randbits"):
        _fix_numpy(module.bit_generator)
    elif module.__name__ == "torch":
        _fix_torch(module)
    if seeding.is_fixed:
        seeding.seed_shared(module)


def _fix_random(module: Any) -> None:
    """A library's own generator is left alone, as it may be for names that must differ."""
    original: Callable[..., None] = module.Random.seed

    def seed(self: Any, a: Any = None, version: int = 2) -> None:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "random" and frame.f_back:
            frame = frame.f_back
        is_unseeded = a is None and seeding.is_fixed
        is_ours = is_unseeded and (self is shared or seeding.is_users(frame.f_code.co_filename))
        original(self, seeding.for_site(seeding.site_of(frame)) if is_ours else a, version)

    seed.__qualname__, seed.__doc__ = original.__qualname__, original.__doc__
    module.Random.seed, shared = seed, module.seed.__self__
    module.seed = shared.seed  # it was bound to the original


def _fix_torch(torch: Any) -> None:
    original: Callable[[], int] = torch.seed

    def seed() -> int:
        if not seeding.is_fixed:
            return original()
        number = seeding.for_site(seeding.site_of(sys._getframe(1))) % 2**64
        torch.manual_seed(number)
        return number

    seed.__module__, seed.__qualname__, seed.__doc__ = "torch.random", "seed", original.__doc__
    torch.seed = torch.random.seed = seed


def _fix_numpy(module: Any) -> None:
    original: Callable[[int], int] = module.randbits

    def randbits(count: int) -> int:
        site = seeding.site_of(sys._getframe(1))
        entropy = seeding.for_site(site) if seeding.is_fixed else original(count)
        if seeding.entropy_sites is not None:
            seeding.entropy_sites[entropy] = site
        return entropy

    module.randbits = randbits
