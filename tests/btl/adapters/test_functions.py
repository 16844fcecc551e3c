import enum

import pytest

import btl
from support import PAGE

REQUEST = btl.Request(PAGE, PAGE, btl.Access.ALL)


def test_functions_are_called_only_while_open():
    calls = []
    component = btl.from_functions(
        "mine", lambda r: r.nbytes, calls.append, close=lambda: calls.append("close")
    )
    for _ in range(2):
        (device,) = component.open()
        device.deregister(device.register(REQUEST))
        component.close()
        component.close()
        with pytest.raises(btl.TransportError, match="mine:0 is closed"):
            device.register(REQUEST)
    component.open()
    component.after_fork()
    component.close()
    assert calls == [PAGE, "close"] * 2


@pytest.mark.parametrize("name", ["", "a:b", "a,b", "^a", "a b", None])
def test_an_ambiguous_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        btl.from_functions(name, print, print)


class CudaError(enum.Enum):
    SUCCESS, OUT_OF_MEMORY = 0, 2


@pytest.mark.parametrize(
    ("returned", "kind", "status"),
    [
        (-7, btl.TransportError, -7),
        (2, btl.ExhaustedError, 2),
        ((CudaError.OUT_OF_MEMORY,), btl.ExhaustedError, 2),
        (None, btl.TransportError, None),
        (False, btl.TransportError, None),
    ],
)
def test_a_status_is_raised_as_returned(returned, kind, status):
    (device,) = btl.from_status_functions(
        "cuda", lambda *_: returned, lambda _: returned, exhausted=[2]
    ).open()
    for call, argument in (device.register, REQUEST), (device.deregister, PAGE):
        with pytest.raises(btl.TransportError) as caught:
            call(argument)
        assert (caught.type, caught.value.status) == (kind, status)


@pytest.mark.parametrize("success", [0, (CudaError.SUCCESS,)])
def test_status_functions_get_addresses_and_never_overlap(success):
    calls = []

    def record(*arguments):
        calls.append(arguments)
        return success

    (device,) = btl.from_status_functions("cuda", record, record).open()
    device.deregister(device.register(REQUEST))
    assert calls == [(PAGE, PAGE), (PAGE,)]
    assert not device.overlap
    with pytest.raises(ValueError, match="overlap"):
        btl.from_status_functions("cuda", record, record, overlap=True)
