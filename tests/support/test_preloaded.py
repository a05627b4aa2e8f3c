"""The forks that most tests run their commands in behave as the executables do."""

import os

import psutil

from tests.support.bench import until


def test_a_fork_answers_as_the_executable_does(hpd):
    hpd.study("print('loss=1')", name="café", metric="loss", run_cap=2)
    for words in (["--help"], ["trials", "--json", "café"], ["logs", 1, 0], ["best", "\udce9"], []):
        forked, executed = hpd.ctl(*words, status=None), hpd.run("hpctl", *words, status=None)
        assert vars(forked) | {"args": None} == vars(executed) | {"args": None}


def test_a_forked_daemon_has_its_own_variables_and_outlives_the_command(bench):
    bench.start(env={"ONLY_HERE": "1"})
    daemon = bench.daemon()
    assert daemon.environ() == bench.env | {"HPD_HOME": str(bench.home), "ONLY_HERE": "1"}
    assert os.getsid(daemon.pid) == daemon.pid
    assert daemon not in psutil.Process().children(recursive=True)
    bench.run("hpd", "stop")
    until(lambda: not bench.processes())
