"""Gives each forked trial the random state that a new process would have.

A generator that an import left unseeded is seeded afresh. One that an import seeded is kept.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from hpd.trial.search.chance import seeded_by_imports


class Randomness:
    def __init__(self) -> None:
        self._unseeded: dict[int, random.Random] = {}
        self._seeded_state: Any = None

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        kind: Any = random.Random
        seed_method, seed_function = kind.seed, random.seed
        was_seeded = False

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            seed_method(generator, a, version)
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = generator

        def seed_shared(a: Any = None, version: int = 2) -> None:
            nonlocal was_seeded
            seed_function(a, version)
            was_seeded = a is not None

        kind.seed, random.seed = seed, seed_shared
        try:
            yield
        finally:
            kind.seed, random.seed = seed_method, seed_function
        self._seeded_state = random.getstate() if was_seeded else None

    def refresh(self) -> None:
        for unseeded in self._unseeded.values():
            unseeded.seed()
        if self._seeded_state is not None:  # `random` reseeds itself at every fork
            random.setstate(self._seeded_state)
            seeded_by_imports.add("random")

        if numpy := sys.modules.get("numpy.random"):
            bits = numpy.mtrand._rand._bit_generator
            if bits._seed_seq is not None:  # numpy.random.seed(n) clears it
                numpy.seed()
            else:
                seeded_by_imports.add("numpy.random")
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        # torch starts from 64 random bits, and people choose small seeds.
        if generator is not None and generator.initial_seed() >= 2**32:
            generator.seed()
        elif generator is not None:
            seeded_by_imports.add("torch")
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)
