"""A user's workbench: a folder of scripts, a home of its own, and the real commands.

`run` and `spawn` start executables. To save their imports, `start`, `ctl` and the helpers built on
it fork a preloaded interpreter where that makes no difference. NO_PRELOAD=1 turns that off.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests.support import preloaded

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
#: For scripts that must hold still until the test lets them go.
GATE = """
def wait_for(name):
    import os, time
    while not os.path.exists(name):
        time.sleep(0.01)
"""
#: Prefixes of the developer's variables that no command under test inherits.
_UNWANTED = ("CUDA_", "DBUS_", "HPD_", "OMP_", "PYTEST_", "PYTHON")
#: Prefixes of the variables that are read as an interpreter starts, or as hpd is imported.
_READ_AT_START = ("HPD_", "LANG", "LC_", "LD_PRELOAD", "PYTHON", "TZ")


def _inherited_env():
    return {k: v for k, v in os.environ.items() if not k.startswith(_UNWANTED)}


def until(condition, seconds=60):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"{condition} never came true"
        # A condition that runs a command would otherwise take a core from what it waits for.
        time.sleep(min(max(time.monotonic() - began, 0.02), 0.25))


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _checked(result, status):
    message = f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    assert status in (None, result.returncode), message
    return result


class Bench:
    def __init__(self, folder):
        self.work = folder / "work"
        self.work.mkdir()
        self.home = folder / "home"
        self.env = _inherited_env()
        # The developer's own systemd and units are out of reach.
        self.config = folder / "config"
        self.env |= {"XDG_CONFIG_HOME": str(self.config), "XDG_RUNTIME_DIR": str(folder)}
        self.env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        self.env["PATH"] = f"{BIN}:{os.environ['PATH']}"
        self.prefix = []  # goes before every command

    def write(self, name, text):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(text).lstrip("\n")
        path.write_text(GATE + text if "wait_for(" in text else text)
        return path

    def touch(self, name):
        (self.work / name).touch()

    def read(self, name):
        """Waits for a script to write it."""
        path = self.work / name
        return until(lambda: path.exists() and path.read_text())

    def spawn(self, *command, env=None, cwd=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            list(map(str, [*self.prefix, *command])),
            cwd=cwd or self.work,
            env=self._env_with(env),
            **{"text": True, "errors": "replace", **pipes, **options},
        )

    def run(self, *command, status=0, **options):
        process = self.spawn(*command, **options)
        try:
            out, err = process.communicate()
        finally:
            process.kill()
        return _checked(subprocess.CompletedProcess(command, process.returncode, out, err), status)

    def _run_preloaded(self, *command, status=0, env=None, cwd=None, **options):
        if options or not self._can_fork(command[0], self.env | (env or {})):
            return self.run(*command, status=status, env=env, cwd=cwd, **options)
        words, cwd = list(map(str, command)), os.path.abspath(cwd or self.work)
        return _checked(preloaded.run(words, cwd, self._env_with(env), _inherited_env()), status)

    def _can_fork(self, program, env):
        changed = {name for name, _ in env.items() ^ _inherited_env().items()}
        if env.get("PYTHONPATH") == f"{env.get('STAND_IN_GPUS')}/site-packages":
            changed.remove("PYTHONPATH")  # It holds only card.py, which is for trials.
        starts_alike = not any(name.startswith(_READ_AT_START) for name in changed)
        is_ours = shutil.which(program, path=env.get("PATH")) == str(BIN / program)
        return starts_alike and is_ours and not self.prefix and "NO_PRELOAD" not in os.environ

    def _env_with(self, more):
        return {**self.env, "HPD_HOME": str(self.home), **(more or {})}

    def start(self, *options, **more):
        """On CPUs, whatever this machine has, unless stand-in or simulated cards are in use."""
        has_cards = "STAND_IN_GPUS" in self.env or any("-gpus" in str(x) for x in options)
        cards = [] if has_cards else ["--gpus=none"]
        # Forks hash strings alike, which would hide a result that changes with a restart.
        run = self.run if (self.home / "hpd.db").exists() else self._run_preloaded
        return run("hpd", "start", "--cpus=8", *cards, *options, **more).stdout

    def ctl(self, *arguments, **options):
        return self._run_preloaded("hpctl", *arguments, **options)

    def json(self, command, *arguments, **options):
        def reject(constant):
            raise AssertionError(f"{constant} is not JSON")

        output = self.ctl(command, "--json", *arguments, **options).stdout
        return json.loads(output, parse_constant=reject)

    def refusal(self, *arguments, **options):
        result = self.ctl(*arguments, status=2, **options)
        assert result.stdout == ""
        assert "Traceback" not in result.stderr
        return result.stderr

    def submit(self, script=None, wait=False, status=0, env=None, **study):
        """Submits a study file, by default for train.py, and returns the study's JSON."""
        if script is not None:
            self.write("train.py", script)
        self.write("study.json", json.dumps({"command": "python train.py", **study}))
        return self.json("submit", "study.json", *["--wait"] * wait, status=status, env=env)

    def study(self, script=None, **study):
        """Runs it to its end, and returns its trials."""
        return self.trials(self.submit(script, wait=True, **study))

    def trials(self, study):
        return self.json("trials", study["id"])

    def status(self, study):
        return self.json("status", study["id"])

    def log(self, study, *trial):
        return self.ctl("logs", study["id"], *trial).stdout

    def query(self, sql):
        uri = f"{(self.home / 'hpd.db').as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute(sql).fetchall()

    def processes(self):
        """All that hpd has started for this home, and all that those have."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HPD_HOME") == str(self.home):
                    found.append(process)
        return found

    def titled(self, title):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * (title in " ".join(process.cmdline()))
        return found

    def daemon(self):
        (found,) = self.titled("start --foreground")
        return found

    def kill_daemon(self):
        daemon = self.daemon()
        daemon.kill()
        until(lambda: not is_alive(daemon.pid))

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        log = self.home / "hpd.log"
        assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
