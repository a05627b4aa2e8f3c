"""How the daemon reads the journal of a shim that has gone."""

import os
from types import SimpleNamespace

import anyio
import msgspec
import pytest

from hpd.agent.shim_connection import Shim
from hpd.model.events import Lost
from hpd.protocol.hardware import AttemptId
from hpd.protocol.home import Home
from hpd.protocol.wire_structs import Exit, Searching, Start
from hpd.trial import codec

START = {"type": "start", "at": 1.0, "pid": 0, "cold": None}
EXIT = {"type": "exit", "at": 2.0, "status": 0, "stopped_for": None, "tail": b""}
SEARCHING = {"type": "searching", "search": 0, "limit": 2, "objectives": []}


def follow(folder, entries, post):
    shim = Shim(AttemptId(1, 0, 0), Home(str(folder)), SimpleNamespace(post=post))
    os.makedirs(os.path.dirname(shim.journal))
    with open(shim.journal, "wb") as file:
        file.writelines(codec.frame(codec.pack(entry)) for entry in entries)
    anyio.run(shim.follow)


@pytest.mark.parametrize("bug", [ValueError, RecursionError, OSError, msgspec.DecodeError])
def test_a_bug_in_the_scheduler_is_not_taken_for_a_torn_journal(tmp_path, bug):
    def step(event):
        if not isinstance(event, Lost):
            raise bug("in step")

    with pytest.raises(bug, match="in step"):
        follow(tmp_path, [EXIT], step)


def test_nothing_counts_after_a_torn_entry(tmp_path, caplog):
    events = []
    follow(tmp_path, [START, {"type": "torn"}, EXIT], events.append)
    assert (type(events[0].entry), type(events[1]), len(events)) == (Start, Lost, 2)
    assert "cannot be read past its entry 1" in caplog.text


def test_an_older_journals_search_has_nothing_to_fork_from(tmp_path):
    events = []
    follow(tmp_path, [SEARCHING | {"env": {b"A": b"1"}}, EXIT], events.append)
    assert [x.entry for x in events] == [Searching(0, 2, [], runs=None), Exit(2.0, 0, None, b"")]
