import pytest
from hypothesis import given
from hypothesis import strategies as st

import btl
from btl._transports.ofi.window import Peer, Span, target_of

SPANS = (Span(100, 10, 1), Span(0, 20, 2), Span(5000, 5, 3))
WINDOW = btl.Window(Peer("tcp;ofi_rxm", bytes(range(16)), 1234), btl.Access.ALL, SPANS)


def places(window):
    return [(span.key, span.address + at) for span in target_of(window).spans for at in range(span.nbytes)]


@given(st.integers(0, 34), st.integers(1, 35))
def test_a_slice_names_the_same_bytes_after_travelling(start, length):
    stop = min(start + length, 35)
    part = btl.Window.from_bytes(bytes(WINDOW[start:stop]))
    assert part == WINDOW[start:stop] and part.nbytes == stop - start
    assert places(part) == places(WINDOW)[start:stop]


@pytest.mark.parametrize(
    "part", [slice(0, 36), slice(35, None), slice(-1, None), slice(3, 3), slice(0, 4, 2), 3]
)
def test_a_slice_is_never_clipped(part):
    with pytest.raises((ValueError, TypeError), match="window"):
        WINDOW[part]


def test_every_truncation_is_refused():
    data = bytes(WINDOW)
    for damaged in [*(data[:size] for size in range(len(data))), data + b"\0"]:
        with pytest.raises(ValueError, match="window"):
            btl.Window.from_bytes(damaged)


@given(st.integers(0, len(bytes(WINDOW)) - 1), st.binary(min_size=1, max_size=8))
def test_damage_is_refused_or_gives_a_sound_window(at, junk):
    data = bytearray(bytes(WINDOW))
    data[at : at + len(junk)] = junk
    try:
        window = btl.Window.from_bytes(data)
    except ValueError as error:
        assert "window" in str(error)
    else:
        assert bytes(window[:]) == data and repr(window).isprintable()
