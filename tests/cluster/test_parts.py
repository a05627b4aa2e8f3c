"""The small parts of a cluster: marks, names, copies of logs, and staying out of the way."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from hpd.cluster import known_nodes, shared_fs
from hpd.cluster.known_nodes import KnownNodes
from hpd.cluster.messages import Hello, Offer
from hpd.protocol import framing
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import Card, Cards, Hardware, Machine
from hpd.protocol.home import Home
from hpd.trial import logfile


def test_a_mark_tells_the_daemons_folder_from_a_copy_and_from_another_daemons(tmp_path):
    daemons, copy, others, old = (Home(str(tmp_path / name)) for name in "abcd")
    owner = shared_fs.daemon_folder_id(daemons)
    assert shared_fs.daemon_folder_id(daemons) == shared_fs.node_folder_id(daemons, owner) == owner
    assert shared_fs.node_folder_id(copy, owner) == shared_fs.node_folder_id(copy, owner) != owner
    os.makedirs(f"{old.studies}/1")  # of a daemon that has never joined a cluster
    for home, claimant in [
        (copy, shared_fs.daemon_folder_id(others)),
        (others, owner),
        (old, owner),
    ]:
        with pytest.raises(Refusal, match="belongs to another daemon"):
            shared_fs.node_folder_id(home, claimant)
    assert os.listdir(old.studies) == ["1"]
    shared_fs.check_not_a_copy(daemons)
    with pytest.raises(Refusal, match="holds copies"):
        shared_fs.check_not_a_copy(copy)


def test_the_doctor_sends_a_nodes_user_to_the_daemons_machine(bench):
    bench.home.mkdir(0o700)
    shared_fs.node_folder_id(Home(str(bench.home)), "another")
    assert "Use hpctl there" in bench.run("hpd", "doctor", status=1).stdout


def test_a_copied_home_does_not_pass_for_a_shared_disk_and_a_mount_is_noticed(tmp_path):
    daemons, clone = Home(str(tmp_path / "a")), Home(str(tmp_path / "b"))
    owner = shared_fs.daemon_folder_id(daemons)
    shared_fs.new_proof(daemons, "two")
    shutil.copytree(daemons.path, clone.path)
    proof = shared_fs.new_proof(daemons, "two")
    assert shared_fs.node_folder_id(daemons, owner, proof) == owner
    with pytest.raises(Refusal, match="is a copy of the daemon's"):
        shared_fs.node_folder_id(clone, owner, proof.replace(daemons.path, clone.path))
    shutil.rmtree(clone.studies)
    folder_id = shared_fs.node_folder_id(clone, owner, proof.replace(daemons.path, clone.path))
    assert shared_fs.has_id(clone, folder_id)
    shutil.rmtree(clone.studies)
    os.symlink(daemons.studies, clone.studies)
    assert not shared_fs.has_id(clone, folder_id)


def test_nodes_have_unique_names_that_outlast_restarts_of_ray_and_of_the_daemon(tmp_path):
    def names(*nodes):
        known, alive = KnownNodes(Home(str(tmp_path))), [id for id, _, _ in nodes]
        offers = [Offer(*node, is_own=node is nodes[0], alive=alive) for node in nodes]
        return [known.name(offer) for offer in offers]

    first = [("1", "desk", "a"), ("2", "desk.lab", "b"), ("3", "desk.lab", "b")]
    first += [("4", "local", "c"), ("5", "../\x1b", "d"), ("6", "a/b", "e")]
    assert names(*first) == ["local", "desk", "desk-2", "local-2", "node", "a-b"]
    assert names(first[0], first[2], first[1]) == ["local", "desk-2", "desk"]
    again = [("7", "desk", "a"), ("8", "local", "c"), ("9", "desk", "f")]
    assert names(*again) == ["local", "local-2", "desk-3"]
    (tmp_path / "nodes.json").write_text("{torn")
    assert names(*first[:2]) == ["local", "desk"]


def test_a_nodes_hardware_is_expected_across_restarts_until_it_has_long_left(tmp_path, monkeypatch):
    def reopened():
        return KnownNodes(Home(str(tmp_path)))

    name = reopened().name(Offer("1", "two", "a"))
    machine = Machine(name, 4, 64, Cards((Card("x", 0, "card", "0", 24),)), 64)
    assert reopened().expected() == {}
    reopened().on_joining(machine)
    reopened().on_joining(Machine(name, 4, 64, Cards(fault="the driver is being updated"), 64))
    reopened().name(Offer("2", "two", "a"))
    assert reopened().on_leaving(name) > reopened().on_leaving(name) > 0
    assert reopened().expected() == {name: Hardware(4, 64, (24,))}
    monkeypatch.setattr(known_nodes, "EXPECTED_FOR", 0)
    assert reopened().expected() == {}
    reopened().on_joining(machine)
    assert list(reopened().expected()) == [name]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), max_size=8), st.integers(1, 12))
def test_a_copy_of_a_growing_log_ends_as_the_log_does(bursts, limit):
    def read(path):
        found, offset = [], 0
        while (piece := logfile.read_log(path, offset, 100))[1]:
            found.append(piece)
            offset = piece[0] + len(piece[1])
        return found

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(logfile, "HEAD", 10)
        patch.setattr(logfile, "PIECE", 4)
        path, copy, output = f"{folder}/log", f"{folder}/logs/copy", iter(range(256))
        writer, offset = logfile.LogWriter(path), 0
        for size, reads in [*bursts, (0, 100)]:
            writer.write(bytes(next(output) for _ in range(size)))
            for _ in range(reads):
                start, data = logfile.read_log(path, offset, limit)
                if data:
                    logfile.write_log(copy, start, data)
                    offset = start + len(data)
        os.close(writer.fd)
        assert read(copy) == read(path)


def test_a_single_machine_never_imports_ray(bench, tmp_path):
    (tmp_path / "ray.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    bench.env["PYTHONPATH"] = str(tmp_path)
    bench.start()
    bench.study("print('loss=1')", metric="loss", parameters={"x": [1, 2]}, method="grid")
    bench.run("hpd", "doctor", status=None)
    bench.run("hpd", "stop")
    assert not (tmp_path / "imported").exists()
    subprocess.run([sys.executable, "-c", "import ray"], env=bench.env, check=True)
    assert (tmp_path / "imported").exists()


def test_an_agent_of_another_version_says_which_to_install():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(framing.encode(Hello("0.0.1", Raw(b"\xc0"))))
        command = [sys.executable, "-m", "hpd.cluster.agent_server"]
        done = subprocess.run(command, stdin=theirs.fileno(), capture_output=True, text=True)
    assert "Install 0.0.1 there" in done.stderr
