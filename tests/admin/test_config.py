"""config.toml, the daemon's log, and `hpd doctor`."""

import json
import os

import pytest

from hpd.daemon import config, logging_setup
from hpd.protocol.daemon_options import Options
from hpd.protocol.errors import Refusal
from hpd.protocol.home import Home
from tests.support.bench import until


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "config.toml").write_bytes(text.encode())
        return config.load(Home(str(tmp_path)))

    return read


@pytest.mark.parametrize(
    "text",
    [
        'gpus = "0,2"\ncpus = 8\nshare_busy_gpus = true',
        '\ufeff# ours\r\nGPUs = [0, 2]\r\ncpus = "8"\r\nshare-busy-gpus = "yes"\r\n',
    ],
)
def test_the_file_is_read_as_people_type_it(read, text):
    assert read(text) == Options(gpus="0,2", cpus=8, share_busy_gpus=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n\ncpu = 8", "line 3: there is no option 'cpu'. Did you mean cpus"),
        ("[pool]\ncpus = 8", "Remove that heading"),
        ("cpus = 0", "line 1: cpus: 0 is not a number of cores"),
        ("cpus = 2\nCPUS = 3", "given twice"),
        ("gpus = 0,2", "line 1"),
        ("gpus = 1.5", "by index or UUID"),
        ("min_free_disk = 5", "with a unit"),
        ("simulate_gpus = 4", "4x24GiB"),
        ("#" * 70_000, "64 KiB"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda x: x[:20],
)
def test_a_slip_is_refused_with_its_cause(read, text, complaint):
    with pytest.raises(Refusal, match=complaint):
        read(text)


def test_saving_keeps_comments_and_other_options(read, tmp_path):
    read("# for the lab\nCPUs = 2  # leave some\ngpus = [1]\n")
    config.save(Home(str(tmp_path)), Options(cpus=4, min_free_disk="5GiB"))
    assert (tmp_path / "config.toml").read_text() == (
        '# for the lab\nCPUs = 4  # leave some\ngpus = [1]\nmin_free_disk = "5GiB"\n'
    )


def test_the_daemon_follows_the_file_and_options_overrule_it(bench):
    bench.home.mkdir()
    (bench.home / "config.toml").write_text('cpus = 3\nsimulate_gpus = "2x8GiB"')
    said = bench.run("hpd", "start", "--cpus=5").stdout
    assert "5 cores" in said
    assert said.count("Simulated GPU") == 2
    assert "hpd stop && hpd start" in bench.run("hpd", "start").stderr
    bench.run("hpd", "stop")
    assert "3 cores" in bench.run("hpd", "start").stdout


def test_the_log_is_rotated_and_a_crash_would_reach_the_new_one(hpd):
    log = hpd.home / "hpd.log"
    for round in range(logging_setup.KEPT + 1):
        os.truncate(log, logging_setup.LARGEST)
        hpd.ctl("submit", "--wait", f"--name=job{round}", "--", "true")
    assert sorted(x.name for x in hpd.home.glob("hpd.log*")) == [
        "hpd.log",
        *(f"hpd.log.{number + 1}" for number in range(logging_setup.KEPT)),
    ]
    until(lambda: f"job{logging_setup.KEPT}" in log.read_text())
    assert log.samefile(f"/proc/{hpd.daemon().pid}/fd/2")


def findings(bench, status):
    found = json.loads(bench.run("hpd", "doctor", "--json", status=status).stdout)
    return {x["check"]: x["text"] for x in found if x["status"] == "fault"}


def test_doctor_makes_no_home_and_finds_no_fault_in_a_sound_one(bench, install_gpus):
    install_gpus(8, 8)
    assert findings(bench, 0) == {}
    assert not bench.home.exists()
    bench.start()
    said = bench.run("hpd", "doctor").stdout
    assert "NVML answers, with 2 GPUs" in said
    assert f"pid {bench.daemon().pid}" in said


def test_doctor_names_each_fault_with_its_remedy(bench, install_gpus):
    gpus = install_gpus(8)
    gpus.set("driver", error=18)
    bench.home.mkdir()
    bench.home.chmod(0o755)
    (bench.home / "config.toml").write_text('min_free_disk = "900TiB"')
    faults = findings(bench, 1)
    assert faults.keys() == {"home", "driver", "disk"}
    assert "chmod 700" in faults["home"]
    assert "reboot" in faults["driver"]
    assert "hpctl rm" in faults["disk"]
    (bench.home / "config.toml").write_text("cpu = 1")
    assert "Did you mean cpus" in findings(bench, 1)["config"]


def test_a_card_that_has_gone_since_it_was_configured_stops_nothing(bench, install_gpus):
    gpus = install_gpus(8, 8)
    bench.home.mkdir()
    (bench.home / "config.toml").write_text('gpus = "5,1"')
    assert "GPU 1" in bench.start()
    assert "no GPU '5'" in findings(bench, 1)["driver"]
    bench.run("hpd", "stop")
    gpus.set("driver", count=1)
    bench.start()
    assert "config.toml" in bench.json("submit", "--", "true")["reason"]
