"""What the benchmarks share: a daemon in a temporary home, a CPU clock, and a Markdown table."""

import compileall
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

import hpctl
import hpd


class Workspace:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        self.folder = folder
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._env = os.environ | {"HPD_HOME": str(folder / "home"), "PATH": path} | env

    def enter(self) -> None:
        """Makes this process a client of the workspace's daemon, working in its folder."""
        os.environ.update(HPD_HOME=self._env["HPD_HOME"], PATH=self._env["PATH"])
        os.chdir(self.folder)

    def run(self, *command: str) -> str:
        done = subprocess.run(
            command, cwd=self.folder, env=self._env, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return done.stdout

    def processes(self) -> list[psutil.Process]:
        """All that hpd has started for this home."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HPD_HOME") == self._env["HPD_HOME"]:
                    found.append(process)
        return found

    def study(self, script: str | None, **study: Any) -> list[dict[str, Any]]:
        """Runs it to its end, and returns its trials, all of which have completed."""
        if script is not None:
            (self.folder / "train.py").write_text(script)
        (self.folder / "study.json").write_text(json.dumps({"command": "python train.py", **study}))
        done = json.loads(self.run("hpctl", "submit", "study.json", "--wait", "--json"))
        if list(done["counts"]) != ["completed"]:
            sys.exit(f"not every trial completed: {done['counts']}")
        return json.loads(self.run("hpctl", "trials", str(done["id"]), "--json"))


@contextlib.contextmanager
def daemon(*options: str, env: dict[str, str] | None = None) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="hpd-benchmark-") as folder:
        workspace = Workspace(Path(folder), env or {})
        workspace.run("hpd", "start", *options)
        try:
            yield workspace
        finally:
            workspace.run("hpd", "stop", "--kill")


def compile_packages() -> None:
    """Writes the bytecode that pip would have written at installation."""
    for package in (hpd, hpctl):
        compileall.compile_dir(Path(package.__file__).parent, quiet=2)


def cpu_seconds(pid: int) -> float:
    """Reads the clock that clock_getcpuclockid names, as /proc counts only in coarse ticks."""
    return time.clock_gettime(~pid << 3 | 2)


def markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
