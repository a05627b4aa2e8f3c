"""Makes up cards, for trying hpd without any."""

import re

from hpd.protocol.hardware import SIMULATED, Card, Cards
from hpd.protocol.units import parse_size


def simulated_cards(description: str) -> Cards:
    """Parses `4x24GiB` or `2x24GiB,1x12GiB`. Raises ValueError."""
    cards: list[Card] = []
    for part in description.split(","):
        counted = re.match(r"\s*([1-9]\d{0,2})\s*[x*]", part, re.I)
        try:
            size = parse_size(part.removeprefix(counted[0]) if counted else part)
        except ValueError:
            advice = "Write it like 4x24GiB."
            raise ValueError(f"{part!r} is not a count and a size. {advice}") from None
        for _ in range(int(counted[1]) if counted else 1):
            uuid = f"{SIMULATED}{len(cards)}"  # no real card has it, so a trial sees none
            cards.append(Card(uuid, len(cards), "Simulated GPU", uuid, size, simulated=True))
    return Cards(tuple(cards))
