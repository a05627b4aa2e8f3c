"""Builds the guest's disk, which is kept between runs, and a wheel of the checkout, which isn't."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tests.vm import host

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST = Path(__file__).with_name("guest")
USER, UID = "ada", 1000
HOME = f"/home/{USER}"
VENV = f"{HOME}/venv"

_PACKAGES = (
    "linux-image-cloud-amd64",
    "systemd",
    "systemd-sysv",
    "dbus",
    "dbus-user-session",
    "libpam-systemd",
    "python3",
    "python3-venv",
    "procps",
    "libeatmydata1",
)
_AGENT_UNIT = """\
[Unit]
After=systemd-user-sessions.service systemd-logind.service

[Service]
ExecStart=/usr/bin/python3 /usr/local/lib/agent.py
OOMPolicy=continue

[Install]
WantedBy=multi-user.target
"""
# Nothing is written back in the background, so that what survives a cut was synced, not lucky.
_SETTINGS = {
    "etc/fstab": "/dev/vda / ext4 noatime,commit=3600 0 1\n",
    "etc/sysctl.d/no-writeback.conf": "vm.dirty_writeback_centisecs = 0\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n",
    "etc/systemd/system/agent.service": _AGENT_UNIT,
}
_NEEDLESS_UNITS = (
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "dpkg-db-backup.timer",
    "e2scrub_all.timer",
    "e2scrub_reap.service",
    "fstrim.timer",
    "getty.target",
)


@dataclass(frozen=True)
class Image:
    disk: Path
    kernel: Path
    initrd: Path


def base_image(cache, suite, mirror):
    """Debian with a user whose virtual environment has hpd's dependencies, but not hpd."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    files = _SETTINGS | {"usr/local/lib/agent.py": (GUEST / "agent.py").read_text()}
    recipe = (suite, _PACKAGES, project["dependencies"])
    tree = cache / f"tree-{_digest(recipe)}"
    disk = cache / f"disk-{_digest(recipe, files, _NEEDLESS_UNITS)}.ext4"
    if not (disk.exists() and tree.exists()):
        host.require("debootstrap", "mkfs.ext4")
        if os.geteuid() or platform.machine() != "x86_64":
            raise host.CannotRun("Building the guest's disk needs root, on an x86-64 machine.")
        if not tree.exists():
            print(f"Installing Debian {suite} in {cache}. This happens once.", flush=True)
            _bootstrap(tree, suite, mirror or host.debian_mirror(), project["dependencies"])
        _make_disk(disk, tree, files)
    return Image(disk, *(next(tree.glob(f"boot/{name}-*")) for name in ("vmlinuz", "initrd.img")))


def build_wheel(folder):
    host.run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=CHECKOUT)
    return next(folder.glob("*.whl"))


def _bootstrap(tree, suite, mirror, dependencies):
    # An interrupted debootstrap may leave /proc mounted, so its folder is never removed or reused.
    root = Path(tempfile.mkdtemp(prefix="unfinished-", dir=tree.parent))
    root.chmod(0o755)
    host.run(
        "debootstrap", "--variant=minbase", f"--include={','.join(_PACKAGES)}", suite, root, mirror
    )
    shutil.rmtree(root / "var/cache/apt/archives")
    _inside(root, "useradd", "--create-home", "--uid", UID, "--shell", "/bin/bash", USER)
    _install_dependencies(root, dependencies)
    root.rename(tree)


def _install_dependencies(root, dependencies):
    """Here rather than in the guest, which has no network and would compile them for minutes."""
    python = _inside(root, "python3", "--version").split()[1]
    glibc = int(_inside(root, "getconf", "GNU_LIBC_VERSION").split(".")[1])
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc + 1))]
    host.run(
        *(sys.executable, "-m", "pip", "download", "--only-binary=:all:"),
        *(f"--platform={name}_x86_64" for name in platforms),
        *(f"--python-version={python}", f"--dest={root / 'wheels'}", *dependencies),
    )
    _inside(root, "python3", "-m", "venv", VENV)
    _inside(root, f"{VENV}/bin/pip", "install", "--no-index", "--find-links=/wheels", *dependencies)
    _inside(root, "chown", "-R", f"{USER}:", HOME)
    shutil.rmtree(root / "wheels")


def _make_disk(disk, tree, files):
    for name, text in files.items():
        (tree / name).write_text(text)
    _inside(tree, "systemctl", "enable", "agent.service")
    _inside(tree, "systemctl", "mask", *_NEEDLESS_UNITS)
    unfinished = disk.with_suffix(".unfinished")
    host.run("mkfs.ext4", "-q", "-F", "-E", "lazy_itable_init=0", "-d", tree, unfinished, "4G")
    unfinished.rename(disk)


def _inside(root, *command):
    return host.run("chroot", root, "/usr/bin/env", "-i", "PATH=/usr/sbin:/usr/bin", *command)


def _digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()[:12]
