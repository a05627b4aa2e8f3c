"""The state of the live view: the latest update, what is kept of earlier ones, and the cursor."""

import time
from collections import defaultdict, deque
from typing import Literal

from hpctl.terminal import phrases
from hpctl.top.trial_list import TrialList, is_live
from hpd.protocol.views import NEWEST, Focus, StudyRow, TrialRow, Update

_HISTORY_SECONDS = 120
_MIN_TRIALS_FOR_RATE = 30  # that must have ended in that time, for their rate to be trusted


class UiState:
    def __init__(self, update: Update, has_colour: bool = False) -> None:
        self.has_colour = has_colour
        self.update = update
        self.study_id = update.study
        self.trials = TrialList()
        self.pane: Literal["studies", "trials"] | None = None  # where the keys act
        self.selected: int | None = None  # a trial's key; None stays with the top row
        self.is_past_newest = False  # the cursor has gone beyond the newest trials
        self.follows_work = False  # no study was chosen, so move on from one that ends
        self.trial_rows = 1  # how many there is room for
        self._nodes: set[str] = set()
        self.first_study = self.first_trial = self.first_card = 0
        self.utilization: dict[tuple[str, str], deque[int]] = defaultdict(
            lambda: deque(maxlen=_HISTORY_SECONDS)
        )
        self._ended_counts: dict[int, deque[tuple[float, int]]] = {}
        self._sampled = -1.0
        self.apply(update)

    @property
    def focus(self) -> Focus:
        everything = self.is_past_newest or self.trial_rows > NEWEST or self.trials.needs_everything
        return Focus(self.study_id, everything)

    @property
    def study(self) -> StudyRow | None:
        return next((row for row in self.update.studies if row.study.id == self.study_id), None)

    @property
    def study_index(self) -> int:
        ids = [row.study.id for row in self.update.studies]
        return ids.index(self.study_id) if self.study_id in ids else 0

    @property
    def trial_index(self) -> int:
        shown = self.trials.shown
        return shown.index(self.selected) if self.selected in shown else 0

    @property
    def trial(self) -> TrialRow | None:
        trials = self.trials
        return trials.rows[trials.shown[self.trial_index]] if trials.shown else None

    @property
    def has_nodes(self) -> bool:
        return len(self._nodes) > 1

    def apply(self, update: Update) -> None:
        self.update = update
        if update.study != self.study_id:
            self._switch_study(update.study)
        self._nodes.update(card.node for card in update.pool.cards)
        self._nodes.update(node.name for node in update.pool.nodes)
        self._nodes.update(x.node for row in update.trials for x in row.trial.attempts)
        self._apply_trials(update)
        is_untouched = self.follows_work and self.selected is None and not self.focus.everything
        has_ended = self.study and self.study.study.is_over
        if is_untouched and has_ended and not update.studies[0].study.is_over:
            self._switch_study(update.studies[0].study.id)
        if (now := time.monotonic()) - self._sampled > 0.8:
            self._sampled = now
            self._sample(now)

    def seconds_left(self, row: StudyRow) -> float | None:
        """Quick trials are timed by their rate, as much of the time passes between them."""
        counts, study = self._ended_counts.get(row.study.id), row.study
        if counts and study.planned and study.round is None:
            (then, before), (now, ended) = counts[0], counts[-1]
            if ended - before >= _MIN_TRIALS_FOR_RATE:
                return (study.planned - ended) * (now - then) / (ended - before)
        return row.seconds_left

    def move_study(self, by: int) -> None:
        if studies := self.update.studies:
            id = studies[max(min(self.study_index + by, len(studies) - 1), 0)].study.id
            if id != self.study_id:
                self._switch_study(id)
                self.follows_work = False

    def move_trial(self, by: int) -> None:
        if shown := self.trials.shown:
            i = max(min(self.trial_index + by, len(shown) - 1), 0)
            self.selected = shown[i] if i or not by else None
            has_gone_far = self.is_past_newest or i > NEWEST // 2
            self.is_past_newest = self.selected is not None and has_gone_far

    def _apply_trials(self, update: Update) -> None:
        trials = self.trials
        trials.metrics = self.study.study.metrics if self.study else []
        if update.is_first:
            trials.forget([key for key, row in trials.rows.items() if is_live(row)])
        trials.apply(update.trials)
        if self.selected is not None and self.selected not in trials.rows:
            self.is_past_newest = True  # It ended unseen, and is not among the newest.
        if not self.focus.everything:
            # There may be gaps before the newest, so older ones are not shown at all.
            oldest = max(trials.rows, default=0) - NEWEST
            old = (x for x in trials.rows.values() if 0 <= x.key <= oldest and not is_live(x))
            trials.forget([row.key for row in old if row.key != self.selected])

    def _switch_study(self, id: int | None) -> None:
        old, self.trials = self.trials, TrialList()
        if not old.order.startswith("="):
            self.trials.arrange(old.order, old.is_reversed, "")
        self.study_id, self.selected, self.is_past_newest, self.first_trial = id, None, False, 0

    def _sample(self, now: float) -> None:
        for card in self.update.pool.cards:
            if card.utilization is not None:
                self.utilization[card.node, card.uuid].append(card.utilization)
        running = [x.study for x in self.update.studies if x.study.state == "running"]
        self._ended_counts = {
            x.id: self._ended_counts.get(x.id, deque(maxlen=_HISTORY_SECONDS)) for x in running
        }
        for study in running:
            self._ended_counts[study.id].append((now, phrases.ended(study)))
