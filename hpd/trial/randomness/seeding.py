"""Seeds the generators that a script leaves unseeded, alike in every attempt of a trial.

Each Python process has a seed of its own, which follows from its parent's. This module loads before
the script, so it imports nothing that one of the script's modules could hide.
"""

from __future__ import annotations

import _random
import os
import sys

from hpd.trial.files.path_classification import is_users as is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

    Site = tuple[str, int]

_VARIABLE = "HPD_RANDOM_STATE"
#: What tells each library from a module of the user's with the same name.
SIGNS = {"random": "Random", "numpy.random": "bit_generator", "torch": "default_generator"}

current = _of_next_fork = b""
#: Whether a generator that is made without a seed gets the same one in every attempt.
is_fixed = False
#: How many seeds each line has asked for.
calls: dict[Site, int] = {}
#: Shared generators that an import in the template has seeded, which are left as they are.
seeded_by_imports: set[str] = set()
#: In a template, the entropy that NumPy has asked for, and where.
entropy_sites: dict[int, Site] | None = None
#: Called whenever the process starts from a seed.
on_start: list[Callable[[], None]] = []


def enter(is_first: bool = False) -> None:
    """Called before the script's first line. `is_first` says that no earlier process has run."""
    inherited = os.environ.get(_VARIABLE)
    if current or not inherited:
        return
    program = os.path.basename(sys.argv[0]), "--multiprocessing-fork" in sys.argv
    kind = derive(inherited, program, os.environ.get("RANK"))
    os.register_at_fork(before=_before_fork, after_in_child=after_fork)
    start(_as_bytes(derive(kind, 0 if is_first else _count_earlier(kind))))


def start(given: bytes) -> None:
    global is_fixed
    take(given)
    is_fixed = True
    for name, sign in SIGNS.items():
        if hasattr(sys.modules.get(name), sign):
            seed_shared(sys.modules[name])
    for callback in on_start:
        callback()


def advance(*cause: object) -> None:
    """Generators and processes that are made from now on get other seeds than they would have."""
    take(_as_bytes(derive(current, cause)))


def derive(*parts: object) -> int:
    """128 bits that follow from the parts."""
    mixer: Any = _random.Random(0)  # with no seed, it would ask the system for one
    mixer.seed(int.from_bytes(ascii(parts).encode(), "big"))
    return int(mixer.getrandbits(128))


def for_site(site: Site) -> int:
    """A seed for the line that asks. What one library draws thus leaves another's numbers alone."""
    calls[site] = count = calls.get(site, 0) + 1
    return derive(current, site, count - 1)


def reseed(source: Any, number: int) -> None:
    """`source` is a generator, or the module of a shared one."""
    if hasattr(source, "default_generator"):
        source.default_generator.manual_seed(number % 2**63)
        if os.environ.get("CUDA_VISIBLE_DEVICES"):  # it takes a millisecond
            source.cuda.manual_seed_all(number % 2**63)  # put off until CUDA is first used
    elif hasattr(source, "initial_seed"):
        source.manual_seed(number % 2**63)
    elif hasattr(source, "getstate"):
        source.seed(number)
    elif hasattr(source, "seed"):
        source.seed([(number >> shift) % 2**32 for shift in range(0, 128, 32)])
    else:
        source.bit_generator.state = type(source.bit_generator)(number).state


def take(given: bytes) -> None:
    global current, _of_next_fork
    current = _of_next_fork = given
    os.environ[_VARIABLE] = given.hex()
    calls.clear()


def _count_earlier(kind: int) -> int:
    """A command may run one script several times, and expects other numbers each time."""
    line = b"%032x\n" % kind
    try:
        path = os.environ["HPD_CHANNEL"].removesuffix(".sock") + ".processes"
        with open(path, "a+b", buffering=0) as file:
            file.write(line)
            return os.pread(file.fileno(), file.tell() - len(line), 0).count(line)
    except (KeyError, OSError):
        return os.getpid()


def seed_shared(module: ModuleType) -> None:
    # Each gets a seed of its own: `random` and NumPy would draw the same from the same.
    if module.__name__ not in seeded_by_imports:
        reseed(module, derive(current, module.__name__))


def _before_fork() -> None:
    global _of_next_fork
    frame = sys._getframe()
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    _of_next_fork = _as_bytes(for_site(site_of(frame)))


def after_fork() -> None:
    """`random` draws afresh in a forked child, while NumPy and torch go on as in the parent."""
    global current
    current = _of_next_fork
    if is_fixed and hasattr(sys.modules.get("random"), "Random"):
        reseed(sys.modules["random"], derive(current, "random"))


def site_of(frame: FrameType) -> Site:
    return os.path.basename(frame.f_code.co_filename), frame.f_lineno


def _as_bytes(number: int) -> bytes:
    return number.to_bytes(16, "big")
