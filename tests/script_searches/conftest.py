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


@pytest.fixture
def job(bench, python_without_hpd):
    """No daemon is running yet, unless the test also takes `hpd`."""
    bench.env["PATH"] = f"{python_without_hpd.parent}:{bench.env['PATH']}"
    return Job(bench)
