"""The README's demo."""

import os
import re
import signal
import sys

from tests.support.bench import ROOT, until

SIMULATES = "this demo simulates two"


def start_demo(bench):
    """The bench takes the demo's home for its own, so that it can find the demo's processes."""
    scratch = bench.work / "tmp"
    scratch.mkdir()
    bench.env["TMPDIR"] = str(scratch)
    demo = bench.spawn(sys.executable, ROOT / "examples/demo.py", start_new_session=True)
    (bench.home,) = until(lambda: list(scratch.glob("hpd-demo-*")))
    return demo


def assert_nothing_is_left(bench):
    assert not bench.home.exists()
    until(lambda: not bench.processes(), 5)


def test_the_demo_finds_a_good_model_and_leaves_nothing_behind(bench):
    """On this machine's GPUs, if it has any."""
    demo = start_demo(bench)
    until(bench.processes)
    output, errors = demo.communicate()
    assert demo.returncode == 0, errors
    assert "GPU 0: " in output
    assert ("Simulated GPU" in output) == (SIMULATES in output)
    assert len(re.findall(r"completed .* warm ", output)) == 12
    assert float(re.search(r"^value +eval_accuracy=(\S+)", output, re.M)[1]) > 0.9
    assert_nothing_is_left(bench)


def test_the_demo_uses_the_cards_that_it_finds_and_cleans_up_after_ctrl_c(bench, install_gpus):
    install_gpus(24)
    demo = start_demo(bench)
    until(lambda: (bench.home / "studies/1/trials").exists())
    os.killpg(demo.pid, signal.SIGINT)
    output, errors = demo.communicate()
    assert demo.returncode == 130, errors
    assert "GPU 0: Stand-in 24G" in output
    assert SIMULATES not in output
    assert_nothing_is_left(bench)
