"""Copies of media in a provider's Files API."""

from datetime import datetime
from typing import Protocol, runtime_checkable

from multimodal_kit._value import Value


class ProviderFile(Value):
    account: str
    """The `FileHost.account` that holds it."""
    id: str
    uri: str | None = None
    expires_at: datetime | None = None


@runtime_checkable
class FileHost(Protocol):
    """An adapter that uploads, and can take an upload back."""

    @property
    def account(self) -> str:
        """The provider's name and a hash of its address and credential; never the credential."""

    async def delete_file(self, file: ProviderFile) -> None:
        """Remove the copy. One that is already gone is no error."""


class UploadCache(Protocol):
    """The copies of one attachment. They are removed when its asset is deleted."""

    async def get(self, host: FileHost) -> ProviderFile | None:
        """The copy in this account, unless it has expired."""

    async def put(self, host: FileHost, file: ProviderFile) -> None:
        """Remember a copy, in place of any earlier one in this account."""
