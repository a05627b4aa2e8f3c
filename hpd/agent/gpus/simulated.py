"""Makes up cards, for trying hpd without any."""

import re

from hpd.protocol.machine import SIMULATED, Card, Cards
from hpd.protocol.units import parse_size


def simulated_cards(description: str) -> Cards:
    """Parses `4x24GiB` or `2x24GiB,1x12GiB`. Raises ValueError."""
    sizes: list[int] = []
    for part in description.split(","):
        found = re.fullmatch(r"\s*(?:([1-9]\d{0,2})\s*[x*]\s*)?(.*)", part, re.I | re.S)
        assert found is not None
        try:
            sizes += [parse_size(found[2])] * int(found[1] or 1)
        except ValueError:
            raise ValueError(
                f"{part!r} is not a count and a size. Write it like 4x24GiB."
            ) from None
    # No real card has such a UUID, so a trial that is given one sees none.
    names = [f"{SIMULATED}{index}" for index in range(len(sizes))]
    cards = (
        Card(name, index, "Simulated GPU", name, size, simulated=True)
        for index, (name, size) in enumerate(zip(names, sizes, strict=True))
    )
    return Cards(tuple(cards))
