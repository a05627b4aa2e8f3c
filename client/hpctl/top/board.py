"""All that the view knows: the latest update, what it remembers of earlier ones, and the cursor."""

import time
from collections import defaultdict, deque
from typing import Literal

from hpctl.terminal import phrases
from hpctl.top.listing import Listing, is_live
from hpd.protocol.live_view import NEWEST, Focus, StudyRow, TrialRow, Update

_HISTORY = 120  # seconds
_ENOUGH = 30  # trials that must have ended in that time, for their rate to be trusted


class Board:
    def __init__(self, update: Update, has_colour: bool = False) -> None:
        self.has_colour = has_colour
        self.update = update
        self.study_id = update.study
        self.listing = Listing()
        self.pane: Literal["studies", "trials"] | None = None  # where the keys act
        self.pinned: int | None = None  # the chosen trial; None stays with the top row
        self.is_deep = False  # the cursor has gone beyond the newest trials
        self.is_roaming = False  # no study has been chosen, so go where the work is
        self.room = 1  # for rows of trials
        self._nodes: set[str] = set()
        self.first_study = self.first_trial = self.first_card = 0
        self.loads: dict[tuple[str, str], deque[int]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self._ends: dict[int, deque[tuple[float, int]]] = {}
        self._sampled = -1.0
        self.take(update)

    @property
    def focus(self) -> Focus:
        everything = self.is_deep or self.room > NEWEST or self.listing.needs_everything
        return Focus(self.study_id, everything)

    @property
    def study(self) -> StudyRow | None:
        return next((row for row in self.update.studies if row.study.id == self.study_id), None)

    @property
    def study_at(self) -> int:
        return next((at for at, x in enumerate(self.update.studies) if x is self.study), 0)

    @property
    def trial_at(self) -> int:
        shown = self.listing.shown
        return shown.index(self.pinned) if self.pinned is not None and self.pinned in shown else 0

    @property
    def trial(self) -> TrialRow | None:
        listing = self.listing
        return listing.rows[listing.shown[self.trial_at]] if listing.shown else None

    @property
    def has_nodes(self) -> bool:
        return len(self._nodes) > 1

    def take(self, update: Update) -> None:
        self.update = update
        if update.study != self.study_id:
            self._turn_to(update.study)
        self._nodes.update(card.node for card in update.pool.cards)
        self._nodes.update(node.name for node in update.pool.nodes)
        self._nodes.update(x.node for row in update.trials for x in row.trial.attempts)
        self._take_trials(update)
        is_untouched = self.is_roaming and self.pinned is None and not self.focus.everything
        if is_untouched and self.study and self.study.study.is_over:
            first = update.studies[0].study
            if not first.is_over:
                self._turn_to(first.id)
        if (now := time.monotonic()) - self._sampled > 0.8:
            self._sampled = now
            self._sample(now)

    def seconds_left(self, row: StudyRow) -> float | None:
        """Quick trials are timed by their rate, as much of their time goes in between them."""
        ends, study = self._ends.get(row.study.id), row.study
        if ends and study.planned and study.round is None and ends[-1][1] - ends[0][1] >= _ENOUGH:
            (then, before), (now, ended) = ends[0], ends[-1]
            return (study.planned - ended) * (now - then) / (ended - before)
        return row.seconds_left

    def move_study(self, by: int) -> None:
        if studies := self.update.studies:
            id = studies[max(min(self.study_at + by, len(studies) - 1), 0)].study.id
            if id != self.study_id:
                self._turn_to(id)
                self.is_roaming = False

    def move_trial(self, by: int) -> None:
        if shown := self.listing.shown:
            at = max(min(self.trial_at + by, len(shown) - 1), 0)
            self.pinned = shown[at] if at or not by else None
            self.is_deep = self.pinned is not None and (self.is_deep or at > NEWEST // 2)

    def _take_trials(self, update: Update) -> None:
        listing = self.listing
        listing.metrics = self.study.study.metrics if self.study else []
        if update.is_first:
            listing.forget([key for key, row in listing.rows.items() if is_live(row)])
        listing.take(update.trials)
        if self.pinned is not None and self.pinned not in listing.rows:
            self.is_deep = True  # it ended while nobody was looking, and is not among the newest
        if not self.focus.everything:
            # There may be gaps before the newest, so older ones are not shown at all.
            oldest = max(listing.rows, default=0) - NEWEST
            old = (x for x in listing.rows.values() if 0 <= x.key <= oldest and not is_live(x))
            listing.forget([row.key for row in old if row.key != self.pinned])

    def _turn_to(self, id: int | None) -> None:
        old, self.listing = self.listing, Listing()
        if not old.order.startswith("="):
            self.listing.arrange(old.order, old.is_reversed, "")
        self.study_id, self.pinned, self.is_deep, self.first_trial = id, None, False, 0

    def _sample(self, now: float) -> None:
        for card in self.update.pool.cards:
            if card.utilization is not None:
                self.loads[card.node, card.uuid].append(card.utilization)
        running = [x.study for x in self.update.studies if x.study.state == "running"]
        self._ends = {x.id: self._ends.get(x.id, deque(maxlen=_HISTORY)) for x in running}
        for study in running:
            self._ends[study.id].append((now, phrases.ended(study)))
