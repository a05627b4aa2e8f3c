"""Suggests where to search for an option, from its name and its default."""

import math
import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from hpctl.init.options import COMPUTED, Option
from hpctl.studyfile.node import parse_number
from hpd.protocol.parameter_name_heuristics import usual_size

_NOT_ABOUT_TRAINING = (
    r"evals?|val|valid|validation|test|predict|log|logger|logging|print|saves?|workers|callbacks"
    r"|checkpoint|wandb|timeout|verbose|verbosity|watchdog|precision|ddp|fsdp|deepspeed|limit"
)
_IDENTIFIERS = (
    r"seed|seed_everything|random_state|rank|world_size|port|gpus?|devices?|id|classes|labels"
    r"|(num_|n)nodes|jobs|n?threads?|proc|processes|folds?|splits|cv|version|start_epoch|bits?"
    r"|(input|output|in|out|vocab)_(size|dim|features|channels)"
)
#: With these, a usual name is that of a bound, or of the shape of the data.
_UNUSUAL = (
    r"min|max|final|end|(data|dataset|image|img|input|beam)_(width|depth)|warmup_(bias|momentum|lr)"
)
_COMPONENTS = r"optim|optimizer|opt|scheduler|schedule|activation|act|pooling|norm"
#: The settings of trees and other classical models, as their names end, with their usual bounds.
_CLASSICAL: dict[str, tuple[float, float]] = {
    "max_depth": (3, 12),
    "min_samples_leaf": (1, 20),
    "min_samples_split": (2, 20),
    "min_child_weight": (1, 10),
    "min_child_samples|min_data_in_leaf": (5, 100),
    "num_leaves|max_leaf_nodes|max_leaves": (8, 128),
    "n_neighbors": (1, 30),
    "subsample|colsample_by(tree|level|node)|(feature|bagging)_fraction": (0.5, 1.0),
    "l1_ratio": (0.0, 1.0),
    "reg_alpha|reg_lambda|lambda_l1|lambda_l2|l2_leaf_reg": (0.0, 10.0),
}
#: These names are also those of shares and decays, but not with these classes of scikit-learn.
_SCALES = {
    "alpha": r"\w*(Ridge|Lasso|ElasticNet)\w*|(SGD|MLP)(Classifier|Regressor)|\w+NB",
    "gamma": r"(Nu)?SV[CR]|OneClassSVM|KernelRidge",
}


class Range(Struct):
    value: Any  # as a study file has it
    is_usual: bool  # whether people search this, so that the draft does

    @property
    def is_range(self) -> bool:
        return isinstance(self.value, dict | list)


def words_of(name: str) -> str:
    """Converts `batchSize` or `batch-size` to `batch_size`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^\w]", "_", name).lower()


def mark_scales(options: list[Option], classes: list[str]) -> None:
    used = {name.rpartition(".")[2] for name in classes}
    for option in options:
        pattern = _SCALES.get(words_of(option.name).rpartition("_")[2])
        option.is_scale = any(pattern and re.fullmatch(pattern, name) for name in used)


def suggest(option: Option) -> Range | None:
    """A number with no range to suggest gets its default, as a constant."""
    found = _suggest(option)
    if found and not option.choices:
        for default in filter(None, option.other_defaults):
            if other := _suggest(replace(option, default=default)):
                found.value = _union(found.value, other.value)
    if found and option.is_usual is not None:
        found.is_usual = option.is_usual and found.is_range
    return found


def _suggest(option: Option) -> Range | None:
    name = words_of(option.name)
    if option.kind in ("switch", "list"):
        return None
    if len(option.choices) > 1:
        is_plain = all(isinstance(x, str | int | float) for x in option.choices)
        return Range(option.choices, is_component(name)) if is_plain else None
    default = option.default
    if isinstance(default, str):
        default = parse_number(default.strip())
    if option.kind == "text" or (isinstance(default, int | float) and not abs(default) < 1e15):
        return None
    if not isinstance(default, int | float):
        default = None
    is_identifier = _ends_with(name, _IDENTIFIERS) and lora_role(name) != "rank"
    if not (is_identifier or has_word(name, _NOT_ABOUT_TRAINING) or option.kind == "bounded"):
        # A config has no types: `dropout: 0` takes a fraction too.
        kind = "any" if option.is_in_dict and default in (0, 1) else option.kind
        if classical := _classical(name, default, kind):
            return Range(classical, is_usual=True)
        if option.is_scale and kind != "int" and default and default > 0:
            return Range(_decades(default), is_usual=True)
        if usual := _usual(name, default, kind):
            return Range(usual, is_usual=not has_word(name, _UNUSUAL))
        if default and default != -1:  # 0 and -1 mostly mean `none` and `no limit`
            return Range(_around(default, option.kind, name), is_usual=False)
    if option.default is COMPUTED:
        return Range(1, is_usual=False)
    is_known = default is not None or (option.kind != "any" and not option.is_required)
    return Range(default, is_usual=False) if is_known else None


def is_component(name: str) -> bool:
    return has_word(name, _COMPONENTS)


def lora_role(name: str) -> Literal["rank", "alpha"] | None:
    if not has_word(name, "q?lora|peft|adapter"):
        return None
    words = words_of(name)
    return (
        "rank" if _ends_with(words, "r|rank") else "alpha" if _ends_with(words, "alpha") else None
    )


def is_learning_rate(name: str) -> bool:
    return _ends_with(words_of(name), r"(lr|learning_?rate|eta)(_?0|_init|_initial|_start|_base)?")


def is_training_length(option: Option) -> bool:
    """Whether it is a length of training. More is nearly always better, so it is not searched."""
    return has_word(option.name, r"epochs?|steps|iters?|iterations|interval|every|freq|rounds?")


def has_word(name: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|_)({pattern})(_|$)", words_of(name)))


def _ends_with(name: str, pattern: str) -> bool:
    return bool(re.search(rf"(^|_)({pattern})$", name))


def _classical(name: str, default: float | None, kind: str) -> dict[str, Any] | None:
    for pattern, (low, high) in _CLASSICAL.items():
        if _ends_with(name, pattern):
            if kind == "int" and high <= 1:
                return None
            if kind == "float" and isinstance(low, int) and (default or 0) < 1:
                return None  # scikit-learn reads a float as a share of the rows
            number = int if kind == "int" or isinstance(low, int) else float
            bounds = [low, high, default] if default and default > 0 else [low, high]
            return {"min": number(min(bounds)), "max": number(max(bounds))}
    return None


def _usual(name: str, default: float | None, kind: str) -> object:
    if default is not None and default < 0:
        return None
    if kind != "int" and (found := _usual_float(name, default)):
        return found
    return _usual_integer(name, int(default) if default else None) if kind != "float" else None


def _usual_float(name: str, default: float | None) -> dict[str, Any] | None:
    if is_learning_rate(name) and not (default == 0 and has_word(name, _UNUSUAL)):
        decades = _decades(default or 1e-3)
        return decades | {"max": 1.0} if 0.1 < (default or 0) < 1 else decades
    if _ends_with(name, "c"):  # of support vector machines and logistic regression
        return _decades(default or 1.0)
    if _ends_with(name, r"wd|weight_?decay|l2"):
        is_small = default is not None and 0 < default < 0.01
        return _decades(default or 0) if is_small else _linear(0.0, 0.1, 3 * (default or 0))
    if _ends_with(name, r"(dropout|drop_path|drop)(_(rate|prob|p))?"):
        return _linear(0.0, 0.2 if has_word(name, "lora") else 0.5, default)
    if _ends_with(name, "momentum"):
        return _linear(0.8, 0.99, default)
    if _ends_with(name, r"warmup_ratio|label_smoothing(_factor)?"):
        return _linear(0.0, 0.2, default)
    return None


def _usual_integer(name: str, default: int | None) -> object:
    if lora_role(name) == "rank":
        return _doublings(default or 16)
    match usual_size(name):
        case "batch":
            return _doublings(default or 32)
        case "width":
            return _doublings(default or 128)
        case "depth":
            layers = default or 2
            return {"min": max(1, layers // 2), "max": max(layers + 1, layers * 3 // 2)}
    return None


def _around(default: float, kind: str, name: str) -> object:
    if kind == "int" or (default > 1 and default == int(default) and has_word(name, "epochs?")):
        whole = int(default)
        # Sizes often have to divide one another.
        if whole > 0 and (whole % 4 == 0 or has_word(name, "n?heads?|groups")):
            return _doublings(whole)
        low, high = sorted((int(whole / 2) or whole, whole * 2))
        return {"min": low, "max": high}
    if 0 < default < 0.01:
        return _decades(default)
    # What lies below 1 is often a share, a chance or a decay, which must stay there.
    far = (1 + default) / 2 if 1 / 3 < default <= 1 else 2 * default
    near = 2 * default - 1 if 2 / 3 < default < 1 else default / 2
    return _linear(_rounded(near), _rounded(far), None)


def _union(one: Any, other: Any) -> Any:
    if isinstance(one, list) and isinstance(other, list):
        return sorted({*one, *other})
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return one | {"min": min(one["min"], other["min"]), "max": max(one["max"], other["max"])}
    return one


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
