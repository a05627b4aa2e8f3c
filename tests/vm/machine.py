"""One emulated machine with no network: its power switch, and commands run inside it."""

import base64
import json
import socket
import subprocess
from dataclasses import dataclass

from tests.vm import host

#: For anything that should happen. Emulation on a busy host is some thirty times slower than life.
PATIENCE = 300
MEMORY_MIB = 768


class GuestIsGone(Exception):
    pass


@dataclass(frozen=True)
class Done:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Machine:
    """Its disk is a layer over the image, which is never written to."""

    def __init__(self, image, folder):
        self._image, self._qemu = image, None
        self._disk, self.console = folder / "disk.qcow2", folder / "console.log"
        host.run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", image.disk, self._disk)

    def boot(self):
        assert self._qemu is None
        ours, theirs = socket.socketpair()
        with ours, theirs, self.console.open("ab") as console:
            self._qemu = subprocess.Popen(
                self._command(theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[theirs.fileno()],
            )
            ours.settimeout(2 * PATIENCE)
            self._port = ours.makefile("rwb")
        assert self._receive() == "ready"

    def cut_power(self):
        """The guest's page cache is lost, and so are new blocks that it never had flushed."""
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
            self._port.close()
            self._qemu = None

    def reboot(self):
        """In good order. qemu ends where the guest would reset, and is started again."""
        self._send("systemctl reboot", b"", {})
        assert self._qemu.wait(PATIENCE) == 0
        self.cut_power()
        self.boot()

    def run(self, command, *, status=0, input=b"", **options):
        """A shell command, as root unless the options, which are `subprocess`'s, say otherwise."""
        self._send(command, input, {"timeout": PATIENCE} | options)
        done = Done(**self._receive())
        assert done.status is not None, f"`{command}` did not end:\n{done.output}"
        assert status in (None, done.status), f"`{command}` gave {done.status}:\n{done.output}"
        return done

    def _send(self, command, input, options):
        if not self._qemu:
            raise GuestIsGone("the power is off")
        request = {"command": command, "input": base64.b64encode(input).decode()}
        self._port.write(json.dumps(request | {"options": options}).encode() + b"\n")
        self._port.flush()

    def _receive(self):
        try:
            return json.loads(self._port.readline())
        except (OSError, ValueError) as error:
            self.cut_power()
            tail = self.console.read_text(errors="replace")[-3000:]
            raise GuestIsGone(f"no answer from the guest. Its console:\n{tail}") from error

    def _command(self, port_fd):
        disk = str(self._disk).replace(",", ",,")
        return [
            *("qemu-system-x86_64", "-accel", "tcg", "-smp", "1", "-m", str(MEMORY_MIB)),
            # NumPy's wheels need x86-64-v2, and later models' vector units are slow to emulate.
            *("-cpu", "Nehalem", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", self._image.kernel, "-initrd", self._image.initrd),
            *("-append", "root=/dev/vda console=ttyS0 quiet panic=-1 mitigations=off"),
            *("-drive", f"file={disk},format=qcow2,if=virtio,cache=writeback"),
            *("-serial", "stdio", "-device", "virtio-rng-pci", "-device", "virtio-serial-pci"),
            *("-chardev", f"socket,id=control,fd={port_fd}"),
            *("-device", "virtserialport,chardev=control,name=control"),
        ]
