"""The benchmark of the commands and the Python client. No speed is judged here."""

import re
import sys

import pytest

import hpctl
from benchmarks.commands import CALLS, COMMANDS, LAST_CALLS
from hpctl import cli
from tests.support.bench import ROOT


def test_every_command_and_call_is_timed():
    assert {text.split()[1] for text in COMMANDS} >= set(cli.COMMANDS)
    methods = [name for name, x in vars(hpctl.Study).items() if callable(x) and name[0] != "_"]
    functions = [name for name in hpctl.__all__ if name.islower()]
    assert set(re.findall(r"\.(\w+)\(", " ".join(CALLS))) == {*methods, *functions}


@pytest.mark.long
def test_each_gets_a_row_with_its_times(bench):
    options = ["--repeats=1", "--scale=0.001"]
    output = bench.run(sys.executable, "-m", "benchmarks.commands", *options, cwd=ROOT).stdout
    rows = re.findall(r"^\| `(.*)` \| [\d.,]+ ms \| [\d.,]+ ms \| [\d.]+x", output, re.M)
    assert rows == [*COMMANDS, *CALLS, *LAST_CALLS]
