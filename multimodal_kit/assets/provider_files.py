"""Copies in providers' Files APIs: remembered for reuse, and removed with their asset."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from multimodal_kit.errors import ProviderError
from multimodal_kit.protocols import FileHost, ProviderFile, UploadCache
from multimodal_kit.storage import Database, derived_rows

_MARGIN = timedelta(minutes=10)  # a copy must outlast the call that names it


class ProviderFiles:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.hosts: dict[str, FileHost] = {}
        """The accounts that this process has used. Credentials are never stored."""

    def of(self, source: str, name: str) -> UploadCache:
        return _Copies(self, source, name)

    async def remove_pending(self, *hosts: FileHost) -> list[ProviderFile]:
        """Remove the copies of erased assets, and return those that are still out there."""
        reachable = self.hosts | {host.account: host for host in hosts}
        left = []
        for row, data in await self.db.read(derived_rows.pending_files):
            file = ProviderFile.model_validate_json(data)
            if _lapsed(file, timedelta()) or await _removed(file, reachable):
                await self.db.write(derived_rows.forget_file, row)
            else:
                left.append(file)
        return left


@dataclass(frozen=True)
class _Copies:
    files: ProviderFiles
    source: str
    name: str

    async def get(self, host: FileHost) -> ProviderFile | None:
        self.files.hosts[host.account] = host
        data = await self.files.db.read(
            derived_rows.find_file, self.source, self.name, host.account
        )
        file = ProviderFile.model_validate_json(data) if data else None
        return None if file and _lapsed(file, _MARGIN) else file

    async def put(self, host: FileHost, file: ProviderFile) -> None:
        self.files.hosts[host.account] = host
        data = file.model_dump_json().encode()
        await self.files.db.write(
            derived_rows.insert_file, self.source, self.name, host.account, data
        )


def _lapsed(file: ProviderFile, margin: timedelta) -> bool:
    return file.expires_at is not None and file.expires_at <= datetime.now(UTC) + margin


async def _removed(file: ProviderFile, reachable: dict[str, FileHost]) -> bool:
    if file.account not in reachable:
        return False
    try:
        await reachable[file.account].delete_file(file)
    except ProviderError as error:
        if error.is_outage:  # its other files would each wait to fail in the same way
            del reachable[file.account]
        return False
    return True
