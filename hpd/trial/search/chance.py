"""Makes every run of a script draw the same random numbers up to its search, and its own after.

A job seeds its generators from true chance, as they would have been anyway, and keeps the seed.
"""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, ModuleType
    from typing import Any

#: What tells each library from a module of the user's with the same name.
_SIGNS = {"random": "Random", "numpy.random": "bit_generator", "torch": "default_generator"}
_DEEPEST, _WIDEST = 6, 5000  # of the hunt for generators
seed = b""
_is_fixed = False
_calls: dict[tuple[str, int], int] = {}
#: Generators that an import in the template has seeded, which are left as they are.
seeded_by_imports: set[str] = set()


def fix(stored: str | None) -> None:
    global seed
    seed = os.urandom(16 * len(_SIGNS))
    if stored:
        with contextlib.suppress(OSError), open(stored, "rb") as file:
            seed = file.read()
    hold(True)
    os.register_at_fork(after_in_child=lambda: hold(False))
    for name in _SIGNS:
        if name in sys.modules:
            on_loaded(sys.modules[name])


def hold(is_fixed: bool) -> None:
    """Whether a generator that is made without a seed gets the same one in every run."""
    global _is_fixed
    _is_fixed = is_fixed


def on_loaded(module: ModuleType) -> None:
    if not _is_fixed or not hasattr(module, _SIGNS[module.__name__]):
        return
    name = module.__name__
    if name not in seeded_by_imports:
        # Each gets a seed of its own: `random` and NumPy would draw the same from the same.
        _reseed(module, int.from_bytes(seed[16 * list(_SIGNS).index(name) :][:16], "big"))
    if name == "random":
        _fix_random(module.Random)
    elif name == "numpy.random" and hasattr(module.bit_generator, "randbits"):
        _fix_numpy(module.bit_generator)


def generators(objective: object = None) -> dict[str, Any]:
    """The shared ones, and those that the script or its objective keeps in a variable."""
    found: dict[str, Any] = {
        name: sys.modules[name]
        for name in ("random", "numpy.random", "torch")
        if name in sys.modules
    }
    kinds = tuple(
        getattr(found[name], kind)
        for name, kind in [("random", "Random"), ("torch", "Generator")]
        + [("numpy.random", kind) for kind in ("Generator", "RandomState")]
        if name in found
    )
    seen = {id(x) for x in found.values()}
    level = [(f"main {name}", x) for name, x in vars(sys.modules["__main__"]).items()]
    level.append(("objective", objective))
    for _ in range(_DEEPEST):
        inner = []
        for name, item in level[:_WIDEST]:
            if id(item) not in seen and not isinstance(item, (str, int, float, type(sys))):
                seen.add(id(item))
                if issubclass(type(item), kinds):
                    found[name] = item
                else:
                    with contextlib.suppress(Exception):
                        inner += [(f"{name}.{part}", x) for part, x in _parts(item)]
        level = inner
    return found


def _parts(item: Any) -> list[tuple[object, Any]]:
    """What a function, or an object of the user's, keeps. Data is not gone through."""
    kind = type(item)
    if kind in (list, tuple, dict):
        return [*(item.items() if kind is dict else enumerate(item))] if len(item) <= 50 else []
    if kind.__name__ == "partial":
        return [("func", item.func), *enumerate(item.args), *item.keywords.items()]
    if kind.__name__ == "method":
        return [("self", item.__self__), ("func", item.__func__)]
    if kind.__name__ == "cell":
        return [("", item.cell_contents)]
    if kind.__name__ == "function" and is_users(item.__code__.co_filename):
        kept = enumerate((*(item.__closure__ or ()), *(item.__defaults__ or ())))
        return [*kept, *((x, item.__globals__.get(x)) for x in item.__code__.co_names)]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return list(vars(item).items()) if file and is_users(file) else []


def states(objective: object = None) -> dict[str, Any]:
    found = {}
    for name, source in generators(objective).items():
        with contextlib.suppress(Exception):  # one that draws from the system has none
            if hasattr(source, "getstate"):
                found[name] = source.getstate()
            elif _is_torch(source):
                source = getattr(source, "default_generator", source)
                found[name] = bytes(source.get_state().tolist())
            elif hasattr(source, "get_state"):
                found[name] = source.get_state(legacy=False)
            else:
                found[name] = source.bit_generator.state
    return found


def restore(given: dict[str, Any], objective: object = None) -> None:
    for name, source in generators(objective).items():
        with contextlib.suppress(Exception):
            if hasattr(source, "setstate"):
                source.setstate(given[name])
            elif _is_torch(source):
                state = sys.modules["torch"].ByteTensor(list(given[name]))
                getattr(source, "default_generator", source).set_state(state)
            elif hasattr(source, "set_state"):
                source.set_state(given[name])
            else:
                source.bit_generator.state = given[name]


def branch(number: int, objective: object = None, only_cuda: bool = False) -> None:
    """Gives each generator a stream that follows from its state and this number."""
    import hashlib

    sources = generators(objective)
    for name, state in states(objective).items():
        digest = hashlib.sha256(repr((name, _listed(state), number)).encode()).digest()
        if not only_cuda:
            _reseed(sources[name], int.from_bytes(digest[:16], "big"))
        elif name == "torch":
            sources[name].cuda.manual_seed_all(int.from_bytes(digest[:7], "big"))


def _listed(state: Any) -> Any:
    """NumPy would shorten an array as it prints it."""
    if isinstance(state, dict):
        return [_listed(x) for x in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state


def _is_torch(source: Any) -> bool:
    return source is sys.modules.get("torch") or hasattr(source, "initial_seed")


def _reseed(source: Any, number: int) -> None:
    if hasattr(source, "default_generator"):
        source.default_generator.manual_seed(number % 2**63)
        source.cuda.manual_seed_all(number % 2**63)  # put off until CUDA is first used
    elif _is_torch(source):
        source.manual_seed(number % 2**63)
    elif hasattr(source, "getstate"):
        source.seed(number)
    elif hasattr(source, "seed"):
        source.seed([(number >> shift) % 2**32 for shift in range(0, 128, 32)])
    else:
        source.bit_generator.state = type(source.bit_generator)(number).state


def _for_site(frame: FrameType) -> int:
    """By the line that asks, so that what one library draws leaves another's numbers alone."""
    import hashlib

    site = os.path.basename(frame.f_code.co_filename), frame.f_lineno
    _calls[site] = _calls.get(site, 0) + 1
    digest = hashlib.sha256(repr((seed, site, _calls[site])).encode()).digest()
    return int.from_bytes(digest[:16], "big")


def is_users(filename: str) -> bool:
    library = os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)), "<frozen"
    return not filename.startswith(library) and "-packages/" not in filename


def _fix_random(kind: Any) -> None:
    """Only for the user's own code: libraries make such generators for names that must differ."""
    original: Callable[..., None] = kind.seed

    def fixed(self: Any, a: Any = None, version: int = 2) -> None:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__") == "random" and frame.f_back:
            frame = frame.f_back
        is_ours = a is None and _is_fixed and is_users(frame.f_code.co_filename)
        original(self, _for_site(frame) if is_ours else a, version)

    kind.seed = fixed


def _fix_numpy(module: Any) -> None:
    original: Callable[[int], int] = module.randbits

    def randbits(count: int) -> int:
        frame = sys._getframe(1)
        is_import = frame.f_code.co_name == "<module>" and not is_users(frame.f_code.co_filename)
        return _for_site(frame) if _is_fixed and not is_import else original(count)

    module.randbits = randbits
