"""Keeps a PBT clone's own values in force when it loads its donor's optimizer and scheduler.

A member's saved state says which trial saved it, and what the script had given the optimizer or
scheduler. A clone that loads it replaces only the values that it was itself given differently,
since the rest may be state. This serves a Trainer and a script's own loop alike.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hpd.trial import early_exit
from hpd.trial.patching import around

#: The key, in a saved parameter group or scheduler, of the text that `_stamp` makes.
_STAMP = "hpd_given"
#: Schedulers add these to a parameter group.
_SCHEDULED = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
#: These schedules give a step's rates without looking at those of the step before. The first do
#: so in `get_lr`, and the others in `_get_closed_form_lr`.
_STATELESS = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")
_WITH_CLOSED_FORM = ("CosineAnnealingLR", "LinearLR", "ConstantLR", "PolynomialLR")


class _Tuning:
    """What is known of one optimizer."""

    def __init__(self) -> None:
        self.given: list[dict[str, Any]] = []  # to each group, as it was added
        self.own: list[dict[str, Any]] = []  # each group, before a donor's state was first loaded
        self.schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.inherited: weakref.WeakSet[Any] = weakref.WeakSet()  # those at a donor's step


_tunings: weakref.WeakKeyDictionary[Any, _Tuning] = weakref.WeakKeyDictionary()


def watch_optimizers(module: ModuleType) -> None:
    @around(module.Optimizer, "add_param_group")
    def add_param_group(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        if early_exit.interval():
            _tunings.setdefault(self, _Tuning()).given.append(_settings(self.param_groups[-1]))
            _wrap(type(self), "load_state_dict", _load_optimizer)  # it may not call its parent's

    @around(module.Optimizer, "state_dict")
    def state_dict(original: Any, self: Any) -> Any:
        state = original(self)
        if early_exit.interval() and self in _tunings:
            for group, given in zip(state.get("param_groups", ()), _tunings[self].given):
                group[_STAMP] = _stamp(given)
        return state


def watch_schedulers(module: ModuleType) -> None:
    base = getattr(module, "LRScheduler", None) or module._LRScheduler

    def watch(kind: type, **_: object) -> None:
        if "__init__" in vars(kind):
            _wrap(kind, "__init__", _make_scheduler)

    for kind in list(vars(module).values()):
        if isinstance(kind, type) and (issubclass(kind, base) or kind is module.ReduceLROnPlateau):
            watch(kind)

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        watch(kind)

    base.__init_subclass__ = classmethod(init_subclass)


def _wrap(kind: type, name: str, action: Callable[..., Any]) -> None:
    """In a member of a population, `action` is called instead, and is handed the method."""
    if getattr(getattr(kind, name), "hpd_wraps", None) is kind:
        return

    @around(kind, name)
    def wrapper(original: Any, *arguments: Any, **options: Any) -> Any:
        if early_exit.interval():
            return action(original, *arguments, **options)
        return original(*arguments, **options)

    wrapper.hpd_wraps = kind


def _load_optimizer(load: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
    before = [dict(group) for group in optimizer.param_groups]
    result = load(optimizer, *arguments, **options)
    donors = [_donors(group.pop(_STAMP, None)) for group in optimizer.param_groups]
    tuning = _tunings.get(optimizer)
    if tuning and any(donors):
        tuning.own = tuning.own if len(tuning.own) == len(before) else before
        groups = zip(optimizer.param_groups, donors, tuning.given, tuning.own)
        for group, donor, given, own in groups:
            _retune_group(group, donor, given, own)
        _follow_schedule(optimizer, tuning)
    return result


def _retune_group(
    group: dict[str, Any], donor: dict[str, Any], given: dict[str, Any], own: dict[str, Any]
) -> None:
    """`group` has been loaded. Its rate keeps whatever decay the donor's has been through."""
    loaded, plain = dict(group), _settings(own)
    for name, value in plain.items():
        if name in _SCHEDULED or (name != "lr" and value != donor.get(name, value)):
            group[name] = own[name]
    if "lr" not in plain or "lr" not in donor:
        return
    if "initial_lr" in own and "initial_lr" in loaded:
        old, new = float(loaded["initial_lr"]), plain["initial_lr"]
    elif plain["lr"] != given.get("lr"):  # the script has set the rate by hand
        old, new = float(loaded["lr"]), plain["lr"]
    else:
        old, new = donor["lr"], plain["lr"]
    # A scheduler that is yet to be made will read its rates from the group.
    for name in ("lr", *(x for x in _SCHEDULED if x.endswith("_lr") and x not in own)):
        if name in loaded and new != old:
            _set(group, name, float(loaded[name]) / old * new if old else new)


def _make_scheduler(make: Any, scheduler: Any, *arguments: Any, **options: Any) -> None:
    if make.__qualname__ == "OneCycleLR.__init__":
        # When told a step to go on from, it ignores its rates for those that the groups hold.
        call = inspect.signature(make).bind(scheduler, *arguments, **options).arguments
        if call.get("last_epoch", -1) != -1 and _tuning_of(call["optimizer"]).own:
            make(**{**call, "last_epoch": -1})
    make(scheduler, *arguments, **options)
    if hasattr(scheduler, "optimizer"):
        # A scheduler's state_dict is its attributes, so the stamp is saved with it.
        setattr(scheduler, _STAMP, _stamp(_settings(vars(scheduler))))
        _tuning_of(scheduler.optimizer).schedulers.add(scheduler)
        _wrap(type(scheduler), "load_state_dict", _load_scheduler)


def _load_scheduler(load: Any, scheduler: Any, *arguments: Any, **options: Any) -> Any:
    own = dict(vars(scheduler))
    result = load(scheduler, *arguments, **options)
    if _STAMP in own and (donor := _donors(vars(scheduler).get(_STAMP))):
        given, loaded = json.loads(own[_STAMP])["values"], _settings(vars(scheduler))
        for name, value in given.items():
            # What has moved since the donor's was made is its state, such as its step.
            if value != donor.get(name, value) == loaded.get(name):
                setattr(scheduler, name, own[name])
        setattr(scheduler, _STAMP, own[_STAMP])
        tuning = _tuning_of(scheduler.optimizer)
        tuning.inherited.add(scheduler)
        _follow_schedule(scheduler.optimizer, tuning)
    return result


def _follow_schedule(optimizer: Any, tuning: _Tuning) -> None:
    """Scaling is not enough where a schedule has a floor, or its shape has been changed."""
    groups, schedulers = optimizer.param_groups, list(tuning.schedulers)
    parts = [part for x in schedulers for part in getattr(x, "_schedulers", ())]
    whole = [x for x in schedulers if x not in parts]
    active = whole[0] if len(whole) == 1 else None
    while active is not None and hasattr(active, "_milestones"):  # a SequentialLR
        active = active._schedulers[sum(x <= active.last_epoch for x in active._milestones)]
    if active is not None and active in tuning.inherited and hasattr(active, "get_lr"):
        kind = active.get_lr.__qualname__.partition(".")[0]
        if kind in _STATELESS + _WITH_CLOSED_FORM:
            formula = active.get_lr if kind in _STATELESS else active._get_closed_form_lr
            active._get_lr_called_within_step = True  # or it warns
            for group, rate in zip(groups, formula()):
                _set(group, "lr", rate)
            active._get_lr_called_within_step = False
    for scheduler in tuning.inherited:
        scheduler._last_lr = [group["lr"] for group in groups]


def _tuning_of(optimizer: Any) -> _Tuning:
    """Accelerate and Lightning hand schedulers a wrapper of the optimizer."""
    groups = getattr(optimizer, "param_groups", None)
    return next((x for known, x in _tunings.items() if known.param_groups is groups), _Tuning())


def _set(group: dict[str, Any], name: str, value: Any) -> None:
    if hasattr(group[name], "fill_"):  # a compiled optimizer's rate is a tensor
        group[name].fill_(float(value))
    else:
        group[name] = value


def _stamp(given: dict[str, Any]) -> str:
    return json.dumps({"trial": _trial(), "values": given})


def _donors(stamp: str | None) -> dict[str, Any]:
    """What the trial that saved a state had been given, unless that is this trial."""
    found = json.loads(stamp) if stamp else None
    return found["values"] if found and found["trial"] != _trial() else {}


def _trial() -> str:
    return f"{os.environ.get('HPD_STUDY')}.{os.environ.get('HPD_TRIAL')}"


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are plain data, as they would come back from JSON."""
    found = {}
    for name in values.keys() - {"params", "param_names", _STAMP}:
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            if values[name] is not None:
                found[name] = json.loads(json.dumps(values[name], default=float))
    return found
