"""The unit, and the notices that systemd is sent. `scripts/vm-check` tries a real systemd."""

import os
import shutil
import socket
import subprocess

import pytest

from hpd.admin.service import Service
from hpd.protocol.home import Home
from tests.support.bench import BIN, ROOT, until


@pytest.fixture
def units(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    folder = tmp_path / ".config/systemd/user"
    folder.mkdir(parents=True)
    return folder


def verify(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    command = ["systemd-analyze", "--user", "--recursive-errors=no", "verify", unit]
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_systemd_accepts_the_shipped_unit_and_would_not_accept_a_misspelt_one(units, tmp_path):
    (tmp_path / ".local/bin").mkdir(parents=True)
    (tmp_path / ".local/bin/hpd").symlink_to(BIN / "hpd")
    unit = units / "hpd.service"
    shutil.copy(ROOT / "systemd/hpd.service", unit)
    assert verify(unit, tmp_path) == (0, "")
    unit.write_text(unit.read_text().replace("OOMPolicy", "OOMPolice"))
    assert verify(unit, tmp_path)[0] != 0


def test_each_home_has_a_unit_of_its_own_whatever_its_path(units, tmp_path):
    homes = [Home(str(tmp_path / name)) for name in ('100% "odd" \\ $HOME', "plain")]
    for home in homes:
        service = Service(home)
        assert not service.is_installed
        service.file.write_text(service.text())
        assert verify(service.file, tmp_path) == (0, "")
    first, second = (Service(home) for home in homes)
    assert first.is_installed
    assert second.is_installed
    assert first.name == "hpd.service" != second.name


def test_a_unit_that_was_copied_by_hand_is_the_default_homes(units, tmp_path):
    shutil.copy(ROOT / "systemd/hpd.service", units)
    assert Service(Home("~/.local/state/hpd")).is_installed
    assert not Service(Home(str(tmp_path / "other"))).is_installed


def test_without_a_manager_install_is_refused_and_start_does_without(bench):
    refusal = bench.run("hpd", "service", "install", status=2).stderr
    assert "cannot be reached" in refusal
    assert not bench.config.exists()
    (bench.config / "systemd/user").mkdir(parents=True)
    (bench.config / "systemd/user/hpd.service").write_text(f"Environment=HPD_HOME={bench.home}")
    assert "starting without hpd.service" in bench.run("hpd", "start", "--gpus=none").stderr
    assert "hpd service uninstall" in bench.run("hpd", "doctor", status=1).stdout
    assert "hpd stopped" in bench.run("hpd", "stop").stdout
    bench.run("hpd", "service", "uninstall")
    assert list((bench.config / "systemd/user").iterdir()) == []


@pytest.fixture(params=["path", "abstract"])
def manager(request, bench, tmp_path):
    name = str(tmp_path / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(name if request.param == "path" else f"\0{name}")
        listener.settimeout(60)
        bench.env["NOTIFY_SOCKET"] = name if request.param == "path" else f"@{name}"
        yield listener


def test_the_daemon_says_when_it_is_ready_alive_and_stopping(bench, manager):
    def next_notice():
        while (notice := manager.recv(4096)) == b"WATCHDOG=1":
            pass
        return notice

    env = {"WATCHDOG_USEC": "400000", "NOTIFY_SOCKET": bench.env.pop("NOTIFY_SOCKET")}
    daemon = bench.spawn("hpd", "start", "--foreground", "--gpus=none", env=env)
    assert next_notice() == b"READY=1"
    assert [manager.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    bench.ctl("submit", "--wait", "--", "true")
    assert "NOTIFY_SOCKET" not in bench.titled("hpd launcher")[0].environ()
    daemon.terminate()
    assert next_notice() == b"STOPPING=1"
    assert daemon.wait() == 0


def test_a_daemon_that_cannot_start_says_why_and_never_that_it_is_ready(bench, manager):
    bench.home.mkdir()
    (bench.home / "hpd.db").write_text("rubbish" * 100)
    bench.run("hpd", "start", "--foreground", status=2)
    assert b"is damaged" in manager.recv(4096)
    manager.setblocking(False)
    with pytest.raises(BlockingIOError):
        manager.recv(4096)


def test_lines_for_the_journal_have_a_priority_and_no_time(bench, tmp_path):
    journal = tmp_path / "journal"
    with open(journal, "w") as stream:
        status = journal.stat()
        env = {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        command = ["hpd", "start", "--foreground", "--gpus=none", "--min-free-disk=900TiB"]
        bench.spawn(*command, env=env, stderr=stream)
    until(lambda: "started" in journal.read_text())
    assert [line[:6] for line in journal.read_text().splitlines()] == ["<4>the", "<6>hpd"]
