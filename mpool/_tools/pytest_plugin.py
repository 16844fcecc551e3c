"""The pytest entry point. Unless it is asked to collect scenarios, it adds its options and nothing else."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpool")
    group.addoption("--mpool-scenarios", action="store_true", help="collect .scn files, and replay each")
    group.addoption("--mpool-backend", metavar="NAME", help="the real transport that scenarios pin through")
    parser.addini("mpool_scenarios", "collect .scn files, and replay each", type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("mpool_scenarios") or config.getini("mpool_scenarios"):
        import mpool._tools.scenario.commands.collector as collector

        config.pluginmanager.register(collector, "mpool-scenarios")
