"""The pytest entry point. Without --leakcheck it adds an option and a marker, and hooks into no test."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("leakcheck").addoption(
        "--leakcheck", action="store_true", help="fail each test that leaks registered memory"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "allow_leaks(max_bytes=None): let this test leak registered memory, up to max_bytes if given",
    )
    if config.getoption("leakcheck"):
        from leakcheck._api.pytest_hooks import LeakCheckHooks

        config.pluginmanager.register(LeakCheckHooks(config), "leakcheck-gate")
