"""Knows what the model in each of ModelCheckpoint's files scored, and which one the script keeps.

A file is saved before or after its step's values are logged, and `test` may score it much later. So
hpd is told each file's scores, and never guesses them from the order of events.
"""

from __future__ import annotations

import contextlib
import os
from types import ModuleType
from typing import Any

from hpd.trial import channel, checkpoints, wire
from hpd.trial.constants import base_name
from hpd.trial.data_and_weight_fingerprints import weights
from hpd.trial.patching import around
from hpd.trial.training_progress import as_trainer


class Models:
    """The models that one `fit` call has been through, each known by its step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._origin = trainer, channel.SCRIPT
        self.is_heard = trainer.is_global_zero and channel.is_first_rank()
        self._steps: dict[int, int] = {}  # by the fingerprint of their weights
        self._scores: dict[int, dict[str, float]] = {}
        self._files: dict[str, int] = {}
        self._unannounced: list[str] = []
        self._needed: list[str] = []
        self._bests: list[int] = []  # of the callbacks that save on merit
        self._kept: int | None = None
        self._in_force = 0

    def state(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_steps", "_scores", "_files")}

    def restore(self, state: dict[str, Any], is_clone: bool) -> None:
        vars(self).update(state)
        self._files = {} if is_clone else self._files

    def on_weights(self) -> None:
        if self.is_heard and (found := _fingerprint(self._trainer.lightning_module)):
            self._steps[found] = self._trainer.global_step

    def on_scores(self, values: dict[str, float]) -> None:
        step = self._trainer.global_step
        if self.is_heard and values:
            self._scores.setdefault(step, {}).update(values)
            self._unannounced += self._files_of(step)

    def scores_now(self) -> dict[str, float]:
        return self._scores.get(self._trainer.global_step, {})

    def on_saved(self, path: str) -> None:
        if self.is_heard and "://" not in (path := os.fspath(path)):
            self._files[os.path.abspath(path)] = self._trainer.global_step
            self._unannounced.append(os.path.abspath(path))

    def remove_if_stale(self, path: str) -> None:
        """An attempt that repeats some steps would save `best-v1.ckpt`, and load `best.ckpt`."""
        is_own = self.is_heard and checkpoints.is_in_trial_folder(path)
        if is_own and os.path.abspath(path) not in self._files and os.environ["HPD_ATTEMPT"] != "0":
            with contextlib.suppress(OSError):
                began = os.stat(os.environ["HPD_CHANNEL"]).st_mtime_ns
                if os.lstat(path).st_mtime_ns < began and not os.path.islink(path):
                    os.unlink(path)

    def announce(self, origin: wire.Origin) -> None:
        self._origin = origin
        if self._unannounced:
            wait_for_writes(self._trainer)
            paths, self._unannounced = dict.fromkeys(self._unannounced), []
            for path in filter(checkpoints.is_synced, paths):
                self._announce(path)

    def needed(self) -> list[str]:
        """The script may yet load any fit's best models."""
        own = _needed_by(self._trainer) if self._trainer else []
        return [*own, *(path for x in _ended for path in x._needed)]

    def end(self, origin: wire.Origin) -> None:
        """The value is that of the best model, if a callback saves on merit."""
        trainer, metric = self._trainer, base_name(os.environ.get("HPD_METRIC", ""))
        self._needed = _needed_by(trainer)
        self.announce(origin)
        savers = [x for x in trainer.checkpoint_callbacks if getattr(x, "monitor", None)]
        savers.sort(key=lambda x: x.monitor != metric)
        paths = [os.path.abspath(x.best_model_path) for x in savers if x.best_model_path]
        self._bests = [self._files[x] for x in paths if x in self._files]
        self._kept = self._bests[0] if self._bests else None
        self._trainer = None  # which would keep the model on its card
        _ended.append(self)
        channel.before_result = _on_result
        self._say_in_force(trainer.global_step)
        best = paths[0] if paths and paths[0] not in self._files else None
        for earlier in (x for x in _ended if best in x._files and x._origin == origin):
            # This fit has gone on with that one's training, and has not beaten its best.
            earlier._kept = earlier._files[str(best)]
            earlier._say_in_force(earlier._kept)
            disown(self.is_heard)

    def on_loaded(self, step: int) -> None:
        """Of a callback's other files the script may load any number, to average them."""
        if step in self._bests or not self._bests:
            self._kept = step
        self._say_in_force(step)

    def on_evaluated(self, step: int, values: dict[str, float], is_validation: bool) -> None:
        known = self._scores.get(step, {})
        self._scores[step] = {**known, **values} if is_validation else {**values, **known}
        self._say_in_force(step)

    def take_result(self, result: dict[str, float]) -> bool:
        """Says whether it is the score of one of the files."""
        value = next(iter(result.values()))
        for step in (self._kept, self._in_force, *self._files.values()):
            scores = {} if step is None else self._scores.get(step, {})
            if step is not None and value in scores.values() and self._files_of(step):
                scores.update(result)
                self._say_in_force(step)
                return True
        is_anothers = any(value in scores.values() for scores in self._scores.values())
        if is_anothers or self._kept not in (None, self._in_force):
            disown(self.is_heard)
        return False

    def step_of(self, fingerprint: int | None) -> int | None:
        return self._steps.get(fingerprint or 0)

    def _say_in_force(self, step: int) -> None:
        """The script's model is that of this step, so a figure that it prints next is too."""
        if not self.is_heard:
            return
        self._in_force, files = step, self._files_of(step)
        kept = files if self._kept is None else self._files_of(self._kept)
        # Of the files outside a trial's folder, as a job's are, hpd remembers only the last.
        told = files + [x for x in kept if not checkpoints.is_in_trial_folder(x)]
        for path in told:
            self._announce(path)
        picks = {} if self._kept is None else self._scores.get(self._kept, {})
        with as_trainer(self._origin):
            channel.summarize(picks, weights="" if files and told[-1] in files else "changed")
        for path in kept:
            channel.tell(wire.Checkpoint(path))

    def _files_of(self, step: int) -> list[str]:
        """The one that is named for its score comes last, and so is the one to be shown."""
        found = [path for path, x in self._files.items() if x == step and os.path.exists(path)]
        return sorted(found, key=lambda x: not os.path.basename(x).startswith("last"))

    def _announce(self, path: str) -> None:
        step = self._files[path]
        with as_trainer(self._origin):
            scores = self._scores.get(step, {})
            checkpoints.announce(path, step, resumable=False, scores=scores, needs=self.needed())


_ended: list[Models] = []


def watch(module: ModuleType) -> None:
    @around(module.LightningModule, "load_state_dict")
    def load_state_dict(original: Any, self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        if found := _find(self):
            found[0].on_loaded(found[1])
        elif _ended:
            disown(_ended[-1].is_heard)
        return result


def disown(is_first_rank: bool) -> None:
    """What is reported next is not known to be the last checkpoint's score."""
    if is_first_rank:
        channel.summarize({}, weights="changed")


def _on_result(result: dict[str, float]) -> None:
    """A function may return the score of any of the models, under a name of its own."""
    any(models.take_result(result) for models in reversed(_ended))


def on_evaluated(model: Any, values: dict[str, float], is_validation: bool) -> None:
    if found := _find(model):
        found[0].on_evaluated(found[1], values, is_validation)


def wait_for_writes(trainer: Any) -> None:
    """`AsyncCheckpointIO` writes in one thread of its own."""
    if executor := getattr(trainer.strategy._checkpoint_io, "_executor", None):
        executor.submit(int).result()


def _find(model: Any) -> tuple[Models, int] | None:
    fingerprint = _fingerprint(model) if _ended else None
    steps = ((x, x.step_of(fingerprint)) for x in reversed(_ended))
    return next(((x, step) for x, step in steps if step is not None), None)


def _needed_by(trainer: Any) -> list[str]:
    paths = []
    for saver in trainer.checkpoint_callbacks:
        paths += [getattr(saver, f"{name}_model_path", "") for name in ("best", "last")]
        paths += saver.best_k_models if getattr(saver, "save_top_k", 0) > 0 else []
    return [os.path.abspath(x) for x in paths if x]


def _fingerprint(model: Any) -> int | None:
    sample = weights(model)
    return hash(tuple(sample)) if sample else None
