"""Narrows the cards to those that the daemon is to manage."""

from collections.abc import Mapping
from itertools import takewhile

from hpd.agent.gpus.readers import GpuReader
from hpd.agent.gpus.simulated import simulated_cards
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import Card, Cards


async def open_reader(
    gpus: str | None, simulate: str | None, env: Mapping[str, str], strict: bool = True
) -> GpuReader:
    """Takes the options of `hpd start`. If `strict`, raises Refusal for a card that is missing."""
    fixed = simulated_cards(simulate) if simulate else None
    visible = None if simulate else env.get("CUDA_VISIBLE_DEVICES")
    if gpus is None and visible is None:
        return GpuReader(fixed)
    origin = "CUDA_VISIBLE_DEVICES" if gpus is None else "--gpus"
    chosen = (visible or "") if gpus is None else gpus
    words = [word.strip() for word in chosen.split(",")]
    if words[0].lower() in ("", "-1", "none"):
        return GpuReader(Cards(absent=f"{origin} selects no GPU"))
    reader = GpuReader(fixed, lambda found: _select(found, words, gpus is not None))
    if gpus is not None and strict:
        found = await reader.read_all()
        unknown = [word for word in words if word and _match(found.cards, word) is None]
        if unknown and not found.fault:
            await reader.aclose()
            have = ", ".join(f"{card.index} ({card.uuid})" for card in found.cards)
            cause = found.absent or "none found"
            remedy = f"Choose from {have}" if have else f"Leave it out: {cause}"
            raise Refusal(f"gpus: there is no GPU {unknown[0]!r}. {remedy}.")
    return reader


def _select(found: Cards, words: list[str], by_option: bool) -> Cards:
    named = [_match(found.cards, word) for word in words]
    if not by_option:  # CUDA ignores all that follows a word which names no card
        named = list(takewhile(bool, named))
    cards = tuple(card for card in found.cards if card in named)
    if by_option and not cards and not found.fault:  # studies must not slip onto the CPU
        cause = found.absent or "none of the chosen cards is there"
        return Cards(fault=f"{cause}. Mend the driver or `gpus` in config.toml, and restart hpd")
    return Cards(cards, found.absent, found.fault)


def _match(cards: tuple[Card, ...], word: str) -> Card | None:
    """Finds a card by its index, its UUID, or an unambiguous start of that."""
    found = [
        card
        for card in cards
        if word == str(card.index) or (len(word) > 4 and card.uuid.lower().startswith(word.lower()))
    ]
    return found[0] if len(found) == 1 else None
