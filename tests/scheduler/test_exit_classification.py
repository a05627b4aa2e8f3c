"""The reason of a failed trial holds the real cause."""

import pytest

from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Exit
from hpd.scheduler.exit_classification import crash, signature

TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1\n    f()\n'
RANKED = "".join(f"[rank0]: {line}\n" for line in f"{TRACEBACK}KeyError: 1".splitlines())


def failure(output, status=1):
    return crash(StudySpec("s", []), Exit(0, status, None, output.encode(errors="surrogateescape")))


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (f"{TRACEBACK}a.Oops: bad\nmore of the message\nwandb: syncing\n", "a.Oops: bad"),
        (f"{TRACEBACK}OSError: 1\n\nDuring handling:\n\n{TRACEBACK}KeyError: 2\n", "KeyError: 2"),
        (f"{TRACEBACK}KeyError: 1\nException ignored in: x\n{TRACEBACK}OSError\n", "KeyError: 1"),
        (f"\r 5%|#| 3/60{TRACEBACK}KeyError: 1\n\r 5%|#| 3/60\n", "KeyError: 1"),
        (f"\udcff\udcfe\0\1{TRACEBACK}Oops: 1\nbye\n", "Oops: 1"),
        (f"{TRACEBACK}ImportError: \nX needs Y\n", "ImportError: X needs Y"),
        (f"{TRACEBACK}OSError\n" + "step\n" * 20 + "no data", "no data (and earlier, OSError)"),
        (RANKED, "KeyError: 1"),
        ("usage: t.py\n\x1b[31mt.py: error: no --lr\x1b[0m\n", "t.py: error: no --lr"),
    ],
)
def test_the_cause_is_picked_from_the_output(output, cause):
    assert failure(output).reason == f"exit status 1: {cause}"


def test_a_signal_that_a_shell_passes_on_is_named():
    assert failure("", 139).reason == "exit status 139 (SIGSEGV)"


def test_failures_that_differ_only_in_numbers_are_alike():
    one, two, other = (signature(failure(x)) for x in ("bad lr 1e-05", "bad lr 0.3", "bad size 3"))
    assert one == two != other
