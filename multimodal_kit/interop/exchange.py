"""Passing files to and from another party, with the same care for MCP and A2A.

On the way out, a key becomes bytes, a path or a signed URL, none of which may get back into
history. On the way in, the other party is not trusted: it can name a public URL or a key of its
own, and never a path on this machine.
"""

import asyncio
import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from multimodal_kit import net
from multimodal_kit.assets import Asset, AssetRegistry, Media, is_url
from multimodal_kit.errors import MediaError, MediaLimitError, redact
from multimodal_kit.limits import MAX_INLINE_BYTES, Limits

_PIECE = 3 * 2**16  # bytes; a multiple of three, so that no piece is padded
_ASSET_URI = re.compile(r"asset:(?://)?")


@dataclass
class OutgoingFiles:
    """Remembers the URLs, paths and base64 that one call gave out, in order to redact them later."""

    _keys: dict[str, str] = field(default_factory=dict, repr=False)
    """The key that each value stands for."""

    async def url(self, asset: Asset) -> str:
        return self.register(await asset.signed_url(), asset.key)

    def register(self, value: str, key: str) -> str:
        self._keys[value] = key
        return value

    def redact(self, text: str) -> str:
        """Put keys back in place of what was given out.

        Tools often repeat their arguments, above all in errors.
        """
        for value in sorted(filter(None, self._keys), key=len, reverse=True):
            for form in (value, value.replace("\\", "\\\\")):
                text = text.replace(form, self._keys[value])
            if len(query := value.partition("?")[2]) > 16:
                for piece in (query, *(p for p in query.split("&") if len(p) > 24)):
                    text = text.replace(piece, "[redacted]")
        return text


async def as_base64(asset: Asset) -> str:
    """The original, as base64."""
    if asset.size > MAX_INLINE_BYTES:
        raise MediaLimitError(
            f"{asset.key} has {asset.size:,} bytes, and a message carries files of up to "
            f"{MAX_INLINE_BYTES:,}. A larger one must go by URL or path."
        )
    return await asset.process(_base64)


def _base64(file: BinaryIO) -> str:
    """Encode in pieces, since one long call would keep the GIL from the event loop."""
    return "".join([b64encode(piece).decode() for piece in iter(partial(file.read, _PIECE), b"")])


def asset_key(reference: str) -> str:
    """The key in `KEY`, `asset:KEY` or `asset://KEY`."""
    found = _ASSET_URI.match(reference)
    return reference[found.end() :] if found else reference


async def resolve_reference(
    reference: str, assets: AssetRegistry, filename: str | None = None, mime_type: str | None = None
) -> Media | Asset:
    """The file that a caller of our servers names, by a public URL or by one of its own keys."""
    if is_url(reference):
        return Media.from_url(reference, filename=filename, mime_type=mime_type)
    return await assets.get(asset_key(reference))


class LinkDownloader:
    """Downloads the links in one result.

    The copies wait in memory, so together they get one download's limit.
    """

    def __init__(self, limits: Limits, allow_private: bool) -> None:
        self._limits, self._allow_private = limits, allow_private
        self._room = limits.max_download_bytes

    async def copy(self, url: str, name: str | None, mime_type: str | None) -> Media | str:
        """The linked file, or a note on why it was not fetched, so that the rest of the result is kept."""
        try:
            async with net.download(
                url, limits=self._limits, allow_private=self._allow_private
            ) as got:
                self._take(got.file)
                data = await asyncio.to_thread(got.file.read)
            return Media(data, filename=name or got.filename, mime_type=mime_type or got.mime_type)
        except MediaError as error:
            return unfetched_note(name or url, str(error))

    def _take(self, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size > self._room:
            raise MediaLimitError(
                "Together, the result's files are over Limits.max_download_bytes."
            )
        self._room -= size


def unfetched_note(name: str, reason: str) -> str:
    return redact(f"[The link to {name[:200]} was not followed. {reason}]")


def tool_name(text: str) -> str:
    """The nearest name to `text` that model providers accept for a tool."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", text)
    return (name if re.match(r"[A-Za-z_]", name) else f"_{name}")[:64]
