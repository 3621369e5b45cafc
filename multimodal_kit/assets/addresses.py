"""A URL or a path for an asset, for tools that need one."""

import asyncio
import mimetypes
import re
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import BinaryIO

from multimodal_kit._tasks import resolved, uninterrupted
from multimodal_kit.assets.asset import Asset
from multimodal_kit.assets.loans import lend
from multimodal_kit.assets.references import is_web, place_of
from multimodal_kit.errors import ConfigurationError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.storage.asset_rows import Content
from multimodal_kit.storage.places import create_private, failing_as

_LONGEST = 7 * 24 * 3600  # the most that S3 signs for
INERT_TYPE = re.compile(r"(image|audio|video)/[a-z0-9-]+|application/pdf")  # no +xml runs as a page


def file_name(asset: Asset) -> str:
    """The key with a fitting extension, which is safe on any file system."""
    own = re.search(r"\.[A-Za-z0-9]{1,8}\Z", asset.filename or "")
    known = mimetypes.guess_all_extensions(asset.mime_type) if asset.kind != "file" else []
    suffix = own[0].lower() if own else ""
    return asset.key + (known[0] if known and suffix not in known else suffix)


@asynccontextmanager
async def local_path(asset: Asset) -> AsyncIterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix="multimodal-kit-"))

    def copy(file: BinaryIO) -> Path:
        path = folder / file_name(asset)
        with failing_as(StorageError, "No temporary copy"), create_private(path) as target:
            shutil.copyfileobj(file, target, MB)
        return path

    try:
        path = await uninterrupted(asset.process(copy))
        lend(str(path), asset.key)
        yield path
    finally:
        await uninterrupted(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))


async def signed_url(asset: Asset, content: Content, seconds: int) -> str:
    if not 1 <= seconds <= _LONGEST:
        raise ConfigurationError(f"A signed URL lasts from 1 to {_LONGEST:,} seconds.")
    vault, seconds = asset.registry.vault, _within_life(asset, int(seconds))
    url = await asyncio.to_thread(_direct, asset, content, seconds)
    if url is None:
        if vault.url_signer is None:
            raise ConfigurationError(
                f"No address serves {asset.key!r} as it is: it is encrypted, in memory or on this "
                "machine. Use asset.local_path(), or serve it yourself with Store(url_signer=...)."
            )
        url = await resolved(vault.url_signer(asset, seconds))
    lend(url, asset.key)
    return url


def _within_life(asset: Asset, seconds: int) -> int:
    if (expiry := asset.info.expires_at) is None:
        return seconds
    return max(1, min(seconds, int((expiry - expiry.now(expiry.tzinfo)).total_seconds())))


def _direct(asset: Asset, content: Content, seconds: int) -> str | None:
    vault, location = asset.registry.vault, asset.location
    mime_type = (
        asset.mime_type if INERT_TYPE.fullmatch(asset.mime_type) else "application/octet-stream"
    )
    if location is None:
        return vault.blobs.sign(content.blob.name or "", seconds, mime_type)
    if is_web(location):
        return location
    with failing_as(StorageError, f"No address for {asset.key!r} could be signed"):
        return place_of(location, vault).sign("", seconds, mime_type)
