"""Stored assets, as applications and tools receive them.

An `Asset` is a handle that holds a file's description and none of its bytes. Those are fetched on
each read, after a check that the key still resolves, so a handle cannot outlive a deletion.
"""

import asyncio
import mimetypes
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Generic, Protocol, Self, TypeVar, cast

from pydantic_core import core_schema, from_json

from multimodal_kit import media
from multimodal_kit._tasks import in_daemon_thread, maybe_await, run_sync, uninterrupted
from multimodal_kit.assets import references
from multimodal_kit.assets._backend import Derived, Erasure, StorageBackend
from multimodal_kit.assets.redactions import register_address
from multimodal_kit.assets.references import Reference, file_system_of, is_web
from multimodal_kit.errors import AssetNotFoundError, ConfigurationError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.messages import AnyMediaPart, AssetInfo, Kind
from multimodal_kit.protocols import UploadCache
from multimodal_kit.storage import Namespace, asset_sql
from multimodal_kit.storage.asset_sql import AssetRow, Content
from multimodal_kit.storage.blobs import off_loop
from multimodal_kit.storage.filesystems import create_private, failing_as

if TYPE_CHECKING:
    from PIL.Image import Image


T = TypeVar("T")
KIND_KEYWORD = "x-asset-kind"
_TRUSTED_SECONDS = 1  # a request derives from many assets straight after looking them all up


def _reference(location: bytes) -> Reference:
    return Reference(*from_json(location))


class Home(Protocol):
    """The `AssetRegistry` that an asset came from, as far as an asset needs to know it."""

    backend: StorageBackend
    namespace: Namespace

    async def get(self, key: str) -> "Asset": ...

    async def delete(self, key: str) -> Erasure: ...


class _FromInfo(Generic[T]):
    """A read-only attribute that the asset's `info` holds."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, asset: "Asset | None", owner: type) -> T:
        return cast(T, getattr(asset.info, self._name) if asset else self)

    def __set__(self, asset: "Asset", value: object) -> None:
        raise AttributeError(f"An asset's {self._name} cannot change.")


class Asset:
    """A stored file. As the type of a tool's parameter or an output's field, the model gives a key.

    Every read checks that the key still resolves, so a deleted or expired asset is refused.
    """

    _accepts: ClassVar[Kind | None] = None

    key = _FromInfo[str]()
    kind = _FromInfo[Kind]()
    filename = _FromInfo[str | None]()
    description = _FromInfo[str | None]()
    mime_type = _FromInfo[str]()
    size = _FromInfo[int]()
    digest = _FromInfo[str]()
    parents = _FromInfo[tuple[str, ...]]()
    metadata = _FromInfo[Mapping[str, Any]]()
    created_at = _FromInfo[datetime]()
    part = _FromInfo[AnyMediaPart]()

    def __init__(self, info: AssetInfo, registry: Home, row: AssetRow) -> None:
        self.info = info
        self.registry = registry
        self._backend, self._content, self._location = registry.backend, row.content, row.location
        self._seen_at = time.monotonic()

    @property
    def content_id(self) -> str:
        """Internal: the id of its stored bytes, by which an erasure names them."""
        return self._content

    @property
    def location(self) -> str | None:
        """Where an asset that was added by reference lives."""
        return _reference(self._location).location if self._location else None

    async def read(self) -> bytes:
        """The original bytes."""
        if self._backend.in_memory and not self._location:
            return self._backend.blobs.open((await self._locate()).blob, self.key).read()
        return await self.process(lambda file: file.read())

    def read_sync(self) -> bytes:
        """`read`, for a tool that is not async."""
        return run_sync(self.read())

    @asynccontextmanager
    async def open(self) -> AsyncIterator[BinaryIO]:
        """The original as a seekable binary file. Reading it blocks, so do that in a thread."""
        async with self._opener() as opener:
            with await off_loop(self._backend.blobs, opener) as file:
                yield file

    async def process(self, work: Callable[[BinaryIO], T]) -> T:
        """Run `work` on the opened original, in a thread."""

        def run() -> T:
            with opener() as file:
                return work(file)

        async with self._opener() as opener:
            user = self.registry.namespace.owner_id
            return await media.run_in_thread(run, user=user, limits=self._backend.limits)

    def local_path(self) -> AbstractAsyncContextManager[Path]:
        """A private, temporary copy of the original, which lasts for an `async with` block."""

        return local_path(self)

    async def signed_url(self, seconds: int = 300) -> str:
        """An address from which anyone can fetch the original for that long."""

        return await signed_url(self, await self._locate(), seconds)

    async def derive(self, name: str, make: Callable[[], Awaitable[Derived]]) -> Derived:
        """What `make` gives, made once for these bytes under this name and erased with them."""
        if time.monotonic() - self._seen_at > _TRUSTED_SECONDS:
            await self._locate()
        return await self._backend.derived.get_or_make(self._content, name, make)

    async def derived(self, name: str) -> Derived | None:
        """What is kept under this name, such as a rendition that a trace names."""
        await self._locate()
        return await self._backend.derived.get(self._content, name)

    def uploads(self, name: str) -> UploadCache:
        """Where adapters remember providers' copies of one form of this asset."""
        return self._backend.provider_files.of(self._content, name)

    async def _locate(self) -> Content:
        content = await self._backend.db.read(asset_sql.locate, self.registry.namespace, self.key)
        if content is None or content.id != self._content:
            raise AssetNotFoundError(f"The asset {self.key!r} was deleted or has expired.")
        self._seen_at = time.monotonic()
        return content

    @asynccontextmanager
    async def _opener(self) -> AsyncIterator[Callable[[], BinaryIO]]:
        """A blocking function that opens the original."""
        blob = (await self._locate()).blob
        try:
            if self._location is None:
                yield partial(self._backend.blobs.open, blob, repr(self.key))
            else:
                reference = _reference(self._location)
                async with references.opener(reference, blob, self.key, self._backend) as function:
                    yield function
        except StorageError:
            await self._locate()  # bytes that went with their key are no fault
            raise

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Asset) and (self.key, self._content) == (other.key, other._content)

    def __hash__(self) -> int:
        return hash((self.key, self._content))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key} {self.mime_type} {self.size:,} bytes>"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        key = core_schema.str_schema()
        return core_schema.with_info_plain_validator_function(
            cls._resolve,
            json_schema_input_schema=key,
            serialization=core_schema.plain_serializer_function_ser_schema(
                attrgetter("key"), return_schema=key, when_used="json"
            ),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, str]:
        return {"type": "string", KIND_KEYWORD: cls._accepts or "asset"}

    @classmethod
    def _resolve(cls, value: object, info: "core_schema.ValidationInfo[Any]") -> Self:
        """Keys are looked up by the function that the validation context holds."""
        resolve = (info.context or {}).get("resolve_asset")
        asset = resolve(value, cls._accepts) if resolve and isinstance(value, str) else value
        if not isinstance(asset, cls):
            raise ValueError(f"expected the key of a stored {cls._accepts or 'asset'}")
        return asset


class ImageAsset(Asset):
    _accepts = "image"
    width = _FromInfo[int]()
    height = _FromInfo[int]()

    async def to_pil(self) -> "Image":
        """The picture, upright and at full size."""
        return await self.process(lambda file: media.open_image(file.read()))

    def to_pil_sync(self) -> "Image":
        """`to_pil`, for a tool that is not async."""
        return run_sync(self.to_pil())


class AudioAsset(Asset):
    _accepts = "audio"
    duration = _FromInfo[float]()


class VideoAsset(Asset):
    _accepts = "video"
    width = _FromInfo[int]()
    height = _FromInfo[int]()
    duration = _FromInfo[float]()


class DocumentAsset(Asset):
    _accepts = "document"
    pages = _FromInfo[int]()


ASSET_TYPES: dict[Kind, type[Asset]] = {
    "image": ImageAsset,
    "audio": AudioAsset,
    "video": VideoAsset,
    "document": DocumentAsset,
    "file": Asset,
}


UrlSigner = Callable[[Asset, int], str | Awaitable[str]]
"""Gives an address at which the application serves an asset for that many seconds."""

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
        register_address(str(path), asset.key)
        yield path
    finally:
        await uninterrupted(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))


async def signed_url(asset: Asset, content: Content, seconds: int) -> str:
    if not 1 <= seconds <= _LONGEST:
        raise ConfigurationError(f"A signed URL lasts from 1 to {_LONGEST:,} seconds.")
    backend, seconds = asset.registry.backend, _within_life(asset, int(seconds))
    url = await in_daemon_thread(partial(_direct, asset, content, seconds))
    if url is None:
        if backend.url_signer is None:
            raise ConfigurationError(
                f"No address serves {asset.key!r} as it is: it is encrypted, in memory or on this "
                "machine. Use asset.local_path(), or serve it yourself with Store(url_signer=...)."
            )
        url = await maybe_await(backend.url_signer(asset, seconds))
    register_address(url, asset.key)
    return url


def _within_life(asset: Asset, seconds: int) -> int:
    if (expiry := asset.info.expires_at) is None:
        return seconds
    return max(1, min(seconds, int((expiry - expiry.now(expiry.tzinfo)).total_seconds())))


def _direct(asset: Asset, content: Content, seconds: int) -> str | None:
    """An address at the bucket or web server that holds the file, if that can serve it."""
    backend, location = asset.registry.backend, asset.location
    mime_type = (
        asset.mime_type if INERT_TYPE.fullmatch(asset.mime_type) else "application/octet-stream"
    )
    if location is None:
        return backend.blobs.sign(content.blob.name or "", seconds, mime_type)
    if is_web(location):
        return location
    with failing_as(StorageError, f"No address for {asset.key!r} could be signed"):
        return file_system_of(location, backend).sign("", seconds, mime_type)
