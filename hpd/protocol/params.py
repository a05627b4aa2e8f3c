"""Walks a trial's parameters, which may be nested in groups."""

from collections.abc import Container, Iterator, Mapping
from typing import Any


def leaves(
    group: Mapping[str, Any], path: tuple[str, ...] = (), whole: Container[tuple[str, ...]] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value with its path. A dict at a path in `whole` counts as one value."""
    for name, value in group.items():
        if isinstance(value, dict) and value and (*path, name) not in whole:
            yield from leaves(value, (*path, name), whole)
        else:
            yield (*path, name), value
