"""`mpool info`: the transports, devices and pools of this machine, its limits, and the settings."""

import argparse
import resource
import warnings
from collections.abc import Iterator

import btl
from btl._spi import RULES, component_rejections, device_rejections, keeps_idle_for_owners, offered_by, show
from leakcheck._spi import InputError, counted, format_size, parse_size, printable
from mpool._api.pool import Pool
from mpool._api.runtime import Runtime
from mpool._base.libc import memlock_limit
from mpool._base.settings import SETTINGS, read_settings
from mpool._freshness import userfaultfd
from mpool._freshness.hooks import hooks_monitor
from mpool._freshness.monitors import WITH_HOOKS
from mpool._transport.failures import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("transports", nargs="?", help="which to show, as 'a,b' or '^a,b' (default: all)")
    hints = parser.add_argument_group(
        "hints", "What a device must offer. If none does, the exit status is 1."
    )
    for name, rule in RULES.items():
        hints.add_argument(_option(name), dest=name, help=rule.help)


def _option(hint: str) -> str:
    return "--" + hint.replace("_", "-")


def _read_hints(arguments: argparse.Namespace) -> btl.Hints:
    given = {}
    for name, rule in RULES.items():
        if (text := getattr(arguments, name)) is not None:
            try:
                given[name] = rule.read(parse_size(text) if rule.is_number else text)
            except ValueError as problem:
                raise InputError(f"{_option(name)}: {problem}") from None
    return btl.Hints(**given)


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
    if device.by_address:
        traits.append("finds regions by address (by_address)")
    if not device.keep_idle:
        traits.append(
            "keeps no idle regions" + " without hooks or cache='owner'" * keeps_idle_for_owners(device)
        )
    yield f"      {', '.join(traits)}"


def _describe_offer(component: btl.Component, device: btl.Device) -> Iterator[str]:
    if device.capabilities:
        offered = offered_by(component, device)
        shown = ("capabilities", "addressing", "modes", "progress", "transfer_bytes")
        yield "      " + "; ".join(f"{name} {show(offered[name])}" for name in shown if offered[name])


def _describe_transport(transport: str | btl.Component, hints: btl.Hints) -> tuple[list[str], bool]:
    """Returns the lines that describe a transport, and whether any of its devices matches the hints."""
    name = transport if isinstance(transport, str) else transport.name
    lines, matches = [], False
    try:
        component = btl.find(transport) if isinstance(transport, str) else transport
        component.probe()
        if rejections := component_rejections(hints, component):
            return [f"  {name}: rejected: {reason}" for reason in rejections], False
        with warnings.catch_warnings(action="ignore"), Runtime([component], pool_reserve_bytes=0) as runtime:
            pools = list(runtime.pools.values())
            is_usable = any(pool.state == "owned" for pool in pools)
            for pool in pools:
                rejections = device_rejections(hints, component, pool.device)
                lines += [*_describe_pool(pool), *_describe_offer(component, pool.device)]
                lines += [f"      rejected: {reason}" for reason in rejections]
                matches |= is_usable and not rejections
    except Exception as error:
        reason = describe(error).removeprefix(f"{name} is unavailable: ")  # The line says that already.
        return [f"  {name}: unavailable: {reason}"], False
    state = "available" if is_usable else "unavailable: no device has an active port"
    return [f"  {name}: {state}{', but no device matches' * (is_usable and not matches)}", *lines], matches


def _describe_limits() -> Iterator[str]:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield "  memlock limit: unlimited"
    elif memlock_limit() is None:
        yield f"  memlock limit: {format_size(limit)}, which does not apply (this process has CAP_IPC_LOCK)"
    else:
        yield f"  memlock limit: {format_size(limit)} (raise it with `ulimit -l`)"


def _describe_monitors(choice: str) -> Iterator[str]:
    no_hooks = hooks_monitor().install() if choice in WITH_HOOKS else f"monitor={choice!r} patches nothing"
    if no_hooks:
        yield f"  hooks: unavailable: {no_hooks.removeprefix('hooks: ')}"
    else:
        yield "  hooks: available (libc and the dynamic loader were patched here, and the patches passed their test)"
    if blocked := userfaultfd.why_unavailable():
        yield f"  userfaultfd: unavailable: {blocked.removeprefix('userfaultfd: ')}"
    else:
        yield "  userfaultfd: available"
    if no_hooks and blocked:
        yield "  monitor: unavailable, so idle regions are not kept, except with cache='owner'"
    else:
        yield "  monitor: available"


def run(arguments: argparse.Namespace) -> int:
    settings = vars(read_settings({}))
    hints, has_match = _read_hints(arguments), False
    try:
        transports = btl.names() if arguments.transports is None else btl.select(arguments.transports)
    except (ValueError, btl.UnavailableError) as problem:
        raise InputError(str(problem)) from None
    print("Transports")
    for transport in transports:
        lines, matches = _describe_transport(transport, hints)
        print(*map(printable, lines), sep="\n")
        has_match |= matches
    print("", "Limits", *_describe_limits(), *_describe_monitors(settings["monitor"]), sep="\n")
    print("\nSettings (an argument of Runtime, or MPOOL_<NAME> in the environment)")
    for name, setting in SETTINGS.items():
        value = settings[name]
        shown = format_size(value) if name.endswith("_bytes") and isinstance(value, int) else str(value)
        print(f"  {name:<22}{shown:<10}{setting.help}")
    return 0 if has_match or hints == btl.Hints() else 1
