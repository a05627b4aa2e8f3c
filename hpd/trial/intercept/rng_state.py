"""Finds a script's random generators, and saves, restores or branches their states."""

from __future__ import annotations

import contextlib
import sys

from hpd.trial.randomness import seeding
from hpd.trial.randomness.seeding import is_users

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SHARED = ("random", "numpy.random", "torch")
_DEEPEST, _WIDEST = 6, 5000  # of the hunt for generators


class Variables(dict):  # type: ignore[type-arg]
    """Stands in for an objective, as more places to look in."""


def fix(stored: str | None) -> None:
    """Every run of a script that searches starts from the seed that its first run has stored."""
    if stored:
        with contextlib.suppress(OSError), open(stored, "rb") as file:
            seeding.start(file.read())


def generators(objective: object = None) -> dict[str, Any]:
    """The shared ones, and those that the script or its objective keeps in a variable."""
    found: dict[str, Any] = {name: sys.modules[name] for name in SHARED if name in sys.modules}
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
            if id(item) not in seen and not isinstance(item, (str, int, float)):
                seen.add(id(item))
                if issubclass(type(item), kinds):
                    found[name] = item
                else:
                    with contextlib.suppress(Exception):
                        inner += [(f"{name}.{part}", x) for part, x in _parts(item)]
        level = inner
    return found


def _parts(item: Any) -> list[tuple[object, Any]]:
    """What a loader keeps, or a function, object or module of the user's. Data is passed over."""
    kind = type(item)
    if kind is Variables:
        return list(item.items())
    if kind is type(sys):
        is_own = is_users(vars(item).get("__file__") or "<frozen")
        return [x for x in vars(item).items() if not x[0].startswith("__")] if is_own else []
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
    is_open = kind.__module__.startswith("torch.utils.data.") or (file and is_users(file))
    return list(vars(item).items()) if is_open else []


def states(objective: object = None) -> dict[str, Any]:
    found = {name: state_of(source) for name, source in generators(objective).items()}
    return {name: state for name, state in found.items() if state is not None}


def restore(given: dict[str, Any], objective: object = None) -> None:
    for name, source in generators(objective).items():
        if name in given:
            set_state(source, given[name])


def branch(number: int, objective: object = None, only_cuda: bool = False) -> None:
    for name, source in generators(objective).items():
        if name == "torch" or not only_cuda:
            branch_one(source, number, only_cuda)


def state_of(source: Any) -> Any:
    """None for one that draws from the system."""
    with contextlib.suppress(Exception):
        if hasattr(source, "getstate"):
            return source.getstate()
        if hasattr(source, "initial_seed"):
            return bytes(getattr(source, "default_generator", source).get_state().tolist())
        if hasattr(source, "get_state"):
            return source.get_state(legacy=False)
        return source.bit_generator.state
    return None


def set_state(source: Any, state: Any) -> None:
    with contextlib.suppress(Exception):
        if hasattr(source, "setstate"):
            source.setstate(state)
        elif hasattr(source, "initial_seed"):
            state = sys.modules["torch"].ByteTensor(list(state))
            getattr(source, "default_generator", source).set_state(state)
        elif hasattr(source, "set_state"):
            source.set_state(state)
        else:
            source.bit_generator.state = state


def branch_one(source: Any, cause: object, only_cuda: bool = False) -> None:
    """Gives it a stream that follows from its state and the cause."""
    if (state := state_of(source)) is not None:
        number = seeding.derive(listed(state), cause)
        if only_cuda:
            source.cuda.manual_seed_all(number % 2**63)
        else:
            seeding.reseed(source, number)


def listed(state: Any) -> Any:
    """Without arrays, which can't be compared, and which NumPy shortens as it prints them."""
    if isinstance(state, dict):
        return [listed(x) for x in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state
