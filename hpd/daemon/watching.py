"""Pushes updates to a live view."""

from collections.abc import AsyncIterator, Callable

from hpd.daemon.engine import Engine
from hpd.protocol.views import PoolView
from hpd.protocol.watching import Focus, Update


async def updates(
    engine: Engine, focus: Focus, pool: Callable[[], PoolView]
) -> AsyncIterator[Update]:
    yield Update(pool())
