"""Finds the model that a trial saved at its end: the newest weights that it wrote."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Collection, Container, Iterator
from itertools import islice

from hpd.model.phase import Completed
from hpd.model.trial import Trial
from hpd.protocol.metric_name_heuristics import metrics_in
from hpd.protocol.spec import Objective
from hpd.scheduler.metric_series import pick_of
from hpd.store.folders import CHECKPOINT_NAME

_MOST_ENTRIES, _MOST_IN_A_FOLDER = 20_000, 2_000
_WEIGHTS = re.compile(
    r".*\.(pt|pth|pth\.tar|safetensors|ckpt|keras|onnx|gguf|cbm|ubj|skops)"
    r"|.*(model|weights).*\.(bin|h5|hdf5|msgpack|pb|npz|zip|pkl|pickle|joblib)"
)
#: These formats may hold anything, so such a file counts only if no other is clearly weights.
_MAYBE_WEIGHTS = re.compile(r".*\.(pkl|pickle|joblib|h5|hdf5)|(.*[_-])?model[_\d-]*\.(json|txt)")
_OTHER_STATE = re.compile(
    r"(?<![a-z])(opt|optim|optimizer|scheduler|scaler|rng|random|args|config|params|tokenizer|vocab"
    r"|label|preds?|predictions?|logits|history|losses|metrics|results?|scores|features|cache|data"
    r"|dataset)(?![a-z])"
)
#: With one of these beside them, weights are loaded by their folder's name.
_PRETRAINED = {"config.json", "adapter_config.json", "training_args.bin", "saved_model.pb"}
_OF_PRETRAINED = re.compile(
    r"((pytorch|adapter|tf|flax|saved)_)?model(-\d+-of-\d+)?\.(?!pt|pkl)\w+"
)
#: With one of these, the folders inside are parts of one model.
_COMPOSITE = {"modules.json", "model_index.json"}
#: Folders that hold no final model.
_SKIPPED = re.compile(rf"\..*|wandb|{CHECKPOINT_NAME}")


def find(
    folder: str,
    checkpoints: Container[str | None],
    best_by: str | None = None,
    outside: Collection[str] = (),
) -> str | None:
    """Shallow folders are read first, and a huge tree only in part. Links are not followed.

    `best_by` is the objective's name, if the trial's value is that of its best model. `outside`
    are the files that it has written elsewhere.
    """
    found: list[tuple[bool, int, str]] = []
    for place in list(dict.fromkeys(map(os.path.dirname, outside)))[:_MOST_IN_A_FOLDER]:
        with contextlib.suppress(OSError), os.scandir(place) as listing:
            found += _candidates(place, [x for x in listing if x.path in outside])
    queue, left = deque([folder]), _MOST_ENTRIES
    while queue and left > 0:
        with contextlib.suppress(OSError), os.scandir(here := queue.popleft()) as listing:
            entries = list(islice(listing, _MOST_IN_A_FOLDER))
            left -= len(entries) + 1
            if parts := [x for x in entries if x.name in _COMPOSITE]:
                found.append((True, parts[0].stat().st_mtime_ns, here))
                continue
            queue += [
                x.path
                for x in entries
                if x.is_dir(follow_symlinks=False)
                if x.path not in checkpoints and not _SKIPPED.fullmatch(x.name)
            ]
            found += _candidates(here, [x for x in entries if x.path not in checkpoints])
    ranked = ((_name_rank(name_of(x[-1], folder), best_by), *x) for x in found)
    return max(ranked)[-1] if found else None


def name_of(path: str, folder: str) -> str:
    """The part of a model's path that the script chose."""
    return path.removeprefix(folder) if path.startswith(folder) else os.path.basename(path)


def is_from_earlier_model(objective: Objective, trial: Trial) -> bool:
    """Whether a trial's value is that of an earlier model than its last."""
    series = trial.metrics.get(objective.name)
    return series is not None and pick_of(objective, series) not in ("last", "mean")


def may_differ(name: str, objective: Objective, trial: Trial) -> bool:
    """Whether the model of that name may be from another point of the trial than its value is."""
    assert isinstance(trial.phase, Completed)
    value, series, saved = trial.phase.values[0], trial.metrics.get(objective.name), trial.latest
    if series is None:
        return False
    if "best" in name.lower():
        peak = min(series.low, series.high, key=lambda x: x * objective.sign)
        return value != peak and not isinstance(series.pick, float)
    is_restored = (saved and saved.is_current and saved.value == value) or (
        series.is_saved and series.pick == value
    )
    return series.last != value and not is_restored


def _name_rank(name: str, best_by: str | None) -> int:
    """Ranks a name. For `val_accuracy`, `best_acc.pt` beats `best.pt`, then `best_loss.pt`."""
    if best_by is None or "best" not in name.lower():
        return 0
    theirs, ours = metrics_in(name), metrics_in(best_by)
    if any(x.startswith(y) or y.startswith(x) for x in theirs for y in ours):
        return 3
    return 1 if theirs else 2


def _candidates(folder: str, entries: list[os.DirEntry[str]]) -> Iterator[tuple[bool, int, str]]:
    """Whether each is certainly weights, when it was written, and the path that loads it."""
    is_pretrained = any(entry.name in _PRETRAINED for entry in entries)
    for entry in entries:
        name = entry.name.lower()
        is_certain = bool(_WEIGHTS.fullmatch(name))
        is_other = name.startswith(".") or (_OTHER_STATE.search(name) and "model" not in name)
        is_weights = (is_certain or _MAYBE_WEIGHTS.fullmatch(name)) and not is_other
        if is_weights and entry.is_file(follow_symlinks=False):
            path = folder if is_pretrained and _OF_PRETRAINED.fullmatch(name) else entry.path
            yield is_certain, entry.stat().st_mtime_ns, path
