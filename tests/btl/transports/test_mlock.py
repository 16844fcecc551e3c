import errno
import itertools
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import btl
from btl._core.registry import make
from btl._spi import resume_deregister_of
from btl._transports.mlock.page_counts import PageCounts
from interrupting import interrupted
from support import PAGE, status_bytes


@pytest.fixture
def locked():
    start = status_bytes("VmLck")
    return lambda: (status_bytes("VmLck") - start) // PAGE


@pytest.fixture
def device(locked):
    component = make("mlock")
    yield component.open()[0]
    component.close()
    assert locked() == 0


def test_the_kernel_locks_exactly_the_union_across_devices(device, pages, locked):
    (other,) = make("mlock").open()
    chance, held = random.Random(1), []
    for _ in range(600):
        if held and chance.random() < len(held) / 12:
            owner, key, _ = held.pop(chance.randrange(len(held)))
            owner.deregister(key)
        else:
            owner, first, count = chance.choice([device, other]), chance.randrange(44), chance.randint(1, 20)
            held.append((owner, owner.register(pages.request(first, count)), range(first, first + count)))
        assert locked() == len({page for *_, covered in held for page in covered})
    other.close()


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 70)), max_size=12), st.randoms())
def test_page_counts_agree_with_sets(spans, chance):
    counts, ranges = PageCounts(), {n: (first, first + count) for n, (first, count) in enumerate(spans)}
    for handle, span in ranges.items():
        counts.add(handle, span)
    for handle in chance.sample(list(ranges), len(ranges)):
        span = ranges.pop(handle)
        expected = sorted(set(range(*span)).difference(*(range(*other) for other in ranges.values())))
        for _ in range(chance.randint(1, 2)):
            assert [page for gap in counts.remove(handle, span) for page in range(*gap)] == expected


def test_counting_is_linear_in_nested_regions_however_large():
    def steps(regions):
        counts, events = PageCounts(), []
        spans = list(enumerate((n << 20, (1 << 40) - (n << 20)) for n in range(regions)))
        sys.setprofile(lambda *_: events.append(None))
        try:
            for change in counts.add, counts.remove:
                for handle, span in spans:
                    change(handle, span)
        finally:
            sys.setprofile(None)
        return len(events)

    assert steps(400) < 5 * steps(100)


def test_pages_behind_holes_are_unlocked(device, pages, locked):
    key = device.register(pages.request(0, 20))
    for page in 0, 7, 8, 18:
        pages.unmap(page)
    assert locked() == 16
    device.deregister(key)
    assert locked() == 0


def test_new_pages_at_a_counted_address_are_locked(device, pages, locked):
    stale = device.register(pages.request(0, 4))
    pages.remap(0, 4)
    device.register(pages.request(0, 4))
    device.deregister(stale)
    assert locked() == 4


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda pages: pages.unmap(5), "not mapped"), (lambda pages: pages.protect(5, 0), "PROT_NONE")],
)
def test_a_bad_range_is_no_exhaustion_and_leaves_only_others_locks(device, pages, locked, spoil, message):
    device.register(pages.request(1, 2))
    spoil(pages)
    with pytest.raises(btl.TransportError, match=message) as caught:
        device.register(pages.request(0, 8))
    assert (caught.type, caught.value.status) == (btl.TransportError, errno.EFAULT)
    assert locked() == 2


def test_a_second_deregister_is_refused(device, pages, locked):
    key, _ = device.register(pages.request()), device.register(pages.request())
    device.deregister(key)
    with pytest.raises(btl.TransportError, match="not registered"):
        device.deregister(key)
    assert locked() == 1


def test_an_interrupted_deregister_can_be_finished(device, pages, locked):
    neighbour = device.register(pages.request(2, 2))
    for point in itertools.count():
        key = device.register(pages.request(0, 6))
        was_reached = interrupted(point, lambda key=key: device.deregister(key))
        resume_deregister_of(device)(key)
        assert locked() == 2, point
        if not was_reached:
            break
    device.deregister(neighbour)
    assert point > 5


def test_pages_that_a_nested_call_adds_early_in_a_removal_are_not_given_as_free():
    counts, nested = PageCounts(), [3]
    counts.add(1, (0, 4))

    def add_once(frame, event, argument):
        if event == "c_return" and argument.__name__ == "pop" and nested:
            counts.add(nested.pop(), (0, 4))

    sys.setprofile(add_once)
    try:
        free = counts.remove(1, (0, 4))
    finally:
        sys.setprofile(None)
    assert (free, nested) == ([], [])
