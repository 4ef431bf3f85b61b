"""The network interface over which gloo reaches the other nodes.

Left to itself gloo takes the address of the host's name, which on Debian and in most containers is a loopback address.
"""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"
_NONE = "none"


def choose_gloo_interface(store: dist.Store, rank: int, size: int, rendezvous: str | None) -> None:
    """Call this on all ranks before any makes a gloo group. `rendezvous` is the host that holds `store`.

    The choice stays in the environment, where every later group looks for it. On one machine there is none to make.
    """
    store = dist.PrefixStore("lightning_mixedprec/address", store)
    own = _address_towards(rendezvous)
    store.set(str(rank), own or _NONE)
    if os.environ.get(_VARIABLE):
        return
    if own is None:
        # The rendezvous' own node often knows it by a loopback address. Then the way to another node tells.
        others = (store.get(str(other)).decode() for other in reversed(range(size)))
        own = _address_towards(next((address for address in others if address != _NONE), None))
    if own is None and rendezvous is not None:
        return
    interfaces = _interfaces()
    told = _named_for_nccl(os.environ.get("NCCL_SOCKET_IFNAME", ""), list(interfaces))
    reaching = [name for name, addresses in interfaces.items() if own in addresses]
    if chosen := [name for name in reaching if name in told] or told or reaching:
        os.environ[_VARIABLE] = chosen[0]


def _address_towards(host: str | None) -> str | None:
    """This machine's address on its route to `host`, unless that is loopback. Nothing is sent."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return own
    return None


def _interfaces() -> dict[str, list[str]]:
    """Those that are up and can reach another machine, with their addresses."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = {
        name: [
            entry.address.partition("%")[0]
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(entry.address).is_loopback
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses and name in up}


def _named_for_nccl(setting: str, names: list[str]) -> list[str]:
    """NCCL takes prefixes, such as "eth,ib". After "=" they are whole names, and after "^" it takes all others."""
    excluding, exact = setting.startswith("^"), setting.lstrip("^").startswith("=")
    patterns = tuple(filter(None, (pattern.strip() for pattern in setting.lstrip("^=").split(","))))
    return [name for name in names if (name in patterns if exact else name.startswith(patterns)) != excluding]
