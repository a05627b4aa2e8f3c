"""The guest's unprivileged user: what they type, and what they see of hpd and systemd."""

import json
import shlex
import time

from tests.vm.image import GUEST, HOME, UID, USER, VENV
from tests.vm.machine import PATIENCE

HPD_HOME = f"{HOME}/.local/state/hpd"
UNIT = f"{HOME}/.config/systemd/user/hpd.service"
POOL = "--cpus 3 --simulate-gpus 3x8GiB"
_ENV = {
    "HOME": HOME,
    "USER": USER,
    "LOGNAME": USER,
    "LANG": "C.UTF-8",
    "PATH": f"{VENV}/bin:/usr/bin",
    "XDG_RUNTIME_DIR": f"/run/user/{UID}",
}


def until(what, look):
    """The first true thing that `look` gives."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline, f"waited {PATIENCE} s in vain until {what}"
        time.sleep(0.3)
    return found


def same(found, expected):
    assert found == expected, f"expected {expected!r}, found {found!r}"


def says(text, part):
    assert part in text, f"{part!r} is not in:\n{text}"


def outcomes(trial):
    return [attempt["outcome"] for attempt in trial["attempts"]]


class User:
    """Commands open no login session, so they never start the user's systemd by themselves."""

    def __init__(self, machine):
        self.machine = machine

    def run(self, command, **options):
        return self.machine.run(
            command, user=UID, group=UID, extra_groups=[], cwd=HOME, env=_ENV, **options
        )

    def succeeds(self, command):
        return self.run(command, status=None).status == 0

    def write(self, path, data):
        self.run(
            f"mkdir -p $(dirname {path}) && cat > {path}.new && mv {path}.new {path}", input=data
        )

    def read(self, path):
        """Empty if it is not there."""
        return self.run(f"cat {path}", status=None).stdout

    def in_background(self, name, command):
        """Returns a function that waits for the command, and gives its status and its stdout."""
        script = f"{command} > {name}.out 2> {name}.err; echo $? > {name}.status"
        self.run(f"sh -c {shlex.quote(script)} &")

        def finish():
            status = until(f"`{command}` ends", lambda: self.read(f"{name}.status"))
            return int(status), self.read(f"{name}.out")

        return finish

    def install_wheel(self, wheel):
        self.write(wheel.name, wheel.read_bytes())
        self.run(f"pip install --no-index --disable-pip-version-check {wheel.name}")
        for script in ("held.py", "search.py", "read_back.py"):
            self.write(script, (GUEST / script).read_bytes())
        self.run("sync")

    def install_service(self):
        self.machine.run(f"loginctl enable-linger {USER}")
        until("the user's systemd is up", self.has_manager)
        self.run(f"hpd service install {POOL} && sync")

    def has_manager(self):
        return self.succeeds(f"systemctl is-active user@{UID}.service")

    def sessions(self):
        return self.run("loginctl list-sessions --no-legend").stdout.splitlines()

    def service(self, name):
        return self.run(f"systemctl --user show --value -p {name} hpd").stdout.strip()

    def await_service(self, other_than=None):
        """The pid of the daemon, once systemd has been told that it is ready."""

        def look():
            shown = self.run("systemctl --user show -p ActiveState,MainPID hpd", status=None)
            facts = dict(line.split("=") for line in shown.stdout.split())
            assert facts.get("ActiveState") != "failed", "the service has failed"
            is_new = facts.get("ActiveState") == "active" and int(facts["MainPID"]) != other_than
            return is_new and int(facts["MainPID"])

        return until("the service is active", look)

    def drop_in(self, setting):
        """Restarts the service with this added to its unit or, given None, as it was installed."""
        if setting:
            self.write(f"{UNIT}.d/check.conf", f"[Service]\n{setting}\n".encode())
        else:
            self.run(f"rm -r {UNIT}.d")
        self.run("sync && systemctl --user daemon-reload && systemctl --user restart hpd")

    def journal(self, *matches):
        """This boot's entries from the service and about it."""
        command = f"journalctl --sync; journalctl -b -o json _UID={UID} {' '.join(matches)}"
        entries = map(json.loads, self.machine.run(command).stdout.splitlines())
        return [
            e for e in entries if "hpd.service" in (e.get("USER_UNIT"), e.get("_SYSTEMD_USER_UNIT"))
        ]

    def journal_text(self):
        return "\n".join(str(entry["MESSAGE"]) for entry in self.journal())

    def is_alive(self, pid):
        return self.run(f"ps -o state= -p {pid}", status=None).stdout.strip() not in ("", "Z")

    def hpctl(self, words):
        return json.loads(self.run(f"hpctl {words} --json").stdout)


class HeldTrial:
    """A job of `guest/held.py`, whose process is running once this is made."""

    def __init__(self, user, name, flags=""):
        self._user, self.name = user, name
        spec = {
            "command": f"python held.py {name} {flags}",
            "metric": {"name": "answer", "goal": "minimize"},
        }
        user.write(f"{name}.json", json.dumps(spec).encode())
        self.answer = user.hpctl(f"submit {name}.json")["id"] + 0.25
        self.pid = self.await_attempt(0)

    def await_attempt(self, number):
        path = f"{self.name}.{number}.pid"
        return int(until(f"attempt {number} of {self.name} runs", lambda: self._user.read(path)))

    def view(self):
        (trial,) = self._user.hpctl(f"trials {self.name}")
        return trial

    def let_go(self):
        self._user.write(f"{self.name}.go", str(self.answer).encode())

    def completes(self, after=()):
        """With the right value, and no other attempts than those that ended as in `after`."""
        self.let_go()
        self._user.run(f"hpctl wait {self.name}")
        trial = self.view()
        same((trial["state"], trial["value"]), ("completed", self.answer))
        same(outcomes(trial), [*after, "completed"])

    def is_adopted_and_completes(self):
        assert self._user.is_alive(self.pid), "the trial's process has gone"
        same(outcomes(self.view()), [None])
        same(sum(len(card["trials"]) for card in self._user.hpctl("gpus")), 1)
        self.completes()
