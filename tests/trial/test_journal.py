from hpd.trial import codec, wire
from hpd.trial.shim import journal


def test_merged_reports_keep_their_order_and_none_is_doubled(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BURST", 0)
    book = journal.Journal(str(tmp_path / "j"), ["loss"])
    for step, name in [(1, "loss"), (2, "eval"), (3, "loss"), (900, "loss")]:
        book.report(wire.Report(step, {name: 1.0}))
    book.flush(everything=True)
    entries = map(codec.unpack, codec.Unframer().feed((tmp_path / "j").read_bytes()))
    assert [entry["step"] for entry in entries if entry["type"] == "report"] == [1, 2, 900]
