"""Spells parameters as Hydra and OmegaConf read them: `null`, and no leading hyphens."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from hpd.trial.integrations import receipts


def watch_hydra(module: ModuleType) -> None:
    kind = module.OverridesParser
    kind.parse_overrides = _with_words_respelt(kind.parse_overrides, "overrides")


def watch_omegaconf(module: ModuleType) -> None:
    kind = module.BaseContainer
    kind.merge_with_dotlist = _with_words_respelt(kind.merge_with_dotlist, "dotlist")


def _with_words_respelt(method: Any, keyword: str) -> Any:
    @functools.wraps(method)
    def respelt(self: Any, *arguments: Any, **keywords: Any) -> Any:
        words = arguments[0] if arguments else keywords.pop(keyword)
        if isinstance(words, (list, tuple)):
            words = [_respelt(word) for word in words]
        return method(self, words, *arguments[1:], **keywords)

    return respelt


def _respelt(word: Any) -> Any:
    for parameter in receipts.parameters():
        for prefix in ("", "+", "++", "--"):
            if word == f"{prefix}{parameter.name}={parameter.text}":
                receipts.arrive([parameter])
                text = "null" if parameter.value is None else parameter.text
                fitted = f"{prefix.strip('-')}{parameter.name}={text}"
                if fitted != word:
                    receipts.tell_adapted()
                return fitted
    return word
