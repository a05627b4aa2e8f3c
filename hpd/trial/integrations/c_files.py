"""Makes the libraries that open files from C follow a trial's view of the disk."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import shutil
import tempfile
from types import ModuleType
from typing import Any

from hpd.trial.files import wrappers
from hpd.trial.files.c_file_openers import FUNCTIONS
from hpd.trial.files.writes import Writer
from hpd.trial.patching import around


def watch(module: ModuleType) -> None:
    """Versions differ in what they have, so whatever is missing is passed over."""
    for name, at, keyword, mode in FUNCTIONS[module.__name__]:
        *owners, last = name.split(".")
        owner: Any = module
        for part in owners:
            owner = getattr(owner, part, None)
        if (original := getattr(owner, last, None)) is None:
            continue
        call = _redirecting(original, at, keyword, mode)
        if isinstance(original, type):
            call = _as_a_class(original, call)
        elif isinstance(vars(owner).get(last), staticmethod):
            call = staticmethod(call)
        setattr(owner, last, call)


def _redirecting(original: Any, at: int, keyword: str, mode: str) -> Any:
    @functools.wraps(original, updated=())
    def call(*arguments: Any, **named: Any) -> Any:
        given = arguments[at] if len(arguments) > at else named.get(keyword)
        if not isinstance(given, (str, os.PathLike)) or re.match(r":|\w+://|file:", str(given)):
            return original(*arguments, **named)
        if mode == "folder":
            found = wrappers.for_writing(given, Writer.for_filling)
        elif original.__name__.startswith(("read_", "scan_")) and "*" in str(given):
            matches = sorted(glob.glob(str(given), recursive=True))
            found = list(map(wrappers.for_reading, matches)) or given
        else:
            next_argument = arguments[at + 1] if len(arguments) > at + 1 else None
            found = wrappers.for_mode(given, mode or named.get("mode") or next_argument or "r")
        if len(arguments) > at:
            return original(*arguments[:at], found, *arguments[at + 1 :], **named)
        return original(*arguments, **{**named, keyword: found})

    return call


def _as_a_class(original: type, call: Any) -> type:
    """A class in C may allow no subclass, and its name may be used in annotations."""
    members = {
        "__call__": lambda cls, *arguments, **named: call(*arguments, **named),
        "__instancecheck__": lambda cls, value: isinstance(value, original),
        "__getattr__": lambda cls, name: getattr(original, name),
    }
    found: type = type("Redirecting", (type,), members)(original.__name__, (), {})
    found.__doc__, found.__module__ = original.__doc__, original.__module__
    return found


def watch_tokenizers(module: ModuleType) -> None:
    """A tokenizer's model chooses its files' names, so it saves elsewhere, and they are copied."""

    @around(module.BaseTokenizer, "save_model")
    def save_model(original: Any, self: Any, directory: str, prefix: str | None = None) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            return [shutil.copy(file, directory) for file in original(self, scratch, prefix)]


def watch_sentencepiece(module: ModuleType) -> None:
    """Its trainer is given the prefix of two files' names, perhaps in a line of options."""

    def follow(prefix: Any) -> str:
        view = wrappers.view if wrappers.writer else None
        with view.ledger if view else contextlib.nullcontext():  # so that both go to one folder
            wrappers.for_replacing(f"{prefix}.vocab")
            return str(wrappers.for_replacing(f"{prefix}.model")).removesuffix(".model")

    @around(module.SentencePieceTrainer, "_Train")
    def train(original: Any, arg: Any = None, **options: Any) -> Any:
        if isinstance(arg, str):
            arg = re.sub(r"(?<=--model_prefix=)\S+", lambda found: follow(found[0]), arg)
        elif "model_prefix" in options:
            options["model_prefix"] = follow(options["model_prefix"])
        return original(arg, **options)
