"""Reads `checkpoints`, the study's disk budget."""

from hpctl.studyfile.keys import Keys, squash
from hpctl.studyfile.node import Node
from hpd.protocol.spec import Checkpoints
from hpd.protocol.units import parse_size

#: As many as a study can have trials.
_ALL = 10**9

KEYS = Keys(
    "keep_best max_size",
    synonyms={
        "keep_best": "keep keep_checkpoints_num num_to_keep save_top_k top_k save_total_limit "
        "max_to_keep save_trial_best",
        "max_size": "size budget disk max_disk limit quota",
    },
    elsewhere={"at the top level": "run_cap metric parameters command program pbt"},
)


def read_checkpoints(node: Node) -> Checkpoints:
    keys = KEYS.read(node, "a budget, such as {keep_best: 3, max_size: 50GiB}")
    return Checkpoints(
        keep_best=_count(keys["keep_best"]) if "keep_best" in keys else Checkpoints().keep_best,
        max_size=_size(keys["max_size"]) if "max_size" in keys else None,
    )


def _count(node: Node) -> int:
    if squash(str(node.value)) == "all":
        return _ALL
    what = "a whole number from 1, or `all`"
    if node.number(what) < 1:
        raise node.expected(f"{what}. The best trial's checkpoint is always kept")
    return node.whole(1, _ALL)


def _size(node: Node) -> int | None:
    if squash(str(node.value)) == "auto":
        return None
    return node.quantity(parse_size, "auto or a size with its unit, such as 50GiB")
