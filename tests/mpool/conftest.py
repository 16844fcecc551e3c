import sys

import pytest

import btl
import mpool
from memory import libc, map_pages, simulated
from mpool._freshness.userfaultfd import why_unavailable
from support import PAGE, TESTS, compile_c, run, run_python


@pytest.fixture
def start():
    """Starts runtimes. Afterwards each simulated transport must have balanced books and no violation."""
    started = []

    def start(*transports, **settings):
        runtime = mpool.Runtime(list(transports), **{"report": None, "max_idle_bytes": None, **settings})
        started.append((runtime, transports))
        return runtime

    yield start
    reports = [runtime.finalize() for runtime, _ in started]
    has_failed = any(error.kind == "teardown-failure" for report in reports for error in report.errors)
    for component in (each for _, transports in started for each in transports):
        if isinstance(component, btl.Simulated):
            assert component.violations == []
            assert has_failed or (component.registers == component.deregisters and not component.loaded)


@pytest.fixture
def sim():
    return simulated()


@pytest.fixture
def monitor():
    if reason := why_unavailable():
        pytest.skip(reason)


@pytest.fixture
def uring():
    try:
        mpool.Runtime("uring").finalize()
    except btl.UnavailableError as error:
        pytest.skip(str(error))
    return "uring"


@pytest.fixture
def pages():
    mapped = []

    def pages(count):
        mapped.append((map_pages(count), count * PAGE))
        return mapped[-1][0]

    yield pages
    for mapping in mapped:
        libc.munmap(*mapping)


@pytest.fixture(scope="session")
def openib(tmp_path_factory):
    output = tmp_path_factory.mktemp("native") / "libopenib.so"
    return compile_c(TESTS / "btl/native/openib.c", output, "-shared", "-fPIC")


@pytest.fixture
def child():
    """Runs a program that may hang or crash, and requires that it does neither."""

    def child(source, *arguments, **options):
        result = run_python(source, *arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return child


@pytest.fixture
def program():
    """Like `child`, for a file in programs/, which is named without its suffix."""

    def program(name, *arguments, **options):
        result = run([sys.executable, TESTS / f"mpool/programs/{name}.py", *arguments], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    return program
