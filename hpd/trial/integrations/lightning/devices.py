"""Fits a Trainer's devices to the trial's lease, and lets the ranks that Lightning starts leave."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from hpd.trial import channel, early_exit, wire
from hpd.trial.patching import around


def watch(module: ModuleType) -> None:
    @around(module.Trainer, "__init__")
    def init(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
        if "HPD_CHANNEL" in os.environ:
            devices = options.get("devices", "auto")
            if (fitted := _fitted(devices, options.get("accelerator", "auto"))) is not devices:
                options["devices"] = fitted
            channel.tell(wire.Stage("training"))
        original(self, *arguments, **options)


def _fitted(devices: Any, accelerator: Any) -> Any:
    """Fewer devices than it asks for would change the size of a batch, so that is a fault."""
    cards = len([x for x in os.environ.get("HPD_GPUS", "").split(",") if x])
    cards *= accelerator in ("auto", "gpu", "cuda")
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) if is_launched else 0
    if devices == "auto":
        return ranks or devices  # on CPUs, Lightning would take 1
    words = [x.strip() for x in devices.split(",") if x.strip()] if isinstance(devices, str) else []
    is_list = "," in devices if isinstance(devices, str) else hasattr(devices, "__len__")
    count = len(words or devices) if is_list else int(devices) if str(devices).isdigit() else 0
    if count > 1 and count != (ranks or count):
        _stop(devices, count, f"the trial runs as {ranks} ranks")
    if 0 < cards < count:
        _stop(devices, count, f"the trial has {cards} GPU{'s' * (cards > 1)}")
    if cards and is_list and any(int(x) >= cards for x in words or devices):
        text = (
            f"The script asks for devices={devices!r}. Each trial runs on the cards that it was "
            "leased instead. To choose which, use `hpd start --gpus`."
        )
        channel.note("devices", text)
        return count
    return devices


def _stop(devices: Any, count: int, lease: str) -> None:
    text = (
        f"the script makes a Trainer with devices={devices!r}, but {lease}. Submit it with "
        f'--gpus {count}, or pass devices="auto"'
    )
    channel.ask(wire.Fault("setup", text))
    raise SystemExit(text)


def watch_spawning(module: ModuleType) -> None:
    """With `ddp_spawn` or `ddp_fork`, the script waits for a result from the first rank."""
    kind = module._MultiProcessingLauncher

    @around(kind, "_recover_results_in_main_process")
    def recover(original: Any, self: Any, output: Any, trainer: Any) -> None:
        if output is None:
            raise early_exit.Leaving(0)
        original(self, output, trainer)

    @around(kind, "_wrapping_function")
    def run_rank(original: Any, self: Any, rank: int, *arguments: Any) -> None:
        try:
            original(self, rank, *arguments)
        except early_exit.Leaving:
            if rank == 0:
                arguments[4].put(None)
