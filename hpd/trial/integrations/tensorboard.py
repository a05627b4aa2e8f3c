"""Reports the scalars of torch's and tensorboardX's `SummaryWriter`, and keeps trials' apart."""

from __future__ import annotations

import functools
import os
import weakref
from types import ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.constants import base_name
from hpd.trial.files.path_classification import is_for_one_run, is_within
from hpd.trial.integrations import loggers
from hpd.trial.patching import around

_NAME = "TensorBoard"


def watch(module: ModuleType) -> None:
    """Both packages have the same classes. The handlers' arguments have the names of theirs."""
    writer = module.SummaryWriter

    @around(writer, "add_scalar")
    def add_scalar(
        original: Any,
        self: Any,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        *rest: Any,
        **named: Any,
    ) -> None:
        with loggers.outermost() as is_heard:
            original(self, tag, scalar_value, global_step, *rest, **named)
        if is_heard:
            _report(self, global_step, {tag: scalar_value})

    @around(writer, "add_scalars")
    def add_scalars(
        original: Any,
        self: Any,
        main_tag: Any,
        tag_scalar_dict: Any,
        global_step: Any = None,
        *rest: Any,
        **named: Any,
    ) -> None:
        with loggers.outermost() as is_heard:
            original(self, main_tag, tag_scalar_dict, global_step, *rest, **named)
        if not is_heard:
            return
        _report(self, global_step, {f"{main_tag}/{x}": y for x, y in tag_scalar_dict.items()})
        # TensorBoard draws them as one chart, by whose name a study may ask for them.
        if main_tag == base_name(os.environ.get("HPD_METRIC", "")):
            for key, value in tag_scalar_dict.items():
                run, split = f"{_folder(self)}/{key}", loggers.split_of(key)
                loggers.report(_NAME, run, global_step, {main_tag: value}, split)

    @around(writer, "add_hparams")
    def add_hparams(
        original: Any, self: Any, hparam_dict: Any, metric_dict: Any, *rest: Any, **named: Any
    ) -> None:
        with loggers.outermost() as is_heard:
            original(self, hparam_dict, metric_dict, *rest, **named)
        if is_heard:  # they are results, whichever writer takes them
            loggers.report(_NAME, "", None, metric_dict)

    @around(module.FileWriter, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        if arguments:
            arguments = (for_this_trial(str(arguments[0])), *arguments[1:])
        for name in options.keys() & {"log_dir", "logdir"}:
            options[name] = for_this_trial(str(options[name]))
        original(self, *arguments, **options)
        if loggers.is_in_trial():
            loggers.close_at_end(functools.partial(_finish, weakref.ref(self.event_writer)))


def _finish(reference: weakref.ref[Any], is_cut_short: bool) -> None:
    """What the writer's thread has yet to write would be lost. Exit hooks may still write more."""
    if (events := reference()) and is_cut_short:
        events.close()
    elif events:
        events.flush()


def _report(writer: Any, step: Any, values: dict[Any, Any]) -> None:
    folder = _folder(writer)
    loggers.report(_NAME, folder, step, values, _split_of(folder))


def _folder(writer: Any) -> str:
    return str(getattr(writer, "logdir", None) or writer.log_dir)


@functools.lru_cache(256)
def _split_of(folder: str) -> str:
    """Only a bare word counts: `runs/test-3` and `runs/train_resnet` are experiments."""
    word = os.path.basename(folder.rstrip("/"))
    return loggers.split_of(word) if word.isalpha() else ""


def for_this_trial(folder: str) -> str:
    """TensorBoard would draw all the event files in one folder as one run."""
    name = loggers.trial_name(folder)
    if not name or name in folder:
        return folder
    if is_within(os.path.realpath(folder), os.path.realpath(os.environ["HPD_TRIAL_DIR"])):
        return folder
    parts = folder.rstrip("/").split("/")
    # A folder that is named for one run is hidden from other trials, and so from TensorBoard.
    for at in range(max(len(parts) - 2, 0), len(parts)):
        path = "/".join(parts[: at + 1])
        if is_for_one_run(path) and not is_within(os.getcwd(), os.path.abspath(path)):
            parts[at] += f"-{name}"
            break
    else:
        parts.append(name)
    moved = "/".join(parts)
    if "://" not in moved:  # or tensorboardX would fail in one of two ranks that both make it
        os.makedirs(moved, exist_ok=True)
    channel.note("tensorboard", f"Each trial has its own TensorBoard folder, such as {moved}.")
    return moved
