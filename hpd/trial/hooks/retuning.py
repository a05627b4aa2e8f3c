"""Puts a clone's new values in force. Loading an optimizer's state brings back the donor's."""

from __future__ import annotations

from typing import Any


def settings(trainer: Any) -> list[dict[str, Any]]:
    """What each parameter group has been given by the script, before any state is loaded."""
    found = []
    for group in getattr(trainer.optimizer, "param_groups", ()):
        values = {name: list(x) if isinstance(x, tuple) else x for name, x in group.items()}
        values["lr"] = values.pop("initial_lr", values.get("lr"))  # a scheduler has moved `lr`
        found.append({name: x for name, x in values.items() if _is_setting(x)})
    return found


def put_in_force(trainer: Any, donors: list[dict[str, Any]], own: list[dict[str, Any]]) -> None:
    """Only what differs is touched, since some optimizers keep their state among these values."""
    groups = getattr(trainer.optimizer, "param_groups", ())
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if not len(groups) == len(donors) == len(own):
        raise ValueError("this optimizer's parameter groups are not those of its checkpoint")
    for at, (group, old, new) in enumerate(zip(groups, donors, own)):
        for name, value in new.items():
            if name != "lr" and value != old.get(name):
                group[name] = tuple(value) if isinstance(value, list) else value
        if "lr" not in new:
            continue
        if hasattr(scheduler, "lr_lambdas"):  # this also takes in a new warm-up
            group["lr"] = new["lr"] * scheduler.lr_lambdas[at](scheduler.last_epoch)
        elif new["lr"] != old["lr"]:
            group["lr"] = group["lr"] * new["lr"] / old["lr"] if old["lr"] else new["lr"]
        if "initial_lr" in group:
            group["initial_lr"] = new["lr"]
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs[at] = new["lr"]
    if hasattr(scheduler, "_last_lr"):
        scheduler._last_lr = [group["lr"] for group in groups]


def _is_setting(value: object) -> bool:
    parts = value if isinstance(value, list) and value else [value]
    return all(isinstance(part, (int, float)) for part in parts)


def watch_optimizers(module: Any) -> None:
    pass


def watch_schedulers(module: Any) -> None:
    pass
