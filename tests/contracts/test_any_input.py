"""Whatever arrives gives a result or a clear error."""

import contextlib
import io

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpd.protocol import framing, wire_structs
from hpd.protocol.messages import Answer, Envelope, Request, Submit
from hpd.protocol.spec import FloatRange, Parameter, StudySpec, Submitter
from hpd.protocol.wire_structs import Entry
from hpd.trial import codec, wire
from hpd.trial.shim.validation import GARBLED, validate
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


#: What a shim takes from a trial and writes in its journal, with a sound value for each field.
SENT = [
    wire.Report(3, {"loss": 0.5}, wire.Origin(60, "val"), 1.5, "s"),
    wire.Summary({"loss": "min", "f1": 0.5}, wire.Origin(), "restored", True),
    wire.Checkpoint("/a", 1, 2, True, True, "/b", "/c", ["d"], wire.Origin()),
    wire.Searching(1, 2, [{"name": "f1", "goal": "maximize"}], runs="forked", cpus=0.5),
    wire.Wanted(1, None, [2]),
    wire.Chosen({"net": {"depth": 2, "kind": None}}),
    wire.Concluded("pruned", [0.5], "why", True),
    wire.InPlace(1, 2.5, wire.Chosen({"x": 1}), wire.Report(1, {}), wire.Concluded("failed")),
    wire.Fault("setup", "why"),
    wire.Pausing(3, True),
    wire.Note("topic", "text"),
    wire.Stage("resumable"),
    wire.Usage(torch=1),
]
each_sent = pytest.mark.parametrize("message", SENT, ids=lambda x: type(x).__name__)


def as_the_daemon_reads(message):
    return framing.decode(codec.pack(message), Entry)


@each_sent
def test_a_sound_message_reaches_the_daemon_unchanged(message):
    entry = as_the_daemon_reads(validate(codec.unpack(codec.pack(message))))
    assert type(entry) is getattr(wire_structs, type(message).__name__)
    assert entry == as_the_daemon_reads(message)


@each_sent
@settings(max_examples=40)
@given(st.data())
def test_whatever_a_trial_sends_is_refused_or_leaves_its_journal_readable(message, data):
    received = codec.unpack(codec.pack(message))
    name = data.draw(st.sampled_from(list(message.fields)))
    received.pop(name, None)
    pair = st.lists(odd, min_size=2, max_size=2)
    received |= data.draw(st.dictionaries(st.just(name), anything | pair))
    try:
        rebuilt = validate(received)
    except GARBLED:
        return
    assert type(as_the_daemon_reads(rebuilt)).__name__ == type(message).__name__


def test_a_shim_passes_over_a_kind_of_message_that_it_does_not_know():
    assert validate({"type": "from a later release"}) is None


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
