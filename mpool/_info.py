"""`mpool info`: the transports, devices and pools of this machine, its limits, and the settings."""

import argparse
import resource
import warnings
from collections.abc import Iterator

import btl
from mpool._gate import describe
from mpool._monitor import why_unavailable
from mpool._pool import Pool
from mpool._runtime import Runtime
from mpool._settings import SETTINGS, memlock_limit, read_settings
from mpool._sizes import counted, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("transports", nargs="?", help="which to show, as 'a,b' or '^a,b' (default: all)")


def _describe_pool(pool: Pool) -> Iterator[str]:
    device = pool.device
    yield f"    pool {pool.name}: {pool.state}, {counted(device.active_ports, 'active port')}"
    traits = [
        f"{'+'.join(device.memory)} memory",
        f"access {device.access.name}",
        f"alignment {format_size(device.alignment)}",
        f"threading {device.threading}",
        "regions may overlap" if device.overlap else "no overlap",
    ]
    if device.max_region_bytes:
        traits.append(f"at most {format_size(device.max_region_bytes)} a region")
    if device.max_regions:
        traits.append(f"at most {counted(device.max_regions, 'region')}")
    if not device.keep_idle:
        traits.append("keeps no idle regions")
    yield f"      {', '.join(traits)}"


def _describe_transport(transport: str | btl.Component) -> Iterator[str]:
    name = transport if isinstance(transport, str) else transport.name
    try:
        with warnings.catch_warnings(action="ignore"), Runtime([transport], pool_reserve_bytes=0) as runtime:
            pools = list(runtime.pools.values())
            is_usable = any(pool.state == "owned" for pool in pools)
            lines = [line for pool in pools for line in _describe_pool(pool)]
    except Exception as error:
        yield f"  {name}: unavailable: {describe(error)}"
    else:
        yield f"  {name}: {'available' if is_usable else 'unavailable: no device has an active port'}"
        yield from lines


def _describe_limits() -> Iterator[str]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield "  memlock limit: unlimited"
    elif memlock_limit() is None:
        yield f"  memlock limit: {format_size(limit)}, which does not apply (this process has CAP_IPC_LOCK)"
    else:
        yield f"  memlock limit: {format_size(limit)} (raise it with `ulimit -l`)"
    problem = why_unavailable()
    yield f"  monitor: {f'unavailable: {problem}' if problem else 'available (userfaultfd)'}"


def run(arguments: argparse.Namespace) -> int:
    settings = vars(read_settings({}))
    print("Transports")
    for transport in btl.names() if arguments.transports is None else btl.select(arguments.transports):
        print(*_describe_transport(transport), sep="\n")
    print("", "Limits", *_describe_limits(), sep="\n")
    print("\nSettings (an argument of Runtime, or MPOOL_<NAME> in the environment)")
    for name, setting in SETTINGS.items():
        value = settings[name]
        shown = format_size(value) if name.endswith("_bytes") and isinstance(value, int) else str(value)
        print(f"  {name:<19}{shown:<10}{setting.help}")
    return 0
