import pytest

from support import run

pytestmark = pytest.mark.slow


def test_the_guest_has_an_active_adapter():
    assert "PORT_ACTIVE" in run(["ibv_devinfo", "-d", "rxe0"]).stdout
