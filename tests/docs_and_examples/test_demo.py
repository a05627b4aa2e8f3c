"""The README's demo."""

import re
import sys

from tests.support.bench import ROOT, until


def test_the_demo_finds_a_good_model_and_leaves_nothing_behind(bench):
    scratch = bench.work / "tmp"
    scratch.mkdir()
    bench.env["TMPDIR"] = str(scratch)
    demo = bench.spawn(sys.executable, ROOT / "examples/demo.py")
    (bench.home,) = until(lambda: list(scratch.glob("hpd-demo-*")))
    until(bench.processes)
    output, errors = demo.communicate()
    assert demo.returncode == 0, errors
    assert len(re.findall(r"completed .* warm ", output)) == 12
    assert float(re.search(r"^value +eval_accuracy=(\S+)", output, re.M)[1]) > 0.9
    assert not bench.home.exists()
    until(lambda: not bench.processes(), 5)
