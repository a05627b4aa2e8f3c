"""Refuses a file whose search lies under keys that hpd ignores, as another tuner's file does."""

import re

from hpctl.studyfile.node import Node, Source
from hpctl.studyfile.spelling import squash

_SEARCH_KEY = re.compile(
    r"(search|param(eter)?|config|feasible)space|hyperparam|sweeper|^(tuner|searcher|gridsearch)$"
    r"|^(min|max|low|high|lower|upper|minval|maxval|bounds|range|values|vals|choices|distribution)$"
)
#: As Hydra, Ray Tune, Hyperopt and Guild write them.
_SEARCH_TEXT = re.compile(
    r"\b(choice|range|interval|q?(log_?)?uniform|q?(log)?randint|grid_search)[(\[]"
    r"|^[-+\d.e]+(, ?[-+\d.e]+)+$"
)
_METADATA_KEY = re.compile(r"tags|labels|keywords|notes?|comments?|authors?|owners?")


def check_no_search_is_ignored(source: Source) -> None:
    """Call this only if nothing varies, so that every trial would run on the defaults."""
    for key, node in source.ignored:
        if _holds_a_search(key, node):
            raise node.refusal(
                "this looks like a search, but hpd does not know the key, so nothing would vary. "
                "Put what is to be searched under `parameters`, such as "
                "`parameters: {lr: {min: 1e-5, max: 1e-3, log: true}, batch_size: [16, 32]}`. "
                "If it is no search, remove the key."
            )


def _holds_a_search(key: str, node: Node) -> bool:
    if _METADATA_KEY.fullmatch(squash(key)):
        return False
    if _SEARCH_KEY.search(squash(key)):
        return True
    match node.value:
        case dict(entries):
            return any(_holds_a_search(name, child) for name, child in entries.items())
        case list(items):
            choices = sum(not isinstance(item.value, dict) for item in items)
            return choices > 1 or any(_holds_a_search("", item) for item in items)
        case str(text):
            return bool(_SEARCH_TEXT.search(text[:200]))
    return False
