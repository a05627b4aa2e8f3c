"""Suggests where to search for an option, from its name and its default."""

import math
import re
from typing import Any

from msgspec import Struct

from hpctl.init.options import Option
from hpctl.studyfile.node import parse_number
from hpd.protocol.parameter_name_heuristics import usual_size

_NOT_ABOUT_TRAINING = (
    r"eval|val|valid|test|predict|log|logging|print|save|min|max|final|end|workers"
)
_IDENTIFIERS = r"seed|random_state|rank|world_size|port|gpus?|devices?|id|classes|labels"
_COMPONENTS = r"optim|optimizer|opt|scheduler|schedule|activation|act|pooling|norm"


class Range(Struct):
    value: Any  # as a study file has it
    is_usual: bool  # whether people search this, so that the draft does


def words_of(name: str) -> str:
    """Converts `batchSize` or `batch-size` to `batch_size`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w]", "_", name).lower()


def suggest(option: Option) -> Range | None:
    name = words_of(option.name)
    if option.kind in ("switch", "list", "bounded"):
        return None
    if len(option.choices) > 1:
        is_plain = all(isinstance(x, str | int | float) for x in option.choices)
        return Range(option.choices, has_word(name, _COMPONENTS)) if is_plain else None
    default = option.default
    if isinstance(default, str) and option.kind != "text":
        default = parse_number(default.strip())
    if not isinstance(default, int | float) or not abs(default) < 1e15:
        default = None
    is_identifier = _ends_with(name, _IDENTIFIERS) and "lora" not in name
    if is_identifier or has_word(name, _NOT_ABOUT_TRAINING):
        return None
    if default is None or default >= 0:
        usual: object = None
        if option.kind in ("float", "any") or (option.is_in_dict and default == 0):
            usual = _usual_float(name, default)
        if usual is None and option.kind in ("int", "any"):
            usual = _usual_integer(name, int(default) if default else None)
        if usual is not None:
            return Range(usual, is_usual=True)
    if default and option.kind in ("int", "float"):
        return Range(_around(default, option.kind), is_usual=False)
    return None


def is_training_length(option: Option) -> bool:
    """Whether it is a length of training. More is nearly always better, so it is not searched."""
    return has_word(option.name, r"epochs?|steps|iters|iterations|interval|every|freq")


def has_word(name: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|_)({pattern})(_|$)", words_of(name)))


def _ends_with(name: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|_)({pattern})$", name))


def _usual_float(name: str, default: float | None) -> dict[str, Any] | None:
    if _ends_with(name, r"lr|learning_?rate"):
        return _decades(default or 1e-3)
    if _ends_with(name, r"wd|weight_?decay|l2"):
        is_small = default is not None and 0 < default < 0.01
        return _decades(default or 0) if is_small else _linear(0.0, 0.1, 3 * (default or 0))
    if _ends_with(name, r"(dropout|drop_path|drop)(_(rate|prob|p))?"):
        return _linear(0.0, 0.5, default)
    if _ends_with(name, "momentum"):
        return _linear(0.8, 0.99, default)
    if _ends_with(name, r"warmup_ratio|label_smoothing(_factor)?"):
        return _linear(0.0, 0.2, default)
    return None


def _usual_integer(name: str, default: int | None) -> object:
    match usual_size(name):
        case "batch":
            return _doublings(default or 32)
        case "width":
            return _doublings(default or (8 if "lora" in name else 128))
        case "depth":
            layers = default or 2
            return {"min": max(1, layers // 2), "max": max(layers + 1, layers * 3 // 2)}
    return None


def _around(default: float, kind: str) -> dict[str, Any]:
    if kind == "int":
        low, high = sorted((int(default / 2) or int(default), int(default) * 2))
        return {"min": low, "max": high}
    if 0 < default < 0.01:
        return _decades(default)
    # What lies below 1 is often a share, a chance or a decay, which must stay there.
    far = (1 + default) / 2 if 1 / 3 < default < 1 else 2 * default
    near = 2 * default - 1 if 2 / 3 < default < 1 else default / 2
    return _linear(_rounded(near), _rounded(far), None)


def _doublings(default: int) -> list[int]:
    return sorted({default // 2 or 1, default, default * 2})


def _decades(default: float) -> dict[str, Any]:
    low = max(_rounded(default / 10), math.ulp(0))
    return {"min": low, "max": _rounded(default * 10), "log": True}


def _linear(low: float, high: float, including: float | None) -> dict[str, Any]:
    bounds = [low, high] if including is None else [low, high, _rounded(including)]
    return {"min": min(bounds), "max": max(bounds)}


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")
