"""Copies of files at URLs that someone else chose.

A URL from a user or a model must not reach the application's own network, or fill its disk. So
redirects are followed here and not by httpx: each hop's host is resolved once, its addresses are
checked, and the connection goes to a checked address. Size and time are bounded by `Limits`.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from email.message import Message as MimeHeaders
from functools import partial
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import BinaryIO
from urllib.parse import unquote, unquote_to_bytes

import httpx

from multimodal_kit._spool import spool
from multimodal_kit.errors import MediaError, MediaLimitError, redact
from multimodal_kit.limits import MB, Limits
from multimodal_kit.net._base64 import from_base64
from multimodal_kit.net.pool import (
    CONNECT_TIMEOUT_ONLY,
    TRANSPORT_ERRORS,
    USER_AGENT,
    ConnectionPool,
    basic_auth,
    is_web_url,
    send_with_client,
)

Resolver = Callable[[str], Awaitable[Sequence[str]]]
_Send = Callable[[httpx.Request], Awaitable[httpx.Response]]
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_HEADERS = {
    "user-agent": USER_AGENT,
    "accept": "*/*",
    "accept-encoding": "identity",
    "connection": "close",  # a connection verified for one name must not serve another
}


@dataclass(frozen=True)
class Download:
    """A temporary file, at its start, with the type and name that its source declared."""

    file: BinaryIO
    mime_type: str | None
    filename: str | None


async def resolve(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@asynccontextmanager
async def download(
    url: str,
    *,
    limits: Limits,
    allow_private: bool = False,
    http_client: httpx.AsyncClient | None = None,
    resolver: Resolver = resolve,
) -> AsyncIterator[Download]:
    """Fetch an http(s) or `data:` URL into a file that lasts as long as the block.

    Unless `allow_private`, each hop's addresses are checked, and the connection goes to a checked
    address. `http_client` lends its transport; its credentials and cookies are not sent.
    """
    url = url.strip()
    with spool() as file:
        if url[:5].lower() == "data:":
            result = await asyncio.to_thread(_decode_data_url, url, file, limits)
        else:
            async with aclosing(ConnectionPool(direct=not allow_private)) as pool:
                send: _Send = pool.send
                if http_client:
                    send = partial(send_with_client, http_client, client_auth=False)
                fetch = _Fetch(file, limits, send, None if allow_private else resolver)
                result = await fetch.run(url)
        file.seek(0)
        yield result


def _decode_data_url(url: str, file: BinaryIO, limits: Limits) -> Download:
    start = url.find(",") + 1
    if not start:
        raise MediaError("The data: URL has no comma. Its form is data:TYPE;base64,DATA.")
    if len(url) - start > 4 * limits.max_download_bytes + 4:
        raise _too_large("The data: URL", limits)
    mime_type, *options = url[len("data:") : start - 1].lower().split(";")
    if "base64" in options:
        try:
            data = from_base64(unquote(url[start:])) if "%" in url else from_base64(url, start)
        except ValueError:
            raise MediaError("The data: URL's base64 is damaged or cut off.") from None
    else:
        data = unquote_to_bytes(url[start:])
    if len(data) > limits.max_download_bytes:
        raise _too_large("The data: URL", limits)
    file.write(data)
    return Download(file, mime_type.strip() or None, None)


def _too_large(what: str, limits: Limits) -> MediaLimitError:
    return MediaLimitError(
        f"{what} holds more than {limits.max_download_bytes:,} bytes (Limits.max_download_bytes)."
    )


@dataclass
class _Fetch:
    """The download of one http(s) URL. With no `resolver`, any address is allowed."""

    file: BinaryIO
    limits: Limits
    send: _Send
    resolver: Resolver | None
    shown: str = "The URL"
    """The first URL without its password and query, for errors."""

    async def run(self, text: str) -> Download:
        # Causes are not chained, because they can quote the URL.
        try:
            async with asyncio.timeout(self.limits.download_timeout):
                return await self._follow(_web_url(httpx.URL(text)))
        except TimeoutError:
            raise MediaLimitError(
                f"{self.shown} was not fetched within {self.limits.download_timeout:g} s "
                "(Limits.download_timeout)."
            ) from None
        except (httpx.InvalidURL, UnicodeError):
            raise MediaError("The URL, or one that it redirects to, is malformed.") from None
        except TRANSPORT_ERRORS as error:
            cause = redact(f"{type(error).__name__}: {error}")
            raise MediaError(f"{self.shown} could not be fetched ({cause}).") from None

    async def _follow(self, url: httpx.URL) -> Download:
        self.shown = f"{url.scheme}://{url.netloc.decode()}{url.path[:200]}"
        for _ in range(self.limits.max_redirects + 1):
            response = await self._connect(url)
            async with aclosing(response):
                if not response.has_redirect_location:
                    await self._save(response)
                    return self._described(url, response.headers)
            url = _web_url(url.join(response.headers["location"]))
        raise MediaLimitError(
            f"{self.shown} redirects more than {self.limits.max_redirects} times "
            "(Limits.max_redirects)."
        )

    async def _connect(self, url: httpx.URL) -> httpx.Response:
        host = url.raw_host.decode()
        addresses = await public_addresses(host, self.resolver) if self.resolver else [host]
        headers = {**_HEADERS, "host": url.netloc.decode()}
        if url.userinfo:
            headers["authorization"] = basic_auth(url)
        extensions = {"timeout": CONNECT_TIMEOUT_ONLY, "sni_hostname": host}
        remaining = list(addresses)
        while True:
            pinned = url.copy_with(host=remaining.pop(0), userinfo=b"")
            request = httpx.Request("GET", pinned, headers=headers, extensions=extensions)
            try:
                return await self.send(request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not remaining:
                    raise

    async def _save(self, response: httpx.Response) -> None:
        if response.status_code != 200:
            raise MediaError(
                f"{self.shown} answered {response.status_code} "
                f"{httpx.codes.get_reason_phrase(response.status_code)}. "
                "Check that the link is right, public and has not expired."
            )
        # Other and stacked encodings can unpack one chunk to gigabytes.
        encoding = response.headers.get("content-encoding", "").lower()
        if "," in encoding or encoding in ("br", "zstd"):
            raise MediaError(f"{self.shown} came in an encoding that was not asked for.")
        declared = response.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > self.limits.max_download_bytes:
            raise _too_large(self.shown, self.limits)
        size = 0
        async for batch in response.aiter_bytes(min(MB, self.limits.max_download_bytes + 1)):
            size += len(batch)
            if size > self.limits.max_download_bytes:
                raise _too_large(self.shown, self.limits)
            await asyncio.to_thread(self.file.write, batch)

    def _described(self, url: httpx.URL, headers: httpx.Headers) -> Download:
        disposition = MimeHeaders()
        disposition["content-disposition"] = headers.get("content-disposition", "")
        name = (disposition.get_filename() or url.path).replace("\\", "/").rpartition("/")[2]
        mime_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        return Download(self.file, mime_type or None, name or None)


def bounded_client(limits: Limits) -> httpx.AsyncClient:
    """For an SDK that reads responses whole. All of them together may hold `max_download_bytes`."""
    size = 0

    class Counted(httpx.AsyncByteStream):
        def __init__(self, stream: httpx.AsyncByteStream) -> None:
            self._stream = stream

        async def __aiter__(self) -> AsyncIterator[bytes]:
            nonlocal size
            async for chunk in self._stream:
                if (size := size + len(chunk)) > limits.max_download_bytes:
                    raise _too_large("The answer", limits)
                yield chunk

        async def aclose(self) -> None:
            await self._stream.aclose()

    async def count(response: httpx.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":
            raise MediaError("The answer came in an encoding that was not asked for.")
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = Counted(response.stream)

    headers = {"accept-encoding": "identity"}
    return httpx.AsyncClient(headers=headers, event_hooks={"response": [count]})


def _web_url(url: httpx.URL) -> httpx.URL:
    if not is_web_url(url):
        raise MediaError(
            "Only http://, https:// and data: URLs are fetched. Pass a local file as a Path."
        )
    return url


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
