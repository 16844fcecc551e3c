import pytest

from support import TESTS, compile_c


@pytest.fixture(scope="session")
def hooked_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("native") / "hooked.so"
    return compile_c(TESTS / "mpool/freshness/hooked.c", output, "-shared", "-fPIC")


@pytest.fixture
def hooked(hooked_library, monkeypatch):
    """Lets child programs import `replacing`."""
    monkeypatch.setenv("HOOKED_LIBRARY", str(hooked_library))
