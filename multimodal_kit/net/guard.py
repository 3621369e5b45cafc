"""Which addresses a URL from outside may lead to."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from multimodal_kit.errors import MediaError

Resolver = Callable[[str], Awaitable[Sequence[str]]]
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def public_addresses(host: str, resolver: Resolver) -> Sequence[str]:
    """The host's addresses, if every one of them is public."""
    try:
        addresses: Sequence[str] = [str(ip_address(host))]
    except ValueError:
        addresses = await resolver(host)
    if not addresses or not all(_is_public(ip_address(address)) for address in addresses):
        raise MediaError(
            f"{host} is a private or local address, so nothing was fetched from it. If such URLs "
            "come from a source that you trust, allow private addresses."
        )
    return addresses


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return _is_public(IPv4Address(int(address) & 0xFFFFFFFF))
        if inner := address.ipv4_mapped or address.sixtofour:
            return _is_public(inner)
        if address not in _GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast
