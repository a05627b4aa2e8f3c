"""Compares a Trainer's values in force with the searched parameters of the same name.

A value that merely differs is no evidence, as scripts scale and split what they are given. One
that is a default, or is written out in the script, cannot have come from the parameter. A script
may also train in stages, of which only one takes a parameter, so the decision waits for its end.
"""

from __future__ import annotations

import atexit
import dis
import inspect
import linecache
import math
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from hpd.trial import channel, early_exit, oom, wire
from hpd.trial.parameter_receipts import module_of, parameters
from hpd.trial.patching import around, stack

#: What a script's own search has drawn for this trial. It takes the place of the study's.
drawn: dict[str, Any] | None = None
#: Set where no later training could take a parameter.
is_only_training = False
#: For each parameter that a training has had, why it took no effect, or None if it ever did.
_findings: dict[str, str | None] = {}
_GROUP_KEYS = {"learning_rate": "lr", "lr": "lr", "weight_decay": "weight_decay"}
_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau")
#: On such a line a constant may be a bound on a parameter, or stand in for it now and then.
_CHOOSES = re.compile(r"\b(min|max|clip|clamp|if|or)\b")
#: These have a learning rate too, which hpd does not see.
_OTHER_LEARNERS = {"xgboost", "lightgbm", "catboost", "sklearn.ensemble"}
_given: set[tuple[str, float]] = set()  # to any optimizer, be it a Trainer's or not
_trainers: list[Any] = []  # those that are training, and have yet to take a step


def watch(module: ModuleType) -> None:
    @around(module.Trainer, "_inner_training_loop")
    def training_loop(
        original: Any, self: Any, batch_size: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if "HPD_CHANNEL" not in os.environ:
            return original(self, batch_size, *rest, **named)
        if self.args.auto_find_batch_size:
            _check_batch_size(self.args, batch_size)
        _trainers.append(self)
        try:
            return original(self, batch_size, *rest, **named)
        except BaseException as error:
            _findings.clear()  # the stages that were to follow may never come
            if self.args.auto_find_batch_size and oom.GPU.search(ascii(error).encode()):
                channel.tell(wire.OutOfMemory())  # if packing caused it, the trial runs again
            raise
        finally:
            _trainers[:] = [x for x in _trainers if x is not self]

    @around(module.CallbackHandler, "call_event")
    def call_event(original: Any, self: Any, event: str, *rest: Any, **given: Any) -> Any:
        control = original(self, event, *rest, **given)
        if _trainers and _trainers[-1].callback_handler is self and event in _LOOKS:
            _look(_trainers.pop(), has_stepped=event == "on_optimizer_step")
        return control

    @around(sys.modules["torch"].optim.Optimizer, "add_param_group")
    def add_param_group(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        _given.update(x for x in self.param_groups[-1].items() if type(x[1]) is float)


def conclude() -> None:
    """Called once the script has done all its training."""
    faults = [
        _findings[name] or ""
        for name, short, value in _numbers()
        if _findings.get(name) and not _is_used_elsewhere(short, value)
    ]
    _findings.clear()
    if faults and getattr(sys, "last_value", None) is None and channel.is_first_rank():
        channel.ask(wire.Fault("setup", " ".join(faults)))


def _is_used_elsewhere(name: str, value: float) -> bool:
    key = _GROUP_KEYS.get(name)
    return (key, value) in _given or (key == "lr" and not _OTHER_LEARNERS.isdisjoint(sys.modules))


def _searched() -> dict[str, Any]:
    if drawn is not None:
        return drawn
    return {x.name: x.value for x in parameters() if x.is_searched}


def _numbers() -> Iterator[tuple[str, str, float]]:
    """Each searched number's name, the last part of that, and its value."""
    for name, value in _searched().items():
        if type(value) in (int, float):
            yield name, name.rpartition(".")[2].replace("-", "_"), value


def _check_batch_size(args: Any, batch_size: int) -> None:
    if batch_size >= args.train_batch_size:
        return
    own, steps = args.per_device_train_batch_size, args.gradient_accumulation_steps
    for name, short, value in _numbers():
        is_about_batches = ("batch" in short or short == "bs") and "eval" not in short
        if is_about_batches and value in (own, own * steps, own * steps * args.world_size):
            channel.run_watchers()
            text = (
                f"{name}={value} does not fit in memory, and auto_find_batch_size was about to "
                "train with smaller batches instead. Search smaller sizes, or make up the size "
                "with gradient_accumulation_steps"
            )
            channel.ask(wire.Fault("overruled", text))


def _look(trainer: Any, has_stepped: bool) -> None:
    for name, short, value in _numbers():
        check = _CHECKS.get(short)
        if check and _findings.get(name, "not yet") is not None:
            why = check(trainer, short, value) if has_stepped else None
            _findings[name] = why and f"{name} is searched, but takes no effect: {why}."
    # A member of a population pauses long before its end, and only its first training is followed.
    if is_only_training or early_exit.interval():
        conclude()
    elif any(_findings.values()):
        atexit.register(conclude)


def _in_optimizer(trainer: Any, name: str, value: float) -> str | None:
    key, groups = _GROUP_KEYS[name], getattr(trainer.optimizer, "param_groups", ())
    field = "learning_rate" if key == "lr" else key
    in_force = [x.get("initial_lr", x.get(key)) if key == "lr" else x.get(key) for x in groups]
    if any(x is None or x == value for x in in_force) or not in_force:
        return None
    if any("opt" in x.lower() for x in _searched()):  # some optimizers may be meant to go without
        return None
    if key == "lr" and (1 in in_force or _is_rate_set_elsewhere(trainer)):
        return None
    defaults = list(_defaults(trainer, field, key))
    if not all(x == 0 or any(x is y for y in defaults) or _is_literal(x) for x in in_force):
        return None
    if getattr(trainer.args, field) == value:
        fix = f"The script makes its own optimizer, so give that {key}=args.{field}"
    else:
        fix = f"Pass the parameter to TrainingArguments as {field}, or to the script's optimizer"
    return f"this trial was to have {value:g}, and trains with a fixed {max(in_force):g}. {fix}"


def _is_rate_set_elsewhere(trainer: Any) -> bool:
    """A callback may set it, or a schedule that does not start from the optimizer's own rate."""
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    rates = [group["lr"] for group in trainer.optimizer.param_groups]
    is_known = type(scheduler).__module__.startswith("torch.") and not hasattr(scheduler, "max_lrs")
    return not is_known or getattr(scheduler, "_last_lr", rates) != rates


def _in_epochs(trainer: Any, name: str, value: float) -> str | None:
    args = trainer.args
    if args.max_steps <= 0:
        if args.num_train_epochs is args.__dataclass_fields__[name].default and value != 3:
            return "the Trainer keeps to its default of 3. Pass it to TrainingArguments"
        return None
    is_searched = any(x.endswith("max_steps") for x in _searched())
    if args.num_train_epochs != value or is_searched or _is_worked_out(trainer, value):
        return None
    return (
        f"max_steps={args.max_steps} overrules it. Leave max_steps out, or search that instead of "
        "the epochs"
    )


def _is_worked_out(trainer: Any, epochs: float) -> bool:
    """Whether max_steps may be the script's own count of the steps in that many epochs."""
    args = trainer.args
    if re.search(rf"--max.steps.{args.max_steps}\b", " ".join(sys.argv)):
        return False
    try:
        batches = len(trainer.callback_handler.train_dataloader)
    except TypeError:  # a stream, for which a Trainer must be told max_steps
        return args.max_steps <= 256 or not _is_literal(args.max_steps)  # small ones are shared
    ranks, steps = args.world_size, args.gradient_accumulation_steps
    counts = (batches / steps, batches, batches * ranks / steps, batches * ranks)
    return any(epochs * (x - 1) - 1 < args.max_steps <= epochs * math.ceil(x) + 1 for x in counts)


def _in_warmup(trainer: Any, name: str, value: float) -> str | None:
    args = trainer.args
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    is_trainers = getattr(trainer, "_created_lr_scheduler", False)
    if kind not in _WITHOUT_WARMUP or not is_trainers or getattr(args, name, None) != value:
        return None
    if any("sched" in x for x in _searched()):
        return None
    return f"lr_scheduler_type={kind} has no warm-up. Use one that has, as constant_with_warmup"


def _defaults(trainer: Any, field: str, key: str) -> Iterator[object]:
    yield trainer.args.__dataclass_fields__[field].default
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if parameter := inspect.signature(type(optimizer)).parameters.get(key):
        yield parameter.default


def _is_literal(number: float) -> bool:
    """Whether this very object is written in the code that has led here. A result of arithmetic
    never is, whatever its value."""
    plumbing = ("hpd.", "transformers.")
    codes = [x.f_code for x in stack() if not module_of(x).startswith(plumbing)]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
    lines = []
    for code in codes:
        starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
        for step in dis.get_instructions(code):
            line = starts.get(step.offset) or line
            # The defaults of a function's arguments are loaded as one tuple.
            loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if any(x is number for x in loaded):
                lines.append(linecache.getline(code.co_filename, line).partition("#")[0])
    return bool(lines) and not any(map(_CHOOSES.search, lines))


#: A training that is resumed at its end takes no step, and is given the benefit of the doubt.
_LOOKS = ("on_optimizer_step", "on_train_end")
_CHECKS = {
    **dict.fromkeys(_GROUP_KEYS, _in_optimizer),
    **dict.fromkeys(["warmup_steps", "warmup_ratio"], _in_warmup),
    "num_train_epochs": _in_epochs,
}
