"""Guesses from a parameter's name whether it is a size, and whether PBT may change it."""

import re
from typing import Literal

SizeKind = Literal["batch", "width", "depth"]

#: The usual names of the sizes that people search, as a name ends.
_USUAL_SIZES: dict[SizeKind, str] = {
    "batch": r"batch_?size|batch|bs|bsz",
    "width": r"(hidden|embed|embedding)(_(size|dim|units|width))?|d_model|width|units",
    "depth": r"layers?|depth",
}
_SIZE = (
    r"batch(?!_?norm)|hidden|width|depth|layers|heads|channels|filters|units|blocks|embed|experts"
    r"|len(gth)?$|(^|[_.])(dim|bsz?$)"
)
#: These also occur in the names of rates and weights, such as `layer_norm_eps`.
_SIZE_IF_INTEGER = (
    r"seq|token|context|block|dim|layer|channel|filter|unit|rank|beam|resolution|expert"
    r"|(image|img|crop|input|vocab).?size"
)
#: A count of these is a span of time, whatever else its name says.
_TIME_SPAN = r"step|epoch|iter(ation)?s?($|_)|warmup|cycle|accum|batches"
#: Besides sizes, these shape the model, the optimizer or the order of the data.
_FIXED = (
    r"size|vocab|batches|epoch|accumulat|seed|random_state|[fb][pf]16"
    r"|(^|_)((max|n|num|total|train|training)_(steps|iters?)"
    r"|r|rank|n_?layer|n_?head|n_embd|d_ff|kernel|stride"
    r"|(model|arch|architecture|backbone|activation|optim|optimizer|scheduler|dtype|precision"
    r"|tokenizer|dataset)(_(name|type|name_or_path|fn|function))?)$"
)
_RATE = r"(^|_)lr($|_(?!sched))|learning_rate|step_size|decay|drop"


def is_size(name: str, value: object) -> bool:
    """Whether a parameter that takes values like this one sets a dimension of some tensor."""
    has_size_word = _has(name, _SIZE) or (type(value) is int and _has(name, _SIZE_IF_INTEGER))
    return has_size_word and not _has(name, _TIME_SPAN)


def usual_size(name: str) -> SizeKind | None:
    """Which of the sizes that people usually search this is, if any."""
    return next((x for x, names in _USUAL_SIZES.items() if _has(name, rf"(^|_)({names})$")), None)


def looks_fixed(name: str, value: object) -> bool:
    """Whether a checkpoint probably depends on the parameter, so that PBT must not change it."""
    group, _, last = name.replace("-", "_").rpartition(".")
    if last in ("name", "type"):  # as in optimizer.name. Otherwise the group says nothing
        last = f"{group.rpartition('.')[2]}_{last}"
    return (is_size(last, value) or _has(last, _FIXED)) and not _has(last, _RATE)


def _has(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, name, re.IGNORECASE))
