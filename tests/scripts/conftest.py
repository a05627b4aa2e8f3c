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

    def states(self):
        return [trial["state"] for trial in self.trials()]


@pytest.fixture
def job(bench):
    """No daemon is running yet, unless the test also takes `hpd`."""
    return Job(bench)
