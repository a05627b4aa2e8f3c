from hpd.trial import logfile


def test_a_reader_gets_the_head_then_the_tail_at_their_true_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "HEAD", 10)
    monkeypatch.setattr(logfile, "PIECE", 4)
    path, output = str(tmp_path / "log"), bytes(range(41))
    writer = logfile.LogWriter(path)
    for at in range(0, len(output), 7):
        writer.write(output[at : at + 7])
    found, offset = [], 0
    while (piece := logfile.read_log(path, offset, 100))[1]:
        found.append(piece)
        offset = piece[0] + len(piece[1])
    assert found == [(0, output[:10]), (34, output[34:38]), (38, output[38:])]
