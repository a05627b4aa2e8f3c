"""Walks a trial's parameters, which may be nested in groups."""

from collections.abc import Container, Iterator, Mapping
from typing import Any


def leaves(
    group: Mapping[str, Any], path: tuple[str, ...] = (), whole: Container[tuple[str, ...]] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Spreads nested groups out, except the dicts at the paths in `whole`."""
    for name, value in group.items():
        if isinstance(value, dict) and value and (*path, name) not in whole:
            yield from leaves(value, (*path, name), whole)
        else:
            yield (*path, name), value
