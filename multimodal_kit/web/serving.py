"""Serving stored media over HTTP, for both the gateway and the viewer.

Files come from users, so only types that cannot run a script are served under their own type, and
the rest as downloads. A browser's `<img>` sends no authorization header, so access is granted by a
signed token in the URL, which expires.
"""

import asyncio
import hmac
import json
import math
import re
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncGenerator, Awaitable, Sequence
from contextlib import aclosing
from functools import partial
from hashlib import shake_256
from io import BytesIO
from typing import BinaryIO
from urllib.parse import quote

from multimodal_kit import media
from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import cancel_and_wait, in_daemon_thread, uninterrupted
from multimodal_kit.assets import INERT_TYPE, Asset, Derived, file_name
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import Attachment

with needs_extra("web", "Serving over HTTP"):
    from starlette.requests import Request
    from starlette.responses import PlainTextResponse, Response
    from starlette.types import Receive, Scope, Send

_CHUNK = 512 * 1024
_SHORTEST_SECRET = 16
_MAY_BE_TRANSPARENT = re.compile(r"image/(png|webp|gif|tiff|avif|svg\+xml)")
_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})", re.ASCII | re.IGNORECASE)


# Signed tokens.


class Signer:
    """Makes and checks tokens that expire. Their claims can be neither changed nor read.

    Links get copied and logged, and their claims name a user. So the claims are encrypted in the SIV
    way, with their own HMAC as the nonce, which needs nothing beyond the standard library.
    """

    def __init__(self, secret: str | bytes) -> None:
        self._secret = secret.encode() if isinstance(secret, str) else secret
        if not isinstance(self._secret, bytes) or len(self._secret) < _SHORTEST_SECRET:
            raise ConfigurationError(
                f"The secret needs at least {_SHORTEST_SECRET} random bytes, and must be the same "
                "in every worker. Make one with secrets.token_urlsafe(32)."
            )

    def sign(self, claims: Sequence[str], seconds: float) -> str:
        """A token that is safe in a URL's path or query."""
        payload = json.dumps([math.ceil(time.time() + seconds), *claims], separators=(",", ":"))
        return self._token(payload.encode())

    def verify(self, token: str) -> list[str] | None:
        """The claims, or `None` for a token that is altered, expired or not ours."""
        try:
            hidden, tag = (urlsafe_b64decode(part + "==") for part in token.split("."))
        except ValueError:
            return None
        payload = self._masked(hidden, tag)
        if not hmac.compare_digest(token, self._token(payload)):
            return None
        expiry, *claims = json.loads(payload)
        return claims if time.time() < expiry else None

    def _token(self, payload: bytes) -> str:
        tag = hmac.digest(self._secret, b"tag " + payload, "sha256")
        return f"{_unpadded(self._masked(payload, tag))}.{_unpadded(tag)}"

    def _masked(self, data: bytes, tag: bytes) -> bytes:
        """Encrypts and decrypts alike."""
        mask = shake_256(hmac.digest(self._secret, b"mask " + tag, "sha256")).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))


def _unpadded(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


# Responses that carry media.


async def media_response(
    request: Request, asset: Asset, *, thumbnail: int | None = None, page: int = 1
) -> Response:
    """The original, or a JPEG or PNG of up to `thumbnail` pixels a side (404 if it has none).

    An asset that is gone or damaged raises here, before anything is sent.
    """
    if thumbnail is not None:
        return await _thumbnail(request, asset, thumbnail, page)
    headers = _headers(asset.mime_type, asset.filename or file_name(asset))
    status, start, end = _select(request, asset.size, f'"{asset.digest}"', headers)
    if start == end or request.method == "HEAD":
        return Response(None, status, headers)
    chunks = _chunks(asset, start, end)
    return _StreamedFile(await anext(chunks), chunks, status, headers)


def full_side(asset: Asset) -> int | None:
    """The `thumbnail` that gives a picture at its own size, in a format that browsers show."""
    return max(asset.info.width or 1, asset.info.height or 1) if asset.kind == "image" else None


def bytes_response(request: Request, data: bytes, mime_type: str) -> Response:
    """Serve bytes from memory, such as a rendition, with the same ranges and headers as an asset."""
    return _from_memory(request, data, mime_type, None)


async def _thumbnail(request: Request, asset: Asset, side: int, page: int) -> Response:
    transparent = page == 1 and bool(_MAY_BE_TRANSPARENT.fullmatch(asset.mime_type))

    def draw(file: BinaryIO) -> Attachment | None:
        clear = _transparent_thumbnail(file, side) if transparent else None
        return clear or media.thumbnail(file, asset.info, max_side=side, page=page)

    async def make() -> Derived:
        made = await asset.process(draw)
        return Derived([made] if made else [])

    name = f"thumbnail/{side}/{page}{'/transparent' * transparent}"
    if side > 0 and 1 <= page <= (asset.info.pages or 1):
        for picture in (await asset.derive(name, make)).pieces:
            tag = f'"{asset.digest}/{name}"'
            return _from_memory(request, picture.data, picture.mime_type, tag)
    return PlainTextResponse("There is no picture of this file, or of this page.", 404)


def _transparent_thumbnail(file: BinaryIO, side: int) -> Attachment | None:
    """A PNG of the picture, or `None` if it is opaque all over."""
    image = media.open_image(file.read())
    if not image.has_transparency_data:
        return None
    if not any(image.getchannel("A").histogram()[:255]):
        return None
    image.thumbnail((side, side))
    image.save(encoded := BytesIO(), "PNG", compress_level=3)
    return Attachment(encoded.getvalue(), "image/png", width=image.width, height=image.height)


def _from_memory(request: Request, data: bytes, mime_type: str, tag: str | None) -> Response:
    headers = _headers(mime_type, None)
    status, start, end = _select(request, len(data), tag, headers)
    return Response(None if request.method == "HEAD" else data[start:end], status, headers)


def _headers(mime_type: str, filename: str | None) -> dict[str, str]:
    headers = {
        "content-type": mime_type,
        "content-disposition": "inline",
        "x-content-type-options": "nosniff",
        "accept-ranges": "bytes",
        "cache-control": "private, no-cache",  # so that a deleted asset is gone at once
        "referrer-policy": "no-referrer",
    }
    if not INERT_TYPE.fullmatch(mime_type):
        headers |= {
            "content-type": "application/octet-stream",
            "content-disposition": "attachment",
            "content-security-policy": "sandbox; default-src 'none'",
        }
    if filename:
        visible = "".join(letter if letter.isprintable() else "_" for letter in filename)
        headers["content-disposition"] += f"; filename*=UTF-8''{quote(visible, safe='')}"
    return headers


def _select(
    request: Request, size: int, tag: str | None, headers: dict[str, str]
) -> tuple[int, int, int]:
    """Answer the `Range` and conditional headers: the status, and the start and end to send.

    It adds the headers that describe them to `headers`. A range that is malformed, or one of
    several, gets the whole file, as HTTP allows.
    """
    if tag:
        headers["etag"] = tag
        if tag in request.headers.get("if-none-match", ""):
            return 304, 0, 0
    status, start, end = 200, 0, size
    asked = _RANGE.fullmatch(request.headers.get("range", ""))
    if asked and any(asked.groups()) and request.headers.get("if-range", tag) == tag:
        first, last = asked.groups()
        start = int(first) if first else max(size - int(last), 0)
        end = min(int(last) + 1, size) if first and last else size
        if start >= end:
            headers["content-range"] = f"bytes */{size}"
            return 416, 0, 0
        status, headers["content-range"] = 206, f"bytes {start}-{end - 1}/{size}"
    headers["content-length"] = str(end - start)
    return status, start, end


class _StreamedFile(Response):
    """Takes its first chunk ready read, so that a missing file fails before any header is sent."""

    def __init__(
        self, first: bytes, rest: AsyncGenerator[bytes, None], status: int, headers: dict[str, str]
    ) -> None:
        super().__init__(first, status, headers)
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await until_disconnect(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        chunk = self.body
        async for following in self._rest:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            chunk = following
        await send({"type": "http.response.body", "body": chunk})


async def _chunks(asset: Asset, start: int, end: int) -> AsyncGenerator[bytes, None]:
    async with asset.open() as file:
        file.seek(start)
        for at in range(start, end, _CHUNK):
            # The file must not be closed under a thread that still reads it.
            yield await uninterrupted(in_daemon_thread(partial(file.read, min(_CHUNK, end - at))))


# Stopping when the client leaves.


async def until_disconnect(receive: Receive, work: Awaitable[None]) -> None:
    """Run `work`, and cancel it if the client leaves. The request's body must have been read."""

    async def left() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    await race(work, left())


async def race(*work: Awaitable[object]) -> None:
    """Run all until one ends, cancel the rest, and raise the first error among them."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    for error in filter(None, [task.exception() for task in tasks if not task.cancelled()]):
        raise error
