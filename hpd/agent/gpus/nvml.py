"""Reads the cards through NVML. It runs as a process of its own, as a call can hang for ever.

Each byte on standard input is answered with one frame of `Cards`.
"""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
import pynvml
from msgspec.structs import replace

from hpd.protocol import framing
from hpd.protocol.hardware import Card, CardProcess, Cards
from hpd.trial import prctl

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
#: Seconds for which a card may keep the others' figures waiting.
_CARD_TIMEOUT = 2.0
_HEAVY_LOAD = 60  # per cent
_NVLINK = -10  # closer than any of NVML's own levels, which go from 0 to 50


def main() -> None:
    prctl.die_with_parent()
    problem = _initialise()
    reader, library = _Reader(), _loaded_library()
    if problem is None:
        reader.read()  # distances are found at the second reading
    with contextlib.suppress(ConnectionError):
        while os.read(0, 1):
            sys.stdout.buffer.write(framing.encode(problem or reader.read()))
            sys.stdout.buffer.flush()
            if any(_inode(path) != file for path, file in library.items()):
                # It was replaced. This process would carry on, but new CUDA processes now fail.
                os.execv(sys.executable, sys.orig_argv)
    os._exit(0)  # a thread may be stuck


def _loaded_library() -> dict[bytes, int | None]:
    """The path and inode of NVML's library. Finding it at each reading would cost a fifth more."""
    maps = Path("/proc/self/maps").read_bytes()
    found = re.findall(rb"(/.*libnvidia-ml\.so\S*)( \(deleted\))?$", maps, re.MULTILINE)
    return {path: -1 if is_gone else _inode(path) for path, is_gone in found}


def _inode(path: bytes) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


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


class _Reader:
    """Each card has a thread, so that a call which hangs on one costs only that card."""

    def __init__(self) -> None:
        self._known: dict[int, Card] = {}
        self._addresses: dict[int, tuple[int, int, int]] = {}
        self._calls: dict[int, Future[Card]] = {}
        self._threads = ThreadPoolExecutor(64)

    def read(self) -> Cards:
        try:
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            return Cards(fault=f"NVML cannot count the cards ({error}). See what nvidia-smi says")
        stuck = {index for index, call in self._calls.items() if not call.done()}
        new = {x: self._threads.submit(self._read_card, x) for x in set(range(count)) - stuck}
        self._calls |= new
        # Without persistence mode, the first call has to wake the card.
        wait(new.values(), _CARD_TIMEOUT if self._known else 7 * _CARD_TIMEOUT)
        cards = [card for index in range(count) if (card := self._result(index))]
        # A UUID is always right, but crashes vLLM and DeepSpeed's launcher. So an index is used
        # wherever CUDA, told to count in bus order, is sure to count as NVML does.
        addresses = [self._addresses.get(card.index, ()) for card in cards if not card.fault]
        if all(addresses) and len(set(addresses)) == count and addresses == sorted(addresses):
            cards = [replace(card, device=str(card.index)) for card in cards]
        return Cards(tuple(cards))

    def _result(self, index: int) -> Card | None:
        lost = False
        try:
            self._known[index] = self._calls[index].result(0)
            return self._known[index]
        except TimeoutError:
            fault = "NVML does not answer for it"
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NO_PERMISSION:  # it is simply not ours
                return None
            fault, lost = str(error), error.value == pynvml.NVML_ERROR_GPU_IS_LOST
        card = self._known.get(index, Card(f"unknown-{index}", index, "unknown", ""))
        return replace(
            card, fault=fault, lost=lost, processes=(), utilization=None, temperature=None
        )

    def _read_card(self, index: int) -> Card:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, old = pynvml.nvmlDeviceGetUUID(handle), self._known.get(index)
        if old is None or old.uuid != uuid:
            name = _optional(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU"
            old = Card(uuid, index, name, uuid)
            if pci := _optional(pynvml.nvmlDeviceGetPciInfo, handle):
                self._addresses[index] = pci.domain, pci.bus, pci.device
        card = Card(uuid, index, old.name, uuid, distances=self._distances(handle, old))
        if (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            return replace(card, fault="it is in MIG mode, which hpd does not use", disabled=True)
        mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return replace(card, fault="its compute mode is Prohibited", disabled=True)
        rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
        return replace(
            _with_memory(card, handle),
            utilization=rates.gpu if rates else None,
            temperature=_temperature(handle),
            processes=_processes(handle),
            single_process=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )

    def _distances(self, handle: Any, old: Card) -> dict[str, int]:
        """The distances to the cards that have been read, and so are unlikely to hang."""
        found = dict(old.distances)
        for other in list(self._known.values()):
            if other.uuid in (old.uuid, *found):
                continue
            found[other.uuid] = 100
            with contextlib.suppress(pynvml.NVMLError):
                peer = pynvml.nvmlDeviceGetHandleByIndex(other.index)
                found[other.uuid] = pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, peer)
                link = pynvml.nvmlDeviceGetP2PStatus(
                    handle, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
                )
                if link == pynvml.NVML_P2P_STATUS_OK:
                    found[other.uuid] = _NVLINK
        return found


def _with_memory(card: Card, handle: Any) -> Card:
    # The older call counts the driver's reserve as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
            raise
        ram = psutil.virtual_memory()  # GB10 and Jetson have no memory of their own
        return replace(card, total=ram.total, used=ram.total - ram.available, unified=True)
    reserved = getattr(memory, "reserved", 0)
    return replace(card, total=memory.total, reserved=reserved, used=memory.used)


def _temperature(handle: Any) -> int | None:
    # Old drivers have only the first call, which NVIDIA means to remove.
    for name in ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"):
        call = getattr(pynvml, name, None)
        if call and (degrees := _optional(call, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(degrees)
    return None


def _processes(handle: Any) -> tuple[CardProcess, ...]:
    loads = _loads(handle)
    processes: dict[int, CardProcess] = {}
    for kind in ("MPSCompute", "Compute", "Graphics"):
        # Without the version, a driver that lacks the call would raise an error of another kind.
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")
        for x in _optional(call, handle) or ():
            busy = None if loads is None else loads.get(x.pid, 0)
            # A browser is in both lists, but only a renderer or a simulator works the card hard.
            is_computing = x.pid in processes and (busy or 0) >= _HEAVY_LOAD
            is_desktop = kind == "Graphics" and not is_computing
            processes[x.pid] = CardProcess(x.pid, x.usedGpuMemory, graphics=is_desktop, busy=busy)
    return tuple(processes.values())


def _loads(handle: Any) -> dict[int, int] | None:
    """Each pid's load over the last second in per cent, if the driver tells processes apart."""
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, round((time.time() - 1) * 1e6))
    except pynvml.NVMLError as error:
        return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
    return {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda x: x.smUtil)}


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns None for a figure that this driver or card doesn't give."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


if __name__ == "__main__":
    main()
