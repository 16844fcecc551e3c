import sys
from pathlib import Path

import pytest

import btl
from driven import Driven
from support import TESTS, compile_c


def _need(transport):
    try:
        btl.find(transport).probe()
    except btl.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def libfabric():
    _need("ofi")


@pytest.fixture(scope="session")
def libucp():
    _need("ucx")


@pytest.fixture(scope="module")
def here(libfabric):
    """Shared by a module's tests, because loading libfabric is slow."""
    with Driven() as process:
        yield process


@pytest.fixture(scope="module")
def there(libfabric):
    with Driven() as process:
        yield process


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    """The environment in which the verbs transport loads adapter.c."""
    output = tmp_path_factory.mktemp("adapter") / "adapter.so"
    compile_c(TESTS / "btl/transports/adapter.c", output, "-shared", "-fPIC", "-Werror")
    return {"BTL_VERBS_LIBRARY": str(output)}


@pytest.fixture(scope="session")
def newest_libfabric():
    """The path of conda-forge's build, which .ci/run installs apart from the system's."""
    if not (library := Path(sys.prefix, "libfabric/lib/libfabric.so.1")).exists():
        pytest.skip("conda-forge's libfabric is not installed")
    return str(library)
