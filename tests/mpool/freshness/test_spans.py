"""The one measure of a strided array agrees with a list of its elements."""

import itertools
import random

import pytest

import mpool
from mpool._freshness.foreign import span_of


@pytest.fixture(autouse=True)
def kernels():
    mpool.Runtime([]).finalize()


def test_random_shapes_and_strides():
    rng, dense = random.Random(1), 0
    for _ in range(5000):
        shape = [rng.choice((0, 1, 2, 2, 2, 3, 3)) for _ in range(rng.randrange(4))]
        strides = [4 * rng.choice((0, 1, 1, 2, 2, 3, 4, 6)) * rng.choice((1, 1, -1)) for _ in shape]
        indices = itertools.product(*map(range, shape))
        places = [sum(i * stride for i, stride in zip(index, strides, strict=True)) for index in indices]
        low, high = min(places, default=0), max(places, default=-4) + 4
        span = span_of(shape, strides, 4)
        assert (span.offset, span.nbytes) == (low, high - low), (shape, strides)
        assert span.is_dense == (sorted(places) == list(range(low, high, 4))), (shape, strides)
        assert span.is_in_order == (places == list(range(0, high - low, 4))), (shape, strides)
        assert span_of(shape, None, 4).nbytes == 4 * len(places)
        dense += span.is_dense and not span.is_in_order
    assert dense > 100


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((1 << 32, 1 << 32), None),
        ((3,), (-1 << 63,)),
        ((2,) * 8, (1 << 60,) * 8),
        ((-1,), None),
        ((2, 2), (8,)),
    ],
)
def test_what_no_array_can_be_is_refused(shape, strides):
    with pytest.raises(ValueError, match="shape"):
        span_of(shape, strides, 1)
