"""A user's or a session's data, as a ZIP archive that needs no library to read."""

import asyncio
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import uninterrupted
from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.assets.addresses import file_name
from multimodal_kit.errors import AssetNotFoundError, DamagedMediaError, StorageError
from multimodal_kit.limits import MB
from multimodal_kit.storage import derived_rows
from multimodal_kit.storage.blobs import new_id
from multimodal_kit.storage.places import create_private, failing_as
from multimodal_kit.tracing import dump_trace

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session

_ALL = 2**62


async def export(
    path: Path, user: str, sessions: Iterable["Session"], library: AssetRegistry | None
) -> None:
    """Folders are numbered, because a session's id need not be a safe path."""
    unfinished = path.with_name(f".{new_id()}.part")
    index: dict[str, Any] = {"user": user, "sessions": {}}
    try:
        with (
            failing_as(StorageError, f"Cannot write {path}"),
            create_private(unfinished) as file,
            ZipFile(file, "w") as archive,
        ):
            for number, session in enumerate(sessions, 1):
                folder = index["sessions"][session.id] = f"sessions/{number}"
                await _write_json(archive, f"{folder}/session.json", await _record(session))
                await _write_assets(archive, folder, session.assets)
            if library:
                await _write_assets(archive, "library", library)
            await _write_json(archive, "index.json", index)
        with failing_as(StorageError, f"Cannot write {path}"):
            await asyncio.to_thread(unfinished.replace, path)
    finally:
        unfinished.unlink(missing_ok=True)


async def _record(session: "Session") -> dict[str, Any]:
    messages = await session.messages()
    traces = await session.store.traces.list(session=session, limit=_ALL)
    summary = session.log.history.summary
    return {
        "id": session.id,
        "messages": messages,
        "summary": summary and summary.text,
        "usage": await session.usage(),
        "traces": [from_json(dump_trace(trace)) for trace in reversed(traces)],
    }


async def _write_assets(archive: ZipFile, folder: str, registry: AssetRegistry) -> None:
    described = [await _write_asset(archive, folder, asset) for asset in await registry.list()]
    await _write_json(archive, f"{folder}/assets.json", described)


async def _write_asset(archive: ZipFile, folder: str, asset: Asset) -> dict[str, Any]:
    name = f"{folder}/media/{file_name(asset)}"

    def copy(file: BinaryIO) -> None:
        with archive.open(name, "w", force_zip64=True) as target:
            shutil.copyfileobj(file, target, MB)

    derived = await asset.registry.vault.db.read(derived_rows.all_of, asset._content)
    texts = {name: text for name, data in derived if (text := from_json(data)["text"])}
    record = {**asset.info.model_dump(mode="json", exclude_none=True), "derived_text": texts}
    try:
        await uninterrupted(asset.process(copy))
    except (DamagedMediaError, AssetNotFoundError) as error:  # the rest is still the user's due
        return record | {"problem": str(error)}
    return record | {"file": name}


async def _write_json(archive: ZipFile, name: str, value: object) -> None:
    def write() -> None:
        archive.writestr(name, to_json(value, indent=2, exclude_none=True), ZIP_DEFLATED)

    await uninterrupted(asyncio.to_thread(write))
