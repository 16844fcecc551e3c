"""Choosing among the domains that libfabric offers."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from ctypes import c_void_p
from typing import Any, Self

from btl._core.errors import UnavailableError
from btl._transports.common.fabric import FabricComponent, FabricDevice, FabricState, pointer_value
from btl._transports.ofi import abi
from btl._transports.ofi.device import OfiDevice, device_name, domain_of, needs_known_peers, provider_of

# These only repeat another provider's interfaces, more slowly, and every pool makes `Runtime.alloc` dearer.
_ONLY_BY_NAME = {"sockets", "net", "udp", "ofi_rxd", "ofi_mrail", "sm2", "lnx"}
# Accepting no mode is tried first: shm checks keys only if it may not use virtual addresses.
_REGISTRATION_MODES = (0, abi.FI_MR_LOCAL | abi.FI_MR_VIRT_ADDR | abi.FI_MR_ALLOCATED | abi.FI_MR_PROV_KEY)


def _names(value: str | Iterable[str] | None, option: str) -> list[str] | None:
    if value is None:
        return None
    given = value.split(",") if isinstance(value, str) else value
    names = list(given) if isinstance(given, Iterable) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{option} must be 'a,b' or a list of names, not {value!r:.80}")
    return [name.strip() for name in names]


@contextlib.contextmanager
def _offers() -> Iterator[list[int]]:
    """Give every `fi_info *` for reliable RMA, in the library's order of preference but with IPv6 last."""
    library, offers = abi.LIBRARY.load(), []
    with contextlib.ExitStack() as freeing:
        hints = abi.fi_info.from_address(address := library.fi_dupinfo(None))
        freeing.callback(library.fi_freeinfo, address)
        hints.caps, hints.mode = abi.FI_RMA, abi.FI_CONTEXT | abi.FI_CONTEXT2
        hints.ep_attr.contents.type = abi.FI_EP_RDM
        hints.domain_attr.contents.threading = abi.FI_THREAD_SAFE
        for mode in _REGISTRATION_MODES:
            hints.domain_attr.contents.mr_mode = mode
            first, found = c_void_p(), []
            if not library.fi_getinfo(abi.api_version(library), None, None, 0, address, first):
                freeing.callback(library.fi_freeinfo, first)
                info = first.value
                while info:
                    found.append(info)
                    info = abi.fi_info.from_address(info).next
            offers.append(found)
        # The last answer is the complete one, so it gives the order.
        rank = {name: place for place, name in enumerate(dict.fromkeys(map(provider_of, offers[-1])))}
        yield sorted(
            (info for found in offers for info in found),
            key=lambda info: (
                rank.get(provider_of(info), len(rank)),
                abi.fi_info.from_address(info).addr_format == abi.FI_SOCKADDR_IN6,
            ),
        )


class Ofi(FabricComponent):
    """The transport over libfabric. It has a device for each provider and domain with reliable RMA, such as `tcp/lo`.

    `providers` says which to use, in order of preference, and `FI_PROVIDER` narrows that too. `domains` says which
    interfaces or adapters the network providers use. Each is `"a,b"` or a list.
    """

    def __init__(
        self,
        *,
        providers: str | Iterable[str] | None = None,
        domains: str | Iterable[str] | None = None,
        name: str = "ofi",
    ) -> None:
        super().__init__(name)
        self._providers, self._domains = _names(providers, "providers"), _names(domains, "domains")
        self._adopted: tuple[int, int, int] | None = None

    @classmethod
    def adopt(cls, domain: Any, *, info: Any = None, fabric: Any = None, name: str = "ofi") -> Self:
        """Registers with the caller's `fid_domain *`. All that is given must outlive the runtime.

        `info` is its `fi_info *`. Without that, the traits are unknown and there can be no `Endpoint`. `fabric` is
        its `fid_fabric *`, which lets an `Endpoint` sleep instead of polling.
        """
        address = pointer_value(domain, "fid_domain *")
        if abi.fid.from_address(address).fclass != abi.FI_CLASS_DOMAIN:
            raise ValueError(f"the object at {address:#x} is not a fid_domain")
        component = cls(name=name)
        component._adopted = (
            address,
            0 if info is None else pointer_value(info, "fi_info *"),
            0 if fabric is None else pointer_value(fabric, "fid_fabric *"),
        )
        return component

    def probe(self) -> None:
        abi.LIBRARY.locate()

    def _preference(self, info: int) -> int | None:
        """Rank a domain by the user's choices. A lower number is better, and None means that it is not wanted."""
        provider = provider_of(info)
        layers = provider.split(";")
        if needs_known_peers(info):  # It is listed before the full `efa` fabric, under the same device name.
            return None
        if self._domains and domain_of(info) not in (*self._domains, provider):
            return None
        named = self._providers or os.environ.get("FI_PROVIDER", "").split(",")
        # "verbs" names verbs;ofi_rxm but not verbs;ofi_rxd, while "udp" does name udp;ofi_rxd.
        is_spare_layer = layers[0] not in _ONLY_BY_NAME and not _ONLY_BY_NAME.isdisjoint(layers)
        for place, name in enumerate(named):
            if name == provider or (name == layers[0] and not is_spare_layer):
                return place
        return None if self._providers or not _ONLY_BY_NAME.isdisjoint(layers) else len(named)

    def _open_devices(self) -> Iterator[FabricDevice[FabricState]]:
        if self._adopted:
            domain, info, fabric = self._adopted
            yield OfiDevice(self.name, info, adopted_domain=domain, adopted_fabric=fabric)
            return
        opened: set[str] = set()
        problems: dict[str, str] = {}
        with _offers() as offers:
            places = {info: place for info in offers if (place := self._preference(info)) is not None}
            for info in sorted(places, key=places.__getitem__):
                if (name := device_name(info)) not in opened:
                    try:
                        yield OfiDevice(self.name, info)
                        opened.add(name)
                    except UnavailableError as error:
                        problems[name] = str(error)
            if not opened:
                supported = ", ".join(dict.fromkeys(map(device_name, offers))) or "none"
                requested = "/".join(",".join(names or ["any"]) for names in (self._providers, self._domains))
                raise UnavailableError(
                    ". ".join(problems.values())
                    or f"libfabric has no such domain with reliable RMA: supported {supported}; requested "
                    f"{requested}. Check FI_PROVIDER, and `fi_info -c FI_RMA -t FI_EP_RDM`.",
                    status=errno.ENODEV,
                )
