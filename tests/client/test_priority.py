"""`hpctl priority` changes whose turn is next."""

from tests.support.bench import until


def test_the_queue_follows_it_and_a_restart_keeps_it(hpd):
    hpd.write("hold.py", "wait_for('go')")
    hpd.ctl("submit", "--cpus=8", "--", "python", "hold.py")
    for name in ("first", "second", "third"):
        hpd.ctl("submit", "--cpus=8", f"--name={name}", "--", "sh", "-c", f"echo {name} >> order")
    assert "to -1" in hpd.ctl("priority", "first", "-1").stdout
    assert hpd.json("priority", "third", "5")["priority"] == 5
    assert "not a valid integer" in hpd.refusal("priority", "third", "high")
    hpd.kill_daemon()
    hpd.start()
    assert [study["priority"] for study in hpd.json("ls")] == [0, -1, 0, 5]
    hpd.touch("go")
    until(lambda: len(hpd.read("order").split()) == 3)
    assert hpd.read("order").split() == ["third", "second", "first"]
