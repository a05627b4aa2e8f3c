"""Carries over a resume what training has changed in the attributes of the script's objects.

No `state_dict` has a torchmetrics metric, a list of the epoch's outputs or a counter. What has not
changed is left as the script has made it, which keeps a PBT clone's own settings in force.
"""

from __future__ import annotations

import collections
import sys
from typing import Any

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (list, tuple, set, dict, collections.deque)
_PLAIN_CONTAINERS = (*_CONTAINERS, collections.defaultdict, collections.OrderedDict)
#: Torch and Lightning see to these.
_SKIPPED = {"_parameters", "_buffers", "_modules", "_metric_attributes", "_trainer", "_iterator"}
#: Past so many items in all, containers are compared only by their identity and length.
_MOST_ITEMS = 2000

#: For each attribute, its value, which keeps that identity taken, and how it looked.
_Looks = dict[str, tuple[Any, Any]]


class Attributes:
    def __init__(self, only_scalars: bool = False) -> None:
        self._only_scalars, self._room = only_scalars, 0 if only_scalars else _MOST_ITEMS
        #: Each owner, with its attributes before `on_train_start` and after.
        self._known: dict[str, tuple[Any, _Looks, _Looks]] = {}

    def look(self, owners: dict[str, Any]) -> None:
        for key, owner in owners.items():
            if key not in self._known or self._known[key][0] is not owner:
                looks = _looks(owner, self._room)
                self._known[key] = owner, looks, looks

    def look_again(self, owners: dict[str, Any]) -> None:
        self.look(owners)
        for key, owner in owners.items():
            self._known[key] = owner, self._known[key][1], _looks(owner, self._room)

    def changes(self, owners: dict[str, Any]) -> dict[str, Any]:
        self.look(owners)
        found = {}
        for key, owner in owners.items():
            (_, first, started), now = self._known[key], _looks(owner, self._room)
            later = {name for name, x in now.items() if _differs(started, name, x)}
            changed = later | {name for name, x in now.items() if _differs(first, name, x)}
            plain = {name for name in changed if self._is_plain(now[name][0])}
            # A flag may say that something has been made, so it can't go without that.
            if later <= plain:
                found[key] = {
                    name: (
                        now[name][0],
                        now[name][0] is started.get(name, (None,))[0],
                        name in later,
                    )
                    for name in plain
                }
            for name, module in _modules_held_by(owner).items():
                found[f"{key}.{name}"] = module.state_dict()
        return {key: x for key, x in found.items() if x}

    def restore(self, owners: dict[str, Any], saved: dict[str, Any], is_clone: bool) -> None:
        """A clone keeps what its own `on_train_start` has worked out, say from its rate."""
        self.look(owners)
        for key, owner in owners.items():
            for name, (value, is_in_place, is_later) in saved.get(key, {}).items():
                if is_later or not is_clone:
                    holder = vars(owner).get("_buffers", {})
                    _put(holder if name in holder else vars(owner), name, value, is_in_place)
            for name, module in _modules_held_by(owner).items():
                if f"{key}.{name}" in saved:
                    module.load_state_dict(saved[f"{key}.{name}"])

    def _is_plain(self, value: Any) -> bool:
        if type(value) in _SCALARS or self._only_scalars:
            return type(value) in _SCALARS
        if type(value) in _PLAIN_CONTAINERS:
            factory = getattr(value, "default_factory", None)
            is_picklable = factory is None or isinstance(factory, type)
            return is_picklable and all(map(self._is_plain, _items(value)))
        torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
        is_array = numpy and isinstance(value, (numpy.generic, numpy.ndarray))
        return type(value) is torch.Tensor or bool(is_array and value.dtype != object)


def _differs(earlier: _Looks, name: str, now: tuple[Any, Any]) -> bool:
    return name not in earlier or bool(earlier[name][1] != now[1])


def _looks(owner: Any, room: int) -> _Looks:
    held = {name: x for name, x in getattr(owner, "__dict__", {}).items() if name not in _SKIPPED}
    held.update({x: owner._buffers.get(x) for x in held.get("_non_persistent_buffers_set", ())})
    return {name: (x, _look(x, room)) for name, x in held.items()}


def _look(value: Any, room: int) -> Any:
    if type(value) in (*_SCALARS, sys.modules["torch"].device):
        return repr(value)  # as text, NaN equals NaN
    if type(value) in _PLAIN_CONTAINERS:
        if len(value) > room:
            return id(value), len(value)
        return [_look(x, room // (len(value) + 1)) for x in _items(value)]
    if type(value) is sys.modules["torch"].Tensor:
        return id(value), value.is_inference() or value._version
    is_small_array = type(value).__module__ == "numpy" and getattr(value, "size", 1e9) <= room
    return value.tobytes() if is_small_array else id(value)


def _items(container: Any) -> Any:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _modules_held_by(owner: Any) -> dict[str, Any]:
    """Such as a callback's moving average of the model."""
    kind, held = sys.modules["torch"].nn.Module, getattr(owner, "__dict__", {})
    return {
        name: x for name, x in held.items() if isinstance(x, kind) and not vars(x).get("_trainer")
    }


def _put(holder: dict[str, Any], name: str, value: Any, is_in_place: bool) -> None:
    """What was changed in place is so again, as something else may hold it too."""
    old: Any = holder.get(name)
    is_alike = type(old) is type(value) and getattr(old, "shape", 0) == getattr(value, "shape", 0)
    if not (is_in_place and is_alike):
        holder[name] = value
    elif hasattr(old, "clear"):
        old.clear()
        (old.update if hasattr(old, "update") else old.extend)(value)
    elif hasattr(old, "is_inference") and not old.is_inference():
        old.data.copy_(value)
    else:
        holder[name] = value
