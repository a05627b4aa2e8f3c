"""Reads the cards. Run as a process of its own, since an NVML call can hang for ever.

Each byte on standard input is answered with one frame of `Cards`.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml
from msgspec.structs import replace

from hpd.protocol import framing
from hpd.protocol.machine import Card, CardProcess, Cards
from hpd.trial import process

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def main() -> None:
    process.die_with_parent()
    problem = _initialise()
    known: dict[int, Card] = {}
    with contextlib.suppress(BrokenPipeError):
        while os.read(0, 1):
            sys.stdout.buffer.write(framing.encode(problem or _read_cards(known)))
            sys.stdout.buffer.flush()


def _initialise() -> Cards | None:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            absent = not os.path.exists("/dev/nvidiactl")
            remedy = "Install the driver's libnvidia-ml.so.1"
        elif error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            absent = not _has_nvidia_hardware()
            remedy = "Load or reinstall the driver"
        elif error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            absent, remedy = False, "The driver was upgraded: reboot"
        else:
            absent, remedy = False, "See what nvidia-smi says"
        if absent:
            return Cards(absent="no NVIDIA driver was found")
        return Cards(fault=f"NVML cannot start ({error}). {remedy}")
    return None


def _has_nvidia_hardware() -> bool:
    with contextlib.suppress(OSError):
        return any(
            (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in Path("/sys/bus/pci/devices").iterdir()
        )
    return False


def _read_cards(known: dict[int, Card]) -> Cards:
    try:
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Cards(fault=f"NVML cannot count the cards ({error}). See what nvidia-smi says")
    cards, addresses = [], []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            known[index] = _read_card(index, handle)
            cards.append(known[index])
            pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
            addresses += [(pci.domain, pci.bus, pci.device)] if pci else []
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:  # else it is simply not ours
                card = known.get(index, Card(f"unknown-{index}", index, "unknown", ""))
                cards.append(replace(card, fault=str(error), processes=(), utilization=None))
    # A UUID is always right, but crashes vLLM and DeepSpeed's launcher. So an index is used
    # wherever CUDA, told to count in bus order, is sure to count as NVML does.
    if len(set(addresses)) == count and addresses == sorted(addresses):
        cards = [replace(card, device=str(card.index)) for card in cards]
    return Cards(tuple(cards))


def _read_card(index: int, handle: Any) -> Card:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    # The older call counts the driver's reserve as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    processes = {
        found.pid: CardProcess(found.pid, found.usedGpuMemory)
        for kind in ("Graphics", "Compute")
        for found in _optional(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses"), handle)
        or ()
    }
    return Card(
        uuid=uuid,
        index=index,
        name=_optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        device=uuid,
        total=memory.total,
        reserved=getattr(memory, "reserved", 0),
        used=memory.used,
        utilization=rates.gpu if rates else None,
        processes=tuple(processes.values()),
    )


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """None for a figure that this driver or card doesn't give."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


if __name__ == "__main__":
    main()
