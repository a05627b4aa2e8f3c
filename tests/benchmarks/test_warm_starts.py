"""The benchmark of warm starts. No speed is judged here."""

import re
import sys

import pytest

from tests.support.bench import ROOT


@pytest.mark.long
def test_each_row_that_is_asked_for_gets_its_ratio(bench):
    command = sys.executable, "-m", "benchmarks.warm_starts", "--repeats=1", "uv", "console"
    output = bench.run(*command, cwd=ROOT).stdout
    rows = re.findall(r"^\| `(\w+)`.* s \| [\d.]+ s \| [\d.]+ \|$", output, re.M)
    assert rows == ["uv", "console"]
