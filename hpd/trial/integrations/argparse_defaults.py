"""Notes an option whose value could overrule a parameter that only the config file carries.

Whether it does is up to the script's own merging, which can't be seen, so the study goes on.
"""

from __future__ import annotations

import atexit

from hpd.trial.files.unwrapped import tell_shim
from hpd.trial.parameter_receipts import is_same, parameters, spelling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

#: By a parameter's name: the action, namespace and other value of the last parse, and its caller's
#: globals. None once a parser has had the parameter's own value, as after `set_defaults`.
_rivals: dict[str, tuple[Any, Any, Any, dict[str, Any]] | None] = {}


def compare(actions: list[Any], namespace: Any, caller: dict[str, Any]) -> None:
    """Is called after each parse in a trial that has a config file."""
    searched = {x.name: x.value for x in parameters() if x.is_searched and not x.options}
    by_dest = {spelling(x.dest): x for x in actions if x.option_strings}
    for name, value in _leaves(searched):
        action = by_dest.get(spelling(name)) or by_dest.get(spelling(name.rpartition(".")[2]))
        parsed = getattr(namespace, action.dest, None) if action else None
        if isinstance(parsed, (int, float, str)) and _rivals.get(name, True):
            if not _rivals:
                atexit.register(_tell)
            is_own = is_same(f"{parsed}", value)
            _rivals[name] = None if is_own else (action, namespace, parsed, caller)


def _leaves(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _tell() -> None:
    """By now a script that lets the file win has often put the file's value in its arguments."""
    found, fixes = [], []
    for name, (action, namespace, parsed, caller) in ((x, y) for x, y in _rivals.items() if y):
        from hpd.trial.parameter_code_scan import is_own

        if getattr(namespace, action.dest, None) is parsed and is_own(caller):
            option = action.option_strings[-1]
            found.append(f"{option} stayed {parsed!r:.40}")
            is_flag = action.nargs == 0
            fix = f"add `{option} ${{{name}}}` to `command`"
            fixes.append(f"give {option} the default None" if is_flag else fix)
    if found:
        text = (
            f"The script's {' and '.join(found[:4])}, whatever the config file said. If its "
            f"options overrule the file, the search has no effect: {', and '.join(fixes[:4])}."
        )
        tell_shim(lambda wire: wire.Note("option over config", text), waits=True)
