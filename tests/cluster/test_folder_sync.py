"""Copying a folder from another machine, over a real link."""

import contextlib
import os
import shutil
import socket
import stat
import tempfile
from pathlib import Path

import anyio
import pytest
from anyio.abc import UNIXSocketStream
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hpd.cluster import folder_sync
from hpd.cluster.folder_sync import FolderSync
from hpd.cluster.link import Link
from hpd.cluster.messages import ListFiles, ReadFiles


class Pair:
    """A trial's folder `there` and `here`. On real machines the two have one path."""

    def __init__(self, root):
        self._roots = [os.fsencode(root / side) for side in ("here", "there")]
        self.here, self.there = (root / side / "1/trials/0" for side in ("here", "there"))
        self.there.mkdir(parents=True)
        self.fetched = 0
        self.before_reading = lambda chunks: None

    def pull(self, path=None, spare=None):
        return anyio.run(self._pull, str(path or self.here), spare and str(spare))

    def leftovers(self):
        return sorted(set(os.listdir(self.here.parents[1])) - {"trials", ".synced"})

    async def _pull(self, path, spare):
        ours = FolderSync(os.fsdecode(self._roots[0]), "local", is_home=True)
        theirs = FolderSync(os.fsdecode(self._roots[1]), "far")

        def moved(path):
            return path.replace(*self._roots, 1)

        async def answer(question):
            if isinstance(question, ListFiles):
                return await theirs.answer(replace(question, folder=moved(question.folder)))
            self.before_reading(question.chunks)
            self.fetched += sum(chunk.size for chunk in question.chunks)
            chunks = [replace(chunk, path=moved(chunk.path)) for chunk in question.chunks]
            return await theirs.answer(ReadFiles(chunks))

        links, failure = [Link(print, answer, 60) for _ in range(2)], None
        async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as stack:
            for link, sock in zip(links, socket.socketpair(), strict=True):
                stream = await stack.enter_async_context(await UNIXSocketStream.from_socket(sock))
                tasks.start_soon(link.run, stream, stream)
            try:
                arrived = await ours.pull(links[0], path, spare)
            except OSError as error:
                failure = error
            tasks.cancel_scope.cancel()
        if failure:
            raise failure
        return arrived


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def picture(folder):
    found, names = {}, {}
    for parent, folders, others in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *others)):
            name, status = path.relative_to(folder), path.lstat()
            if stat.S_ISREG(status.st_mode):
                names.setdefault(status.st_ino, set()).add(name)
                found[name] = path.read_bytes(), status.st_mode, names[status.st_ino]
            else:
                found[name] = os.readlink(path) if path.is_symlink() else "folder"
    return found


NAMES = st.sampled_from(["a", "b", "a b\n", "a-", "-\udcff", ".é"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map("/".join)
KINDS = st.sampled_from(["write", "folder", "link", "hard link", "delete", "move", "mode"])
CHANGES = st.lists(st.tuples(KINDS, PATHS, PATHS, st.integers(0, 2000)), max_size=8)


def change(root, kind, name, other, size, clock):
    path, other_path = root / name, root / other
    if any(x.is_symlink() for x in (*path.parents, other_path, *other_path.parents)):
        return
    with contextlib.suppress(OSError):
        if kind == "mode":
            if path.is_file() and not path.is_symlink():
                path.chmod(0o500)
            return
        shutil.rmtree(path, ignore_errors=True)
        path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        match kind:
            case "write":
                path.write_bytes(bytes((clock + at) % 251 for at in range(size)))
                os.utime(path, ns=(clock, clock))
            case "folder":
                path.mkdir()
            case "link":
                path.symlink_to(other)
            case "hard link":
                path.hardlink_to(other_path)
            case "move":
                other_path.rename(path)


@settings(max_examples=60)
@given(st.lists(CHANGES, min_size=1, max_size=3))
@example([[("write", "a/a", "a", 1), ("write", "b/a", "a", 1)], [("link", "a", "b", 0)]])
@example([[("write", "b", "a", 600)], [("hard link", "a", "b", 0)], [("mode", "a", "a", 0)]])
@example([[("write", "a", "a", 0)], [("write", "b", "a", 9), ("delete", "a", "a", 0)]])
@example([[("write", "a", "a", 1)], [("folder", "a", "a", 0)], [("write", "a", "a", 1)]])
def test_a_copy_follows_any_changes(rounds):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder_sync, "_BATCH", 512)
        patch.setattr(folder_sync, "_PAGE", 3)
        patch.setattr(folder_sync.fsync, "sync_tree", lambda folder: None)  # for speed
        pair, clock = Pair(Path(root)), iter(range(1, 1000))
        for changes in rounds:
            for each in changes:
                change(pair.there, *each, next(clock))
            pair.pull()
            assert picture(pair.here) == picture(pair.there)
            assert pair.leftovers() == []


def test_what_the_user_puts_into_the_folder_at_home_is_never_deleted_or_overwritten(pair):
    def texts():
        files = (x for x in pair.here.rglob("*") if x.is_file())
        return {str(x.relative_to(pair.here)): x.read_text() for x in files}

    def write(root, text, *names):
        for name in names:
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)

    write(pair.there, "trial's", "old/weights", "older/weights", "log", "edited")
    pair.pull()
    write(pair.here, "mine", "notes", "old/scores", "plots/a", "edited", "model")
    for folder in ("old", "older"):
        shutil.rmtree(pair.there / folder)
    write(pair.there, "newer", "log", "model", "plots")
    for _ in range(2):
        pair.pull()
        mine = ["notes", "old/scores", "plots.yours/a", "edited.yours", "model.yours"]
        theirs = dict.fromkeys(["log", "model", "plots"], "newer") | {"edited": "trial's"}
        assert texts() == dict.fromkeys(mine, "mine") | theirs
    assert not (pair.here / "older").exists()


def test_a_checkpoint_that_was_sent_to_the_node_goes_when_the_trial_deletes_it_there(pair):
    (pair.here / "old").mkdir(parents=True)
    home = FolderSync(str(pair.here.parents[2]), "local", is_home=True)
    anyio.run(home.answer, ListFiles(os.fsencode(pair.here), b""))
    pair.pull()
    assert os.listdir(pair.here) == []


def test_a_big_file_with_two_names_travels_once_and_pipes_are_left(pair):
    content = os.urandom(5 * 2**20 + 1)
    (pair.there / "weights").write_bytes(content)
    (pair.there / "twin").hardlink_to(pair.there / "weights")
    os.mkfifo(pair.there / "pipe")
    pair.pull()
    pair.pull()
    assert pair.fetched == len(content)
    assert sorted(os.listdir(pair.here)) == ["twin", "weights"]
    assert (pair.here / "weights").read_bytes() == content


@pytest.mark.parametrize("blow", ["deleted", "replaced", "shortened", "its folder is a file"])
def test_a_file_that_changes_halfway_never_arrives_torn(pair, blow):
    path, size = pair.there / "last/weights", 3 * 2**20
    path.parent.mkdir()
    path.write_bytes(b"1" * size)
    (pair.there.parent / "new").write_bytes(b"2" * size)

    def strike(chunks):
        if chunks[0].offset and chunks[0].path.endswith(b"weights"):
            pair.before_reading = lambda chunks: None
            if blow == "replaced":
                (pair.there.parent / "new").rename(path)
            elif blow == "shortened":
                os.truncate(path, 5)
            else:
                shutil.rmtree(path.parent)
                if blow != "deleted":
                    path.parent.touch()

    pair.before_reading = strike
    pair.pull()
    assert picture(pair.here) == picture(pair.there)


def test_a_copy_that_fails_keeps_the_old_checkpoint(pair):
    (pair.there / "old").write_text("1")
    pair.pull()
    (pair.there / "old").unlink()
    (pair.there / "new").write_bytes(bytes(3 * 2**20))

    def fail(chunks):
        if chunks[0].offset:
            raise OSError("Input/output error")

    pair.before_reading = fail
    with pytest.raises(OSError, match="Input/output"):
        pair.pull()
    assert (os.listdir(pair.here), pair.leftovers()) == (["old"], [])


def test_a_copy_that_the_disk_cannot_hold_is_not_begun(pair):
    with open(pair.there / "weights", "wb") as file:
        file.truncate(shutil.disk_usage(pair.there).total + 1)
    pair.before_reading = lambda chunks: pytest.fail("it was read")
    with pytest.raises(OSError, match="No space"):
        pair.pull()


def test_what_a_killed_copy_left_is_cleared_by_the_next(pair, monkeypatch):
    (pair.there / "weights").write_text("1")
    with monkeypatch.context() as patch:
        patch.setattr(folder_sync._Copy, "close", lambda self: None)
        patch.setattr(folder_sync._Copy, "_put", lambda self, path: None)
        pair.pull()
    assert pair.leftovers()
    pair.pull()
    assert pair.leftovers() == []


def test_a_folder_that_the_other_side_lacks_is_kept(pair):
    (pair.there / "weights").write_text("1")
    pair.pull()
    shutil.rmtree(pair.there)
    pair.pull()
    assert os.listdir(pair.here) == ["weights"]


def test_nothing_outside_the_studies_is_copied(pair, tmp_path):
    for path in (tmp_path / "elsewhere", f"{pair.here}/../../../.."):
        with pytest.raises(OSError, match="not in a study's folder"):
            pair.pull(path)


def test_the_checkpoint_on_record_is_spared_and_a_torn_one_is_not_called_whole(pair):
    def save(name):
        (pair.there / name).mkdir()
        (pair.there / name / "weights").write_text(name)

    def rotate(chunks):
        """As a script that saves faster than it can be copied."""
        (old,) = pair.there.iterdir()
        shutil.rmtree(old)
        save(str(int(old.name) + 1))

    save("1")
    assert pair.pull() == {str(pair.here / "1")}
    rotate([])
    pair.before_reading = rotate
    assert pair.pull(spare=pair.here / "1") == set()
    pair.before_reading = lambda chunks: None
    assert pair.pull(spare=pair.here / "1") == {str(pair.here / "5")}
    assert sorted(path.read_text() for path in pair.here.glob("*/*")) == ["1", "5"]
