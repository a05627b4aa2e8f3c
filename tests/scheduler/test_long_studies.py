"""An event costs the same however long its study is. Work is counted, and not timed."""

import contextlib
import sys

import pytest

from benchmarks.long_studies import KINDS, LongStudy
from hpd.protocol.home import Home
from hpd.store.database import Database


def work_of(study, db):
    """Python's calls, SQLite's steps, and the bytes of SQL with its values, for 40 attempts."""
    counts = [0, 0, 0]

    def add(at, amount):
        counts[at] += amount

    db._db.set_progress_handler(lambda: add(1, 1), 1)
    db._db.set_trace_callback(lambda statement: add(2, len(statement)))
    sys.setprofile(lambda frame, *_: add(0, "/hpd/" in frame.f_code.co_filename))
    try:
        study.run_attempts(40)
    finally:
        sys.setprofile(None)
        db._db.set_progress_handler(None, 1)
        db._db.set_trace_callback(None)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_late_attempts_take_no_more_work_than_early_ones(tmp_path, kind):
    with contextlib.closing(Database(Home(str(tmp_path)))) as db:
        db._db.execute("PRAGMA synchronous = OFF")
        study = LongStudy(kind, db)
        study.run_attempts(20)
        early = work_of(study, db)
        study.run_attempts(800)
        late = work_of(study, db)
    assert all(0 < after < 1.1 * before for before, after in zip(early, late, strict=True))
