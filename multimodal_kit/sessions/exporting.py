"""A user's or a session's data, as a ZIP archive that needs no library to read."""

import asyncio
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.assets.addresses import file_name
from multimodal_kit.errors import AssetNotFoundError, DamagedMediaError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.storage import derived_rows, listing
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.places import create_private, failing_as

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session

_ALL = 2**62


async def export(
    path: Path, user: str, sessions: Iterable["Session"], library: AssetRegistry | None
) -> None:
    """Folders are numbered, because a session's id need not be a safe path."""
    unfinished = path.with_name(f".{new_id()}.part")
    folders: dict[str, str] = {}
    with failing_as(StorageError, f"Cannot write {path}"):
        try:
            with create_private(unfinished) as file, ZipFile(file, "w") as archive:
                for number, session in enumerate(sessions, 1):
                    folder = folders[session.id] = f"sessions/{number}"
                    await _write_json(archive, f"{folder}/session.json", await _record(session))
                    await _write_assets(archive, folder, session.assets)
                if library:
                    await _write_assets(archive, "library", library)
                await _write_json(archive, "index.json", {"user": user, "sessions": folders})
                await uninterrupted(asyncio.to_thread(archive.close))  # it lists every member
            await asyncio.to_thread(unfinished.replace, path)
        finally:
            unfinished.unlink(missing_ok=True)


async def _record(session: "Session") -> dict[str, Any]:
    messages = await session.messages()
    traces = await session.store.vault.db.read(listing.whole_traces, session.space.id, {}, _ALL)
    summary = session.log.history.summary
    return {
        "id": session.id,
        "messages": messages,
        "summary": summary and summary.text,
        "usage": await session.usage(),
        "traces": (from_json(row[-1]) for row in reversed(traces)),
    }


async def _write_assets(archive: ZipFile, folder: str, registry: AssetRegistry) -> None:
    described = [await _write_asset(archive, folder, asset) for asset in await registry.list()]
    await _write_json(archive, f"{folder}/assets.json", described)


async def _write_asset(archive: ZipFile, folder: str, asset: Asset) -> dict[str, Any]:
    name, home = f"{folder}/media/{file_name(asset)}", asset.registry

    def copy(file: BinaryIO) -> None:
        with _member(archive, name, ZIP_STORED) as target:
            shutil.copyfileobj(file, target, MB)

    derived = await home.vault.db.read(derived_rows.of_asset, home.space.id, asset.key)
    texts = {name: text for name, data in derived if (text := from_json(data)["text"])}
    record = {**asset.info.model_dump(mode="json", exclude_none=True), "derived_text": texts}
    try:
        await uninterrupted(asset.process(copy))
    except (DamagedMediaError, AssetNotFoundError) as error:  # the rest is still the user's due
        return record | {"problem": str(error)}
    return record | {"file": name}


async def _write_json(archive: ZipFile, name: str, value: object) -> None:
    def write() -> None:
        with _member(archive, name, ZIP_DEFLATED) as target:
            target.writelines(_json_pieces(value, b"\n"))

    await uninterrupted(asyncio.to_thread(write))


def _member(archive: ZipFile, name: str, compression: int) -> IO[bytes]:
    info = ZipInfo(name, time.localtime()[:6])
    info.compress_type = compression
    return archive.open(info, "w", force_zip64=True)


def _json_pieces(value: object, line: bytes) -> Iterator[bytes]:
    """Lists go item by item. One call for a long session would keep the GIL from the event loop."""
    inner = line + b"  "
    if isinstance(value, dict):
        yield b"{"
        for number, (name, item) in enumerate(value.items()):
            yield b"," * bool(number) + inner + to_json(name) + b": "
            yield from _json_pieces(item, inner)
        yield line + b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield b"," * bool(number) + inner + _json(item, inner)
        yield line + b"]"
    else:
        yield _json(value, line)


def _json(value: object, line: bytes) -> bytes:
    return to_json(value, indent=2, exclude_none=True).replace(b"\n", line)
