"""Tab, in the real shells."""

import os
import pty
import select
import shutil
import signal

import pytest

from tests.support.bench import Bench, until

NAMES = ["plain", "two words", "x$(touch oops)`touch oops`", 'it\'s "q" \\ a:b=c !! * é', "a:b"]
SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(hpctl completion bash)"'),
    "zsh": (["-f", "-i"], 'eval "$(hpctl completion zsh)"'),
    "fish": (["--no-config", "-i"], "hpctl completion fish | source"),
}
# Stands before the real hpctl, and records the words that the shell made of the line.
RECORDER = """
#!/bin/sh
case $1 in __complete|completion) exec {real} "$@";; esac
printf '%s\\n' "$@" > words.new; mv words.new words
"""


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("completion"))
    bench.start()
    for name in [*NAMES, "bad\x1b[2Jname"]:
        bench.ctl("submit", f"--name={name}", "--", "true")
    bench.study("", name="grid", method="grid", parameters={"x": [1]})
    bench.write("my study.yaml", "")
    real = shutil.which("hpctl", path=bench.env["PATH"])
    bench.write("bin/hpctl", RECORDER.format(real=real)).chmod(0o755)
    yield bench
    bench.close()


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_types_what_was_meant(studies, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    options, switch_on = SHELLS[shell]
    screen, terminal = pty.openpty()
    home = studies.work / shell
    # Otherwise fish sets out to read every manual page.
    (home / "fish/generated_completions").mkdir(parents=True)
    env = {"PATH": f"{studies.work}/bin:{studies.env['PATH']}", "TERM": "dumb", "LC_ALL": "C.UTF-8"}
    env |= dict.fromkeys(["HOME", "ZDOTDIR", "XDG_DATA_HOME", "XDG_CACHE_HOME"], str(home))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    process = studies.spawn("setsid", "--ctty", shell, *options, env=env, **streams)
    words = studies.work / "words"

    def has_run():
        while select.select([screen], [], [], 0)[0]:
            print(os.read(screen, 65536).decode(errors="replace"), end="")
        return words.exists()

    def typed(keys):
        words.unlink(missing_ok=True)
        os.write(screen, f"{keys}\n".encode())
        until(has_run, 30)
        return words.read_text().splitlines()

    try:
        assert typed(f"{switch_on}; hpctl ready") == ["ready"]
        assert typed("hpctl stat\tpl\t--j\t") == ["status", "plain", "--json"]
        for keys, name in [("tw", 1), ("two\\ w", 1), ("'two w", 1), ("x", 2), ('"x', 2)]:
            assert typed(f"hpctl best {keys}\t") == ["best", NAMES[name]]
        for keys, name in [("it", 3), ("'it", 3), ('"it', 3), ("a:", 4)]:
            assert typed(f"hpctl priority {keys}\t") == ["priority", NAMES[name]]
        assert typed("hpctl logs grid \t") == ["logs", "grid", "0"]
        assert typed("hpctl submit my\t") == ["submit", "my study.yaml"]
        assert typed("hpctl submit -- python tr\t") == ["submit", "--", "python", "train.py"]
        assert not (studies.work / "oops").exists()
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(terminal)


def test_a_name_that_cannot_be_typed_is_offered_by_its_id(studies):
    offered = studies.ctl("__complete", "fish", "hpctl why ").stdout
    assert "\x1b" not in offered
    assert [x.split("\t")[0] for x in offered.splitlines()] == ["words", "grid", "6", *NAMES[::-1]]


def test_it_is_quiet_with_no_daemon_and_gives_up_on_a_stuck_one(bench):
    result = bench.ctl("__complete", "zsh", "hpctl why ")
    assert (result.stdout, result.stderr) == ("words\n", "")
    bench.start()
    bench.daemon().send_signal(signal.SIGSTOP)
    result = bench.ctl("__complete", "zsh", "hpctl why ")
    assert (result.stdout, result.stderr) == ("", "")
