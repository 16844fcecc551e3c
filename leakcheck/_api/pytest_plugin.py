"""The pytest entry point. Without --leakcheck it adds its options and a marker, and hooks into no test."""

import pytest

_FILE_OPTIONS = "leakcheck_baseline", "leakcheck_json", "leakcheck_write_baseline"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("leakcheck")
    group.addoption("--leakcheck", action="store_true", help="fail each test that leaks registered memory")
    group.addoption(
        "--leakcheck-baseline",
        metavar="FILE",
        help="--leakcheck, but only for what is new or has grown since this baseline",
    )
    group.addoption(
        "--leakcheck-json", metavar="FILE", help="--leakcheck, and write all tests' findings as a JSON report"
    )
    group.addoption(
        "--leakcheck-write-baseline",
        metavar="FILE",
        help="--leakcheck, and write all tests' findings as a baseline to commit",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "allow_leaks(max_bytes=None): let this test leak registered memory, up to max_bytes if given",
    )
    if config.getoption("leakcheck") or any(config.getoption(name) is not None for name in _FILE_OPTIONS):
        from leakcheck._api.pytest_hooks import LeakCheckHooks

        config.pluginmanager.register(LeakCheckHooks(config), "leakcheck-gate")
