"""Whatever arrives gives a result or a clear error."""

import contextlib
import io
import os

import msgspec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpd.protocol import framing
from hpd.protocol.attempts import Entry, Retract
from hpd.protocol.messages import Answer, Envelope, Request, Submit
from hpd.protocol.spec import FloatRange, Parameter, StudySpec, Submitter
from hpd.trial import codec
from hpd.trial.shim.journal import Journal
from hpd.trial.shim.reports import Reports
from hpd.trial.shim.supervisor import GARBLED
from tests.support.reading import entries_of

SPEC = StudySpec("s", ["true"], parameters=[Parameter(("x",), FloatRange(0, 1))])
SOUND = msgspec.msgpack.encode(Submit(SPEC, Submitter("/", {b"A": b"b"}, 0)))
edits = st.lists(st.tuples(st.integers(0, len(SOUND)), st.binary(max_size=3)), max_size=3)
odd = st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
anything = st.recursive(odd, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=4)


def edited(changes):
    data = SOUND
    for at, new in changes:
        data = data[:at] + new + data[at + 1 :]
    return data


bodies = st.binary() | edits.map(edited) | st.integers(1, 10**5).map(lambda n: b"\x91" * n)


@settings(max_examples=400)
@given(bodies.map(codec.frame) | st.binary())
def test_the_frame_decoder_gives_a_message_or_a_value_error(data):
    for kind in (Envelope, Request, Answer, Entry):
        with contextlib.suppress(ValueError, EOFError):
            assert isinstance(framing.read(io.BytesIO(data), kind), msgspec.Struct)


@settings(max_examples=400)
@given(bodies.map(codec.frame) | st.binary())
def test_the_trials_codec_gives_a_value_or_a_value_error(data):
    with contextlib.suppress(ValueError):
        for body in codec.Unframer().feed(data):
            value = codec.unpack(body)
            assert repr(codec.unpack(codec.pack(value))) == repr(value)


messages = st.fixed_dictionaries(
    {"type": st.sampled_from(["report", "summary", "checkpoint", "note", "usage", "stage", "exit"])}
    | dict.fromkeys(["step", "path", "topic", "text", "torch", "name"], odd)
    | dict.fromkeys(["progress", "by_trainer", "is_restored"], odd)
    | dict.fromkeys(["values", "picks"], st.dictionaries(odd, odd, max_size=2) | anything)
    | {"origin": st.lists(odd, min_size=2, max_size=2) | anything}
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.lists(messages, max_size=3))
def test_whatever_a_trial_sends_leaves_its_journal_readable(tmp_path, sent):
    path = tmp_path / "journal"
    path.unlink(missing_ok=True)
    journal = Journal(str(path), ["loss"])
    reports = Reports(journal, ["loss"])
    for message in sent:
        with contextlib.suppress(*GARBLED):
            reports.take(message) or journal.take(message)
    journal.add("retract", name="the last")
    assert journal.flush(everything=True)
    os.close(journal.fd)
    entries = [framing.decode(x, Entry) for x in codec.Unframer().feed(path.read_bytes())]
    assert Retract("the last") in entries


PIECES = [*'=:"{}[],.-e1 \r\né', "loss", "step", "9999", "nan", "inf", "tensor(", "\x1b[", "/"]
PIECES += ["fold ", "best ", "val ", "mean ", "(", "->", "k"]


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 1, 1, 2, 5000])), max_size=12)
)
def test_the_printed_metric_reader_gives_only_named_numbers(runs):
    line = "".join(piece * times for piece, times in runs).encode()
    for entry in entries_of([line], "loss"):
        for name, value in getattr(entry, "values", {}).items():
            assert (type(name), type(value)) == (str, float)
