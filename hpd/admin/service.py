"""Installs, starts and stops the systemd user unit of a home."""

import contextlib
import hashlib
import os
import pwd
import subprocess
import sys
from pathlib import Path

from hpd.daemon.config import write_atomically
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home

#: Without these the service might find other libraries than `hpd start` does, or be refused by Ray.
_COPIED_VARIABLES = (
    *("LD_LIBRARY_PATH", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH"),
    *("RAY_USE_TLS", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"),
)


class Service:
    def __init__(self, home: Home) -> None:
        self._home = home
        config = os.environ.get("XDG_CONFIG_HOME", "")
        folder = Path(config if os.path.isabs(config) else Path.home() / ".config", "systemd/user")
        digest = hashlib.sha256(os.fsencode(os.path.realpath(home.path))).hexdigest()[:8]
        default, hashed = folder / "hpd.service", folder / f"hpd-{digest}.service"
        is_taken = default.exists() and not self._is_ours(default)  # by another home
        self.file = hashed if is_taken or hashed.exists() else default
        self.name = self.file.name

    @property
    def is_installed(self) -> bool:
        return self.file.exists()

    def text(self) -> str:
        variables = {"HPD_HOME": self._home.path}
        variables |= {name: os.environ[name] for name in _COPIED_VARIABLES if os.environ.get(name)}
        own = [f"ExecStart={_quoted(sys.executable)} -P -m hpd start --foreground"]
        own += [f"Environment={_quoted(f'{name}={x}')}" for name, x in variables.items()]
        lines = Path(__file__).with_name("hpd.service").read_text().splitlines()
        advice = f"To change it: systemctl --user edit {self.name}"
        lines[0] = f"# Written by `hpd service install`. {advice}"
        at = next(at for at, line in enumerate(lines) if line.startswith("ExecStart="))
        return "\n".join([*lines[:at], *own, *lines[at + 1 :], ""])

    def install(self) -> None:
        text = self.text()
        before = self.file.read_text() if self.is_installed else None
        write_atomically(str(self.file), text)
        try:
            systemctl("daemon-reload")
            systemctl("enable", self.name)
        except Refusal:
            self.file.unlink() if before is None else write_atomically(str(self.file), before)
            raise
        os.sync()  # or a power cut could leave it installed but not enabled

    def uninstall(self) -> None:
        is_reachable = manager_fault() is None
        if is_reachable:
            systemctl("disable", "--now", self.name)
        (self.file.parent / "default.target.wants" / self.name).unlink(missing_ok=True)
        self.file.unlink()
        if is_reachable:
            systemctl("daemon-reload")

    def start(self) -> None:
        try:
            systemctl("start", self.name)
        except Refusal:
            raise Refusal(
                self.show("StatusText")
                or f"The service did not start. See: journalctl --user -u {self.name}\n"
                "If hpd has been moved or reinstalled, run: hpd service install"
            ) from None

    def show(self, name: str) -> str:
        return systemctl("show", "--value", f"--property={name}", self.name)

    def _is_ours(self, unit: Path) -> bool:
        """A unit that names no home has the default one."""
        with contextlib.suppress(OSError, ValueError):
            named = [x for x in unit.read_text().splitlines() if "HPD_HOME=" in x and x[0] != "#"]
            line = named[-1] if named else "HPD_HOME=~/.local/state/hpd"
            path = line.partition("HPD_HOME=")[2].rstrip('"')
            path = path.replace("%%", "%").replace('\\"', '"').replace("\\\\", "\\")
            path = os.path.expanduser(path.replace("%h/", "~/"))
            return os.path.realpath(path) == os.path.realpath(self._home.path)
        return False


def systemctl(*arguments: str) -> str:
    return _call("systemctl", "--user", *arguments)


def manager_fault() -> str | None:
    """Why the user's systemd cannot be reached, if it can't."""
    try:
        systemctl("show", "--property=Version")
    except Refusal as refusal:
        return str(refusal)
    return None


def linger_advice() -> str | None:
    """None if the user's services outlast a logout."""
    user = str(os.geteuid())
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
    with contextlib.suppress(Refusal):
        if _call("loginctl", "show-user", user, "--value", "--property=Linger") == "yes":
            return None
    return (
        "Linger is off, so your last logout ends the service and its trials, and it does not "
        f"start at boot. Turn it on with: loginctl enable-linger {user}"
    )


def _call(*command: str) -> str:
    # `su`, `sudo -u` and cron leave this unset, although the manager may well be running.
    env = {"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}", **os.environ}
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise Refusal(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise Refusal(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _quoted(word: str) -> str:
    if not word.isprintable():
        raise Refusal(f"{word!a} cannot be written in a systemd unit. Use a plainer path.")
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
