"""Files on their way to and from another party."""

import asyncio
import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO

from multimodal_kit import net
from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.assets.source import is_url
from multimodal_kit.errors import MediaError, MediaLimitError, redact
from multimodal_kit.limits import MAX_INLINE_BYTES, Limits
from multimodal_kit.net._base64 import PIECE

_ASSET_URI = re.compile(r"asset:(?://)?")


@dataclass
class Outbox:
    """Gives assets to another party for one call, and remembers what must not come back."""

    private: dict[str, str] = field(default_factory=dict, repr=False)
    """The URLs, paths and base64 that were given out, and the keys that they stand for."""

    async def url(self, asset: Asset) -> str:
        return self.given(await asset.signed_url(), asset.key)

    def given(self, value: str, key: str) -> str:
        self.private[value] = key
        return value

    def scrubbed(self, text: str) -> str:
        """Tools often repeat their arguments, in errors above all."""
        for value in sorted(filter(None, self.private), key=len, reverse=True):
            for form in (value, value.replace("\\", "\\\\")):
                text = text.replace(form, self.private[value])
            if len(query := value.partition("?")[2]) > 16:
                for piece in (query, *(p for p in query.split("&") if len(p) > 24)):
                    text = text.replace(piece, "[redacted]")
        return text


async def inline(asset: Asset) -> str:
    """The original, as base64."""
    if asset.size > MAX_INLINE_BYTES:
        raise MediaLimitError(
            f"{asset.key} has {asset.size:,} bytes, and a message carries files of up to "
            f"{MAX_INLINE_BYTES:,}. A larger one must go by URL or path."
        )
    return await asset.process(_base64)


def _base64(file: BinaryIO) -> str:
    """In pieces, since one long call would hold the event loop up even from a thread."""
    return "".join([b64encode(piece).decode() for piece in iter(partial(file.read, PIECE), b"")])


def asset_key(reference: str) -> str:
    """The key in `KEY`, `asset:KEY` or `asset://KEY`."""
    found = _ASSET_URI.match(reference)
    return reference[found.end() :] if found else reference


async def offered(
    reference: str, assets: AssetRegistry, filename: str | None = None, mime_type: str | None = None
) -> Media | Asset:
    """What a caller of our servers names: a public URL or a key of its own, and never a path."""
    if is_url(reference):
        return Media.from_url(reference, filename=filename, mime_type=mime_type)
    return await assets.get(asset_key(reference))


class Links:
    """The links of one result. Their copies wait in memory, so they share one download's limit."""

    def __init__(self, limits: Limits, allow_private: bool) -> None:
        self._limits, self._allow_private = limits, allow_private
        self._room = limits.max_download_bytes

    async def copy(self, url: str, name: str | None, mime_type: str | None) -> Media | str:
        """A linked file, or words on why there is none: the rest of a result still counts."""
        try:
            async with net.download(
                url, limits=self._limits, allow_private=self._allow_private
            ) as got:
                self._take(got.file)
                data = await asyncio.to_thread(got.file.read)
            return Media(data, filename=name or got.filename, mime_type=mime_type or got.mime_type)
        except MediaError as error:
            return unfetched(name or url, str(error))

    def _take(self, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if size > self._room:
            raise MediaLimitError(
                "Together, the result's files are over Limits.max_download_bytes."
            )
        self._room -= size


def unfetched(name: str, reason: str) -> str:
    return redact(f"[The link to {name[:200]} was not followed. {reason}]")


def tool_name(text: str) -> str:
    """The nearest name that model providers take."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", text)
    return (name if re.match(r"[A-Za-z_]", name) else f"_{name}")[:64]
