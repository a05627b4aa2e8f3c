"""A shim serves one attempt after another, and nothing of one reaches the next."""

from tests.support.bench import is_alive, until


def test_a_trial_inherits_nothing_from_the_last_on_its_shim(hpd):
    script = """
        import os, resource, signal
        files = resource.getrlimit(resource.RLIMIT_NOFILE)
        descriptors = len(os.listdir("/proc/self/fd"))
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        with open("seen", "a") as seen:
            print(os.getppid(), files, descriptors, blocked, os.umask(0o77), file=seen)
        resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))
    """
    hpd.study(script, run_cap=8, max_concurrent=1)
    shims, states = zip(*(x.split(" ", 1) for x in hpd.read("seen").splitlines()), strict=True)
    assert len(set(shims)) < len(shims) == 8
    assert len(set(states)) == 1


def test_a_killed_spare_costs_no_attempt(hpd):
    study = hpd.submit("import os\nwait_for('go' + os.environ['HPD_TRIAL'])", run_cap=2)
    until(lambda: len(hpd.titled("hpd shim")) == 2)
    hpd.touch("go0")
    (spare,) = until(lambda: hpd.titled("hpd spare"))
    spare.kill()
    until(lambda: not is_alive(spare.pid))
    hpd.ctl("extend", study["id"], "--trials", 1)
    hpd.touch("go2")
    hpd.touch("go1")
    hpd.ctl("wait", study["id"])
    assert [(x["state"], len(x["attempts"])) for x in hpd.trials(study)] == [("completed", 1)] * 3
