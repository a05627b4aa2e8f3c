"""Which parameters population-based training may change in the middle of a run."""

import re

_FIXED = re.compile(
    r"batch|(^|[_.])bs$|epoch|max_steps|num_steps|total_steps|accumulat|seed|random_state"
    r"|layers|hidden(?!.*drop)|(^|[_.])dim|size|width|depth|heads|channels|filters|units|embed(?!.*drop)"
    r"|(^|[_.])(lora_)?(r|rank)$|len(gth)?$|vocab|experts"
    r"|(^|[_.])(model|arch|architecture|backbone|optim|optimizer|scheduler|dtype|precision|dataset)"
    r"(_name|_type|_name_or_path)?$|[fb][pf]16",
    re.IGNORECASE,
)
_RATES = re.compile(r"(^|[_.])lr($|_(?!sched))|learning_rate|step_size|decay|drop", re.IGNORECASE)
#: A Trainer works out its position in the data from these, so a change derails a resumed run.
NEVER_FOR_A_TRAINER = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_steps",
)


def looks_fixed(name: str) -> bool:
    """Whether its name says that it shapes the model, the optimizer or the order of the data."""
    return bool(_FIXED.search(name)) and not _RATES.search(name)
