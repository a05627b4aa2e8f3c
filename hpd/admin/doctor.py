"""Examines what hpd depends on, and says how to fix each fault. It changes nothing."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

import anyio
import psutil
from msgspec import Struct

import hpd
from hpd.admin.control import count_attempts
from hpd.admin.service import Service, linger_advice, manager_fault
from hpd.agent.gpus.selection import open_reader
from hpd.cluster import shared_fs
from hpd.daemon import config
from hpd.protocol.connection import ask
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import NoDaemon, Refusal, Unanswered
from hpd.protocol.hardware import Cards
from hpd.protocol.home import Home
from hpd.protocol.messages import GetPool, Pool
from hpd.protocol.units import counted, format_size
from hpd.protocol.views import PoolView
from hpd.store.database import Database
from hpd.store.disk_space import Disk
from hpd.store.folders import Folders

_NETWORK_FS = ("nfs", "cifs", "smb", "fuse.sshfs", "lustre", "ceph", "gpfs", "beegfs", "9p", "afs")


class Finding(Struct):
    check: str
    status: Literal["ok", "note", "fault"]
    text: str


def examine(home: Home) -> Iterator[Finding]:
    yield _home(home)
    options, pool = Options(), None
    try:
        options = config.load(home)
        yield Finding("config", "ok", " ".join(options.words()) or "the defaults")
    except Refusal as refusal:
        yield Finding("config", "fault", str(refusal))
    try:
        pool = ask(GetPool(), Pool).pool
        options = pool.options
        yield _daemon(pool)
    except (Refusal, Unanswered) as error:
        yield Finding("daemon", "fault", str(error))
    except NoDaemon:
        running = count_attempts(home)
        left = f", while {counted(running, 'trial')} still run" if running else ""
        yield Finding("daemon", "note", f"not running{left}. Start it: hpd start")
    yield from _nodes(pool) if pool and options.ray else _cards(options)
    yield _disk(home, options, pool)
    yield _database(home)
    yield from _service(home, pool)


def _home(home: Home) -> Finding:
    if not os.path.lexists(home.path):
        return Finding("home", "ok", f"{home.path}, which `hpd start` will make")
    remedy = "Set HPD_HOME to a folder of your own on a local disk."
    if not os.path.isdir(home.path) or os.stat(home.path).st_uid != os.geteuid():
        return Finding("home", "fault", f"{home.path} is not your folder. {remedy}")
    try:
        shared_fs.check_not_a_copy(home)
    except Refusal as refusal:
        return Finding("home", "fault", str(refusal))
    if os.stat(home.path).st_mode & 0o077:
        return Finding("home", "fault", f"others can open it. Close it: chmod 700 {home.path}")
    real = os.path.realpath(home.path) + "/"
    mounts = {x.mountpoint.rstrip("/") + "/": x.fstype for x in psutil.disk_partitions(True)}
    kind = mounts.get(max(filter(real.startswith, mounts), key=len, default=""), "")
    if kind.startswith(_NETWORK_FS):
        return Finding("home", "fault", f"it is on {kind}, where SQLite is not safe. {remedy}")
    if kind in ("tmpfs", "ramfs"):
        return Finding("home", "note", f"it is on {kind}, so a reboot empties it. {remedy}")
    return Finding("home", "ok", home.path)


def _daemon(pool: PoolView) -> Finding:
    if pool.version != hpd.__version__:
        text = f"it is hpd {pool.version}, and {hpd.__version__} is installed."
        return Finding("daemon", "note", f"{text} Restart it: hpd stop && hpd start")
    return Finding("daemon", "ok", f"hpd {pool.version}, pid {pool.pid}")


def _nodes(pool: PoolView) -> Iterator[Finding]:
    text = pool.cluster_fault or f"it answers at {pool.options.ray}"
    yield Finding("Ray", "fault" if pool.cluster_fault else "ok", text)
    for node in pool.nodes:
        cards = [card for card in pool.cards if card.node == node.name]
        card_faults = [f"GPU {x.index}: {x.fault}" for x in cards if x.fault]
        faults = [node.fault] if node.fault else card_faults
        text = "; ".join(faults) or f"{counted(node.cpus, 'core')}, {counted(len(cards), 'GPU')}"
        yield Finding("node", "fault" if faults else "ok", f"{node.name}: {text}")


def _cards(options: Options) -> Iterator[Finding]:
    async def read() -> Cards:
        reader = await open_reader(options.gpus, options.simulate_gpus, os.environ)
        async with contextlib.aclosing(reader):
            return await reader.read()

    try:
        found = anyio.run(read)
    except Refusal as refusal:
        yield Finding("driver", "fault", str(refusal))
        return
    if found.fault:
        yield Finding("driver", "fault", found.fault)
    elif found.absent or not found.cards:
        cause = found.absent or "the driver offers no GPU that hpd may use"
        text = f"{cause}, so trials run on CPUs. To use a card, see that nvidia-smi lists it."
        yield Finding("driver", "note", text)
    elif options.simulate_gpus:
        yield Finding("driver", "note", f"the cards are simulated, by {options.simulate_gpus}")
    else:
        yield Finding("driver", "ok", f"NVML answers, with {counted(len(found.cards), 'GPU')}")
    for card in () if found.fault else found.cards:
        text = f"{card.name}, {card.fault or format_size(card.total)}"
        yield Finding(f"GPU {card.index}", "fault" if card.fault else "ok", text)


def _disk(home: Home, options: Options, pool: PoolView | None) -> Finding:
    place = home.path
    while not os.access(place, os.X_OK):
        place = os.path.dirname(place)
    disk = Disk(Home(place), options.min_free_disk)
    free = f"{format_size(disk.free())} free"
    if shortage := pool.disk_fault if pool else disk.shortage():
        return Finding("disk", "fault", f"{free}: {shortage}")
    return Finding("disk", "ok", free)


def _database(home: Home) -> Finding:
    try:
        version = Database.inspect(home)
    except Refusal as refusal:
        return Finding("database", "fault", str(refusal))
    if not version and Folders(home).has_studies():
        text = "it is missing, though studies/ is not empty. Restore it, or start afresh: hpd start"
        return Finding("database", "fault", text)
    return Finding("database", "ok", f"sound, at version {version}" if version else "none yet")


def _service(home: Home, pool: PoolView | None) -> Iterator[Finding]:
    service, unreachable = Service(home), manager_fault()
    if unreachable:
        text = f"your systemd cannot be reached ({unreachable}), so `hpd start` runs hpd directly"
        if service.is_installed:
            remedy = "Log in directly, or run: hpd service uninstall"
            yield Finding("service", "fault", f"{text}. {remedy}")
        else:
            yield Finding("service", "note", text)
        return
    if not service.is_installed:
        text = "not installed. To have hpd restarted after a crash or a reboot: hpd service install"
        yield Finding("service", "note", text)
        return
    with contextlib.suppress(Refusal):
        yield _unit(service, pool)
    advice = linger_advice()
    yield Finding("linger", "fault", advice) if advice else Finding("linger", "ok", "on")


def _unit(service: Service, pool: PoolView | None) -> Finding:
    name, state = service.name, service.show("ActiveState")
    if pool and service.show("MainPID") != str(pool.pid):
        fault = "the daemon runs outside it. Hand it over: hpd stop && hpd start"
    elif state == "failed" or service.show("SubState") == "auto-restart":
        cause = service.show("StatusText") or f"See: journalctl --user -u {name}"
        fault = f"it has failed. {cause}"
    elif service.show("UnitFileState") != "enabled":
        fault = "it does not start by itself. Enable it: hpd service install"
    elif service.file.read_text() != service.text():
        text = "it differs from what this hpd would write. To renew it: hpd service install"
        return Finding("service", "note", f"{name}: {text}")
    else:
        return Finding("service", "ok", f"{name} is enabled and {state}")
    return Finding("service", "fault", f"{name}: {fault}")
