"""These tests run on a stand-in driver, or with TESTS_USE_GPU=1 (`make test-gpu`) on the machine's real one."""

import os

import pytest

from support import TESTS, compile_c, cuda_headers, run

USES_GPU = bool(os.environ.get("TESTS_USE_GPU"))


def pytest_collection_modifyitems(config, items):
    other = "stand_in_only" if USES_GPU else "real_gpu_only"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


def runner(folder, *flags):
    environment = {"PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))}
    if not USES_GPU:
        flags += (
            "-shared",
            "-fPIC",
            "-O1",
            "-Wall",
            "-Werror",
            "-Wl,-soname,libcuda.so.1",
            "-Wl,-Bsymbolic-functions",
        )
        compile_c(TESTS / "gpu/stand_in_streams.c", folder / "libcuda.so.1", cuda_headers(), *flags)
        environment["LD_LIBRARY_PATH"] = str(folder)

    def with_driver(*command, status=0):
        result = run(command, env=environment, timeout=300)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return with_driver


@pytest.fixture(scope="session")
def with_driver(tmp_path_factory):
    """Runs a command, and requires that it ends with this status."""
    return runner(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def with_old_driver(tmp_path_factory):
    return runner(tmp_path_factory.mktemp("old-driver"), "-DBEFORE_12_5")
