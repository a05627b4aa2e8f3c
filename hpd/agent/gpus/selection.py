"""Narrows the cards to those that the daemon is to manage."""

from collections.abc import Mapping

from hpd.agent.gpus.readers import FixedCards, GpuReader, Nvml
from hpd.agent.gpus.simulated import simulated_cards
from hpd.protocol.errors import Refusal
from hpd.protocol.machine import Card, Cards


async def open_reader(
    gpus: str | None, simulate: str | None, env: Mapping[str, str], strict: bool = True
) -> GpuReader:
    """Takes the options of `hpd start`. If `strict`, raises Refusal for a card that is missing."""
    source: GpuReader = FixedCards(simulated_cards(simulate)) if simulate else Nvml()
    visible = None if simulate else env.get("CUDA_VISIBLE_DEVICES")
    if gpus is None and visible is None:
        return source
    origin = "CUDA_VISIBLE_DEVICES" if gpus is None else "--gpus"
    chosen = (visible or "") if gpus is None else gpus
    words = [word.strip() for word in chosen.split(",")]
    if words[0].lower() in ("", "-1", "none"):
        return FixedCards(Cards(absent=f"{origin} selects no GPU"))
    if gpus is not None and strict:
        found = await source.read()
        unknown = [word for word in words if word and _match(found.cards, word) is None]
        if unknown and not found.fault:
            await source.aclose()
            have = ", ".join(f"{card.index} ({card.uuid})" for card in found.cards)
            remedy = (
                f"Choose from {have}" if have else f"Leave it out: {found.absent or 'none found'}"
            )
            raise Refusal(f"gpus: there is no GPU {unknown[0]!r}. {remedy}.")
    return _Selected(source, words, gpus is not None)


class _Selected:
    def __init__(self, source: GpuReader, words: list[str], by_option: bool) -> None:
        self._source, self._words, self._by_option = source, words, by_option
        self.changes = source.changes

    async def read(self) -> Cards:
        found = await self._source.read()
        self.changes = self._source.changes
        chosen = set()
        for word in self._words:
            card = _match(found.cards, word)
            if card is not None:
                chosen.add(card.uuid)
            elif not self._by_option:
                break  # as CUDA does
        cards = tuple(card for card in found.cards if card.uuid in chosen)
        if self._by_option and not cards and not found.fault:  # studies must not slip onto the CPU
            cause = found.absent or "none of the chosen cards is there"
            return Cards(
                fault=f"{cause}. Mend the driver or `gpus` in config.toml, and restart hpd"
            )
        return Cards(cards, found.absent, found.fault)

    async def aclose(self) -> None:
        await self._source.aclose()


def _match(cards: tuple[Card, ...], word: str) -> Card | None:
    """Finds a card by its index, its UUID, or an unambiguous start of that."""
    found = [
        card
        for card in cards
        if word == str(card.index) or (len(word) > 4 and card.uuid.lower().startswith(word.lower()))
    ]
    return found[0] if len(found) == 1 else None
