import os
import subprocess
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest


class Job:
    """A script that is submitted as it is."""

    def __init__(self, bench):
        self.bench = bench

    def run(self, script, *options, status=0, env=None):
        """To its end. Gives its output."""
        self.bench.write("search.py", script)
        command = ["submit", "--wait", *options, "--", "python", "search.py"]
        done = self.bench.ctl(*command, status=status, env=env)
        self.notes = done.stderr
        return done.stdout

    def submit(self, script, *options):
        self.bench.write("search.py", script)
        return self.bench.json("submit", *options, "--", "python", "search.py")

    def trials(self):
        return self.bench.json("trials", "search")

    def plain(self, script):
        """Runs it without hpd, in a folder of its own. Gives its output."""
        path = self.bench.write("../plain/search.py", script)
        return self.bench.run("python", "search.py", cwd=path.parent).stdout

    def files(self, folder="."):
        root = self.bench.work / folder
        found = (x for x in root.rglob("*") if x.is_file() and x.suffix != ".py")
        return {str(x.relative_to(root)): sorted(x.read_bytes().splitlines()) for x in found}

    def states(self):
        return [trial["state"] for trial in self.trials()]


@pytest.fixture(scope="session")
def users_environment(tmp_path_factory):
    """One that lacks hpd. `scripts/old-versions` names others."""
    folder = Path(os.environ.get("USERS_ENVIRONMENT") or tmp_path_factory.mktemp("user"))
    if not (folder / "bin").exists():
        venv.create(folder, symlinks=True)
        # A folder that is named in a .pth file has its own ignored, and so the checkout's hpd.
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(str(Path(find_spec("optuna").origin).parents[1]))
    probe = subprocess.run([folder / "bin/python", "-I", "-c", "import hpd"], capture_output=True)
    assert b"No module named 'hpd'" in probe.stderr
    return folder


@pytest.fixture
def job(bench, users_environment):
    """No daemon is running yet, unless the test also takes `hpd`."""
    bench.env["PATH"] = f"{users_environment}/bin:{bench.env['PATH']}"
    return Job(bench)
