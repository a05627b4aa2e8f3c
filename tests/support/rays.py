"""A place to start Ray from which it can reach nothing: a network namespace and a scratch home.

Even with statistics off, a Ray head asks cloud metadata addresses who it is. So every command that
starts or joins Ray goes behind `Island.prefix`, with `Island.env` laid over its environment.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

#: Brings loopback up (SIOCSIFFLAGS, IFF_UP), then holds the namespace until its input closes.
_KEEPER = """\
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("ready", flush=True)
sys.stdin.read()
"""
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_PORT = 6379  # the namespace is ours alone, so it is free


class NoNamespace(Exception):
    """Ray must not be started here. The message says why."""


class Island:
    """It has only loopback. Closing it ends all that is inside."""

    address = f"127.0.0.1:{_PORT}"

    def __init__(self):
        self._keeper = _keep_namespace()
        self._namespace = os.readlink(f"/proc/{self._keeper.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        # Not pytest's folder, which is too deep for the sockets that Ray makes in it.
        self.home = Path(tempfile.mkdtemp(prefix="ray-"))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or it probes for a cloud
        target = f"--target={self._keeper.pid}"
        self.prefix = ["nsenter", target, "--user", "--net", "--preserve-credentials"]
        self.env = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # opting out is itself reported
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # nodes take loopback as their address
        }

    def start_head(self, *options, env=None):
        """Options are those of `ray start`. The node's workers inherit `env`."""
        quiet = ["--include-dashboard=false", "--disable-usage-stats"]
        ours = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        # A file, since the node would hold a pipe open.
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.call(
                [*self.prefix, *_RAY, "start", "--head", f"--port={_PORT}", *quiet, *options],
                env=ours | (env or {}) | self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            output.seek(0)
            assert status == 0, f"ray start failed:\n{output.read()}"

    def processes(self):
        """All that is running inside."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace:
                    found += [process] * (process.pid != self._keeper.pid)
        return found

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._keeper.communicate()
        shutil.rmtree(self.home, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _keep_namespace():
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        raise NoNamespace("Ray is only started in a network namespace, which needs util-linux")
    keeper = subprocess.Popen(
        ["unshare", "--map-root-user", "--net", sys.executable, "-IS", "-c", _KEEPER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    if keeper.stdout.readline() != "ready\n":
        cause = keeper.communicate()[1].strip().rpartition("\n")[2]
        raise NoNamespace(f"Ray is only started in a network namespace, and: {cause}")
    return keeper
