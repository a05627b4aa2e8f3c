"""Which parameters population-based training may change in the middle of a run."""

import re

_FIXED = re.compile(
    r"batch(?!_?norm)|epoch|accumulat|seed|random_state"
    r"|layers|hidden|size|width|depth|heads|channels|filters|units|blocks|embed|vocab|experts"
    r"|len(gth)?$|[fb][pf]16|(^|_)(dim|(max|n|num|total|train|training)_(steps|iters?)$"
    r"|(bs|r|rank|n_?layer|n_?head|n_embd|d_ff|kernel|stride)$"
    r"|(model|arch|architecture|backbone|activation|optim|optimizer|scheduler|dtype|precision"
    r"|tokenizer|dataset)(_(name|type|name_or_path|fn|function))?$)",
    re.IGNORECASE,
)
_RATES = re.compile(r"(^|_)lr($|_(?!sched))|learning_rate|step_size|decay|drop", re.IGNORECASE)


def looks_fixed(name: str) -> bool:
    """Whether its name says that it shapes the model, the optimizer or the order of the data."""
    group, _, last = name.replace("-", "_").rpartition(".")
    if last in ("name", "type"):  # as in optimizer.name. Otherwise the group says nothing
        last = f"{group.rpartition('.')[2]}_{last}"
    return bool(_FIXED.search(last)) and not _RATES.search(last)
