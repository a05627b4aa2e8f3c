"""Scenarios in which hpd lives as a systemd user service, and the power stays on."""

import json
import re

from tests.vm.image import UID, USER
from tests.vm.user import HPD_HOME, POOL, UNIT, HeldTrial, outcomes, same, says, until


def install(user):
    """The service takes over from a daemon started by hand, and with linger outlives a logout."""
    assert not user.has_manager(), "the user's systemd runs before any login"
    user.machine.run(f"systemd-run --unit=login runuser --login {USER} -c 'exec sleep infinity'")
    until("the login starts the user's systemd", user.has_manager)
    by_hand = _pid_in(user.run(f"hpd start {POOL}").stdout)
    trial = HeldTrial(user, "taken-over")

    says(user.run(f"hpd service install {POOL}").output, "loginctl enable-linger")
    same((user.service("ActiveState"), user.service("UnitFileState")), ("active", "enabled"))
    assert not user.is_alive(by_hand), "the daemon that was started by hand still runs"
    same(user.run(f"systemd-analyze --user --recursive-errors=no verify {UNIT}").output, "")
    says(user.read(f"{HPD_HOME}/config.toml"), "3x8GiB")
    same(len(user.hpctl("gpus")), 3)
    trial.is_adopted_and_completes()
    says(user.run("hpd doctor", status=1).output, "enable-linger")

    user.machine.run(f"loginctl enable-linger {USER}")
    said = user.run("hpd service install").output + user.run("hpd doctor").output
    assert "enable-linger" not in said, said
    findings = {x["check"]: x["status"] for x in json.loads(user.run("hpd doctor --json").stdout)}
    same((findings["service"], findings["linger"]), ("ok", "ok"))
    daemon = user.await_service()
    user.machine.run(f"kill $(pgrep --uid {UID} --exact sleep)")
    until("the user has logged out", lambda: not user.sessions())
    until("logind keeps the user for linger", lambda: _login_state(user) == "lingering")
    same(user.await_service(), daemon)
    same(len(user.hpctl("gpus")), 3)
    user.run("sync")


def stop_start(user):
    """`hpd stop` and `hpd start` act through systemd; `--drain` waits, and `--kill` doesn't."""
    trial = HeldTrial(user, "stopped")
    user.run("hpd stop")
    _is_stopped(user)
    user.run("hpctl ls", status=3)
    _start(user)
    trial.is_adopted_and_completes()

    trial = HeldTrial(user, "drained")
    finish = user.in_background("drain", "hpd stop --drain")
    until("the drain has begun", lambda: user.read("drain.out drain.err"))
    same((outcomes(trial.view()), user.read("drain.status")), ([None], ""))
    trial.let_go()
    same(finish()[0], 0)
    _is_stopped(user)
    _start(user)
    trial.completes()

    trial = HeldTrial(user, "ended")
    user.run("hpd stop --kill")
    _is_stopped(user)
    assert not user.is_alive(trial.pid), "the trial outlived `hpd stop --kill`"
    _start(user)
    trial.completes(after=["interrupted"])


def restart(user):
    """`systemctl restart` spares a trial, and `hpctl wait` and `logs -f` ride through it."""
    trial, daemon = HeldTrial(user, "restarted"), user.await_service()
    waited = user.in_background("wait", f"hpctl wait {trial.name}")
    followed = user.in_background("logs", f"hpctl logs -f {trial.name}")
    until("both clients follow", lambda: user.read("logs.out") and user.read("wait.out wait.err"))
    user.run("systemctl --user restart hpd")
    assert not user.is_alive(daemon), "the old daemon still runs"
    trial.is_adopted_and_completes()
    same(waited()[0], 0)
    same(followed(), (0, "attempt 0 begins\nattempt 0 ends\n"))


def journal(user):
    """The log reaches the journal with priorities, and without times of its own."""
    daemon = user.await_service()
    free = int(user.run("df --output=avail --block-size=1M . | tail -1").stdout)
    user.run(f"fallocate --length {free - 100}M filler")
    warnings = until("hpd warns of the disk", lambda: user.journal(f"_PID={daemon}", "PRIORITY=4"))
    says(warnings[0]["MESSAGE"], "disk")
    user.run("rm filler")
    HeldTrial(user, "logged").completes()

    entries = user.journal(f"_PID={daemon}")
    same([e["PRIORITY"] for e in entries if "'logged'" in e["MESSAGE"]], ["6"])
    same([e["MESSAGE"] for e in entries if re.search(r"^<\d>|\d\d:\d\d:\d\d", e["MESSAGE"])], [])


def kill(user):
    """After `kill -9`, systemd starts another daemon, which adopts the trial."""
    trial, daemon = HeldTrial(user, "killed"), user.await_service()
    user.run(f"kill -KILL {daemon}")
    user.await_service(other_than=daemon)
    trial.is_adopted_and_completes()


def watchdog(user):
    """The watchdog leaves an idle daemon alone, and replaces a frozen one."""
    same(user.service("WatchdogUSec"), "2min")
    seconds = 20
    user.drop_in(f"WatchdogSec={seconds}")
    daemon, trial = user.await_service(), HeldTrial(user, "watched")
    later = int(user.service("WatchdogTimestampMonotonic")) + seconds * 10**6
    until(
        "a whole period has passed", lambda: int(user.service("WatchdogTimestampMonotonic")) > later
    )
    same(user.await_service(), daemon)

    user.run(f"kill -STOP {daemon}")
    user.await_service(other_than=daemon)
    says(user.journal_text(), "Failed with result 'watchdog'")
    trial.is_adopted_and_completes()
    user.drop_in(None)


def oom(user):
    """The kernel's OOM killer takes one trial, which runs again. The service and the rest go on."""
    user.drop_in("WatchdogSec=0")  # an emulated machine can thrash for longer than its period
    bystander, daemon = HeldTrial(user, "bystander"), user.await_service()
    hog = HeldTrial(user, "hog", "--hog")
    until("the hog is dead", lambda: not user.is_alive(hog.pid))
    says(user.machine.run("dmesg").stdout, f"Out of memory: Killed process {hog.pid} ")
    until("systemd has noticed", lambda: "killed by the OOM killer" in user.journal_text())
    bystander.completes()
    hog.completes(after=["host_oom"])
    same(user.await_service(), daemon)
    user.drop_in(None)


def reboot(user):
    """After each of three reboots, with nobody logged in, the trial runs again."""
    trial = HeldTrial(user, "rebooted")
    reboots = 3  # as many as the losses that fail a trial, were they counted against it
    for number in range(1, reboots + 1):
        user.machine.reboot()
        user.await_service()
        same(user.sessions(), [])
        same(outcomes(trial.view())[:number], ["interrupted"] * number)
        trial.await_attempt(number)
    trial.completes(after=["interrupted"] * reboots)


def damaged(user):
    """A damaged database fails the service for good, is left as it is, and `hpd start` says so."""
    HeldTrial(user, "before-damage").completes()
    studies, database = user.hpctl("ls"), f"{HPD_HOME}/hpd.db"
    user.run(f"hpd stop && cp -p {database} sound.db")
    user.run(f"dd of={database} bs=4096 seek=1 conv=notrunc", input=b"\xa5" * 4 * 4096)
    user.run(f"cp {database} damaged.db")

    refusal = user.run("hpd start", status=2).stderr
    says(refusal, database)
    says(refusal, "damaged")
    # A unit that is to be restarted is `activating`, never `failed`.
    facts = [user.service(name) for name in ("ActiveState", "ExecMainStatus", "NRestarts")]
    same(facts, ["failed", "2", "0"])
    says(user.run("hpd doctor", status=1).stdout, "damaged")
    user.run(f"cmp {database} damaged.db")

    user.run(f"cp -p sound.db {database} && sync")
    _start(user)
    same(user.hpctl("ls"), studies)
    logged = {e["PRIORITY"] for e in user.journal() if "is damaged" in e["MESSAGE"]}
    assert logged == {"3"}, f"the cause is in the journal at priorities {logged}, not as an error"


def uninstall(user):
    """Without the service, `hpd start` runs a daemon of its own again, which adopts the trial."""
    trial = HeldTrial(user, "uninstalled")
    user.run("hpd service uninstall")
    same((user.service("LoadState"), user.service("ActiveState")), ("not-found", "inactive"))
    same(user.run("find .config/systemd -name hpd.service").stdout, "")
    by_hand = _pid_in(user.run("hpd start").stdout)
    assert "hpd.service" not in user.run(f"cat /proc/{by_hand}/cgroup").stdout
    trial.is_adopted_and_completes()
    user.install_service()


def _start(user):
    pid = _pid_in(user.run("hpd start").stdout)
    same((user.service("ActiveState"), int(user.service("MainPID"))), ("active", pid))


def _is_stopped(user):
    same((user.service("ActiveState"), user.service("Result")), ("inactive", "success"))


def _pid_in(text):
    says(text, "(pid ")
    return int(re.search(r"\(pid (\d+)", text)[1])


def _login_state(user):
    return user.run(f"loginctl show-user --value -p State {USER}").stdout.strip()
