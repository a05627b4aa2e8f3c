"""Code that the first release froze still runs, and is still watched.

`stored_code.zlib` is the archive that the first release made of PROJECT, in /tmp/project.
"""

import ast
import json
import marshal
import shutil
import zlib
from pathlib import Path

import pytest
from msgspec import msgpack

from hpd.agent.snapshot import create
from hpd.protocol.spec import StudySpec, Submitter
from tests.support.bench import until

CELL = """%%time
import lib
from IPython import get_ipython
from IPython.display import HTML
display(HTML())
!echo {lib.WORD}"""
PROJECT = {
    "nb.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": CELL}]}),
    "lib.py": "WORD = 'old'",
    "run.sh": "#!/bin/sh\npython nb.ipynb",
    "config.yaml": "a: 1",
}


def stored_archive(folder):
    parts = msgpack.decode(
        zlib.decompress(Path(__file__).with_name("stored_code.zlib").read_bytes())
    )
    for name in ("index", "watched"):
        moved = repr(marshal.loads(parts[name])).replace("'/tmp/project", f"'{folder}")
        parts[name] = marshal.dumps(ast.literal_eval(moved))
    return zlib.compress(msgpack.encode(parts))


@pytest.fixture
def project(hpd):
    for name, text in PROJECT.items():
        hpd.write(name, text).chmod(0o755)
    return hpd


def as_if_stored(hpd, command):
    """Leaves a finished study as an upgrade finds it: the old copy, and no record of inputs."""
    study = hpd.submit(command=command, run_cap=1, wait=True)
    hpd.run("hpd", "stop")
    (place,) = Path(study["dir"]).glob("code-*")
    for folder in (place, place.with_name("inputs")):
        shutil.rmtree(folder)
    create.unpack(stored_archive(hpd.work), str(place))
    hpd.start()
    return study


@pytest.mark.parametrize(("command", "start"), [("python nb.ipynb", "warm"), ("./run.sh", "cold")])
def test_its_notebook_runs_as_it_was_submitted(project, command, start):
    study = as_if_stored(project, command)
    project.write("nb.ipynb", "")
    project.write("lib.py", "WORD = 'new'")
    project.ctl("extend", study["id"], "--trials=1")
    project.ctl("wait", study["id"])
    assert project.log(study, 1).splitlines()[:2] == ["<HTML>", "old"]
    assert project.trials(study)[1]["attempts"][0]["start"] == start


def test_an_edit_to_what_it_could_not_freeze_pauses_the_study(project):
    study = as_if_stored(project, "./run.sh")
    project.write("run.sh", "#!/bin/sh\necho edited")
    project.ctl("extend", study["id"], "--trials=1")
    until(lambda: "run.sh has changed" in (project.status(study)["reason"] or ""))


@pytest.mark.parametrize("edited", [None, "lib.py", "run.sh"])
def test_a_retry_starts_afresh_only_after_an_edit(project, edited):
    if edited:
        project.write(edited, PROJECT[edited] + "\n# edited")
    submitter = Submitter(str(project.work), {b"PATH": b"/nowhere"}, 0o022)
    spec, archive = StudySpec("x", ["./run.sh"]), stored_archive(project.work)
    assert create.refreeze(spec, submitter, archive, str(project.home)).is_mended == bool(edited)
