"""Gives each forked trial the random state that a new process would have.

A generator that an import left unseeded is seeded afresh. One that an import seeded is kept,
unless its seed may have come from the clock, the pid or the system: then trials start cold.
"""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from hpd.trial.forkserver import Unsafe
from hpd.trial.randomness import seeding

_TORCHS_FIXED_SEED = 67280421310721  # of a new torch.Generator
_MOST_DRAWS = 2000
_LARGEST_CHOSEN_SEED = 10**6


class Reseeder:
    def __init__(self) -> None:
        self._unseeded: dict[int, random.Random] = {}
        self._seeds: list[object] = []  # that imports have given
        self._seeded_state: Any = None
        self._draws = 0  # words that imports took from `random`
        self._sites: dict[int, tuple[str, int]] = {}
        self._sequences: list[tuple[Any, int]] = []  # NumPy's, each with its entropy
        self._bit_generators: list[Any] = []
        self._torch_generators: list[Any] = []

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
            else:
                self._seeds.append(a)

        def seed_shared(a: Any = None, version: int = 2) -> None:
            nonlocal was_seeded
            seed_function(a, version)
            was_seeded = a is not None
            if was_seeded:
                self._seeds.append(a)

        before = random.getstate()
        kind.seed, random.seed, seeding.entropy_sites = seed, seed_shared, self._sites
        yield  # after an error, the template exits
        kind.seed, random.seed, seeding.entropy_sites = seed_method, seed_function, None
        if was_seeded:
            self._seeded_state = random.getstate()
            seeding.seeded_by_imports.add("random")
        else:
            self._draws += _draws_since(before)
        if numpy := sys.modules.get("numpy.random"):
            self._survey_numpy(numpy)
        if hasattr(torch := sys.modules.get("torch"), "default_generator"):
            self._survey_torch(torch)
        self.check()

    def check(self) -> None:
        for seed in self._seeds:
            is_small = isinstance(seed, int) and abs(seed) <= _LARGEST_CHOSEN_SEED
            if not is_small or seed == os.getpid():
                raise Unsafe(f"an import seeds a generator with {seed!r:.40}, which may vary")

    def refresh(self) -> None:
        seeding.on_start.append(self._renew)
        seeding.enter(is_first=True)
        if processes := sys.modules.get("multiprocessing.process"):
            processes.current_process().authkey = os.urandom(32)

    def _survey_numpy(self, numpy: Any) -> None:
        shared = numpy.mtrand._rand._bit_generator._seed_seq
        if shared is None:  # numpy.random.seed(n) clears it
            seeding.seeded_by_imports.add("numpy.random")
        kinds = numpy.SeedSequence, numpy.BitGenerator
        for item in gc.get_objects():
            if issubclass(type(item), kinds):
                sequence = getattr(item, "_seed_seq", item)
                entropy = getattr(sequence, "entropy", None)
                is_unseeded = type(entropy) is int and entropy in self._sites
                if is_unseeded and sequence is item:
                    self._sequences.append((item, item.entropy))
                elif is_unseeded:
                    self._bit_generators.append(item)
                elif entropy is not None and sequence is not shared:
                    self._seeds.append(entropy)
                elif sequence is None and type(item) is numpy.MT19937:
                    self._seeds.append(int(item.state["state"]["key"][0]))  # until it is drawn from

    def _survey_torch(self, torch: Any) -> None:
        """torch seeds itself with 64 random bits, and people choose small seeds."""

        def is_unseeded(generator: Any) -> bool:
            seed = generator.initial_seed()
            if seed < 2**32:
                self._seeds.append(seed)
            return bool(seed >= 2**32 and seed != _TORCHS_FIXED_SEED)

        if not is_unseeded(torch.default_generator):
            seeding.seeded_by_imports.add("torch")
        # The collector doesn't know these, so only those in libraries' globals are found.
        for module in [x for x in sys.modules.values() if type(x) is type(sys)]:
            for item in [x for x in vars(module).values() if type(x) is torch.Generator]:
                if item is not torch.default_generator and is_unseeded(item):
                    self._torch_generators.append(item)

    def _renew(self) -> None:
        for unseeded in (*self._unseeded.values(), *self._torch_generators):
            unseeded.seed()
        if self._seeded_state is not None:  # `random` reseeds itself at every fork
            random.setstate(self._seeded_state)
        for _ in range(self._draws):  # as a cold attempt's imports would
            random.getrandbits(32)
        fresh = {old: seeding.for_site(site) for old, site in self._sites.items()}
        for sequence, entropy in self._sequences:
            sequence.__init__(**{**sequence.state, "entropy": fresh[entropy]})
        for bit_generator in self._bit_generators:
            bit_generator.__init__(bit_generator._seed_seq)


class SharedGenerators:
    """Their state before an import that trials do late, when the script may have seeded them."""

    def __init__(self) -> None:
        self._random = random.getstate()
        self._modules = [sys.modules.get("numpy.random"), sys.modules.get("torch")]
        self._others = self._state_of_others()

    def take_back_draws(self) -> int:
        """Says how many words the import has taken from `random`. Raises Unsafe."""
        draws = _draws_since(self._random)
        is_reseeded = not draws and random.getstate() != self._random
        if is_reseeded or self._state_of_others() != self._others:
            raise Unsafe("an import seeds or draws from a shared generator")
        random.setstate(self._random)
        return draws

    def _state_of_others(self) -> list[object]:
        numpy, torch = self._modules
        keys, at = numpy.get_state()[1:3] if numpy else (b"", 0)
        return [bytes(keys), at, torch.get_rng_state().tolist() if torch else None]


def _draws_since(state: Any) -> int:
    copy, now = random.Random(0), random.getstate()[1]
    copy.setstate(state)
    for count in range(_MOST_DRAWS):
        if copy.getstate()[1] == now:
            return count
        copy.getrandbits(32)
    return 0
