import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpd.trial.shim.printed_metrics import LONGEST_LINE, PrintedMetrics


def read(*chunks, wanted=()):
    reader = PrintedMetrics(wanted)
    lines = [line for chunk in (*chunks, b"\n") for line in reader.feed(chunk)]
    return [{x.name: x.value for x in line.readings} for line in lines if line.readings]


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("loss=0.31", {"loss": 0.31}),
        ("step=4 loss=0.31", {"step": 4, "loss": 0.31}),
        ("loss: 0.31.", {"loss": 0.31}),
        ("Epoch 3, val/loss = -1.5E-3, acc: 91%", {"val/loss": -0.0015, "acc": 91}),
        ("a=1,b=.5;c=+2.", {"a": 1, "b": 0.5, "c": 2}),
        ("ppl: 1,234.5", {"ppl": 1234.5}),
        ("loss=inf", {"loss": math.inf}),
        ("2026-01-02 10:11:12,345 INFO:root:loss=2", {"loss": 2}),
        ('{"loss": 1, "eval": {"f1": 0.5}, "ok": true}', {"loss": 1, "eval.f1": 0.5}),
        ("{'eval_loss': '0.25', 'epoch': 1.0}", {"eval_loss": 0.25, "epoch": 1}),
        ("loss=tensor(0.5000, grad_fn=<Mean>) x=np.float32(2.0)", {"loss": 0.5, "x": 2}),
        ("\x1b[32mloss\x1b[0m=\x1b[1m3\x1b[0m\r", {"loss": 3}),
        (" 5%|#  | 3/60 [00:01<00:20, 2.8it/s, loss=9]loss=1", {"loss": 1}),
        ("précision=0.5", {"précision": 0.5}),
    ],
)
def test_lines_as_people_print_them(line, values):
    assert read(line.encode()) == [values]


@pytest.mark.parametrize(
    "line",
    [
        b"at: 10:11:12 on: 2026-01-02 version=1.2.3 batch: 3/60",
        b"loss=0,31 sizes=128,256 device='cuda:0'",
        b"mask=" + b"01" * 30_000 + b"b",
        b"[runner.py:214:fetch] [Group.cpp:9]",
        b"level: info, name=nanny, id=12ab",
        b"100%|###| 60/60 [00:20<00:00, 2.8it/s, loss=9]",
        b"\xff\xfe loss=1",
        b"\0 loss=1",
    ],
    ids=lambda line: line[:20],
)
def test_what_only_looks_like_a_metric_is_passed_over(line):
    assert read(line) == []


def test_a_wanted_name_may_hold_spaces():
    assert read(b"val loss (ema): 2", wanted=["val loss (ema)"]) == [{"val loss (ema)": 2}]


def test_nan_is_read():
    assert [math.isnan(x["loss"]) for x in read(b'loss=NaN\n{"loss": NaN}')] == [True, True]


def test_the_end_of_an_overlong_line_is_not_taken_for_a_line():
    assert read(b"x" * (LONGEST_LINE + 1), b"loss=1\nloss=2") == [{"loss": 2}]


@given(st.lists(st.sampled_from([b"loss=", b"1", b".5", b"\n", b"\r", b" ", b"{"]) | st.binary()))
def test_any_output_reads_the_same_however_it_is_split(chunks):
    assert repr(read(*chunks)) == repr(read(b"".join(chunks)))
