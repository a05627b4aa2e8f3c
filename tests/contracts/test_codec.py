"""The trials' own codec agrees with msgspec."""

import contextlib
import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpd.protocol import framing
from hpd.protocol.wire_structs import Entry
from hpd.trial import codec

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
)
values = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(st.text() | st.binary(), x))


@given(values)
def test_each_reads_what_the_other_writes(value):
    assert repr(codec.unpack(msgspec.msgpack.encode(value))) == repr(value)
    assert repr(msgspec.msgpack.decode(codec.pack(value))) == repr(value)


@pytest.mark.parametrize("size", [15, 16, 31, 32, 255, 256, 65535, 65536])
def test_every_length_form_is_read(size):
    value = ["x" * size, b"x" * size, [0] * size, dict.fromkeys(range(size))]
    assert codec.unpack(msgspec.msgpack.encode(value)) == value


def test_nan_and_broken_text_get_through():
    nan, text = msgspec.msgpack.decode(codec.pack([math.nan, "caf\udce9"]))
    assert math.isnan(nan)
    assert text == "caf\\udce9"


@given(st.binary())
def test_any_bytes_give_a_value_or_a_value_error(data):
    with contextlib.suppress(ValueError):
        assert codec.pack(codec.unpack(data))
    with contextlib.suppress(ValueError):
        assert isinstance(framing.decode(data, Entry), msgspec.Struct)


@given(st.lists(st.binary()), st.integers(1, 20))
def test_frames_survive_any_splitting(bodies, size):
    stream, unframer = b"".join(map(codec.frame, bodies)), codec.Unframer()
    pieces = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [body for piece in pieces for body in unframer.feed(piece)] == bodies


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(ValueError, match="over the limit"):
        codec.Unframer().feed(codec.HEADER.pack(codec.MAX_FRAME + 1))
