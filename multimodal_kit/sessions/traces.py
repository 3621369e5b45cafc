"""A store's traces."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from multimodal_kit.assets import Vault
from multimodal_kit.storage import Space, trace_rows
from multimodal_kit.storage.database import Connection
from multimodal_kit.tracing import Trace

if TYPE_CHECKING:
    from multimodal_kit.sessions.session import Session


class Traces:
    def __init__(self, vault: Vault, enabled: bool) -> None:
        self._vault, self._enabled = vault, enabled

    async def get(self, trace_id: str) -> Trace | None:
        return await self._vault.db.read(trace_rows.find, trace_id)

    async def list(
        self, *, user: str | None = None, session: "Session | None" = None, limit: int = 50
    ) -> list[Trace]:
        """The newest first."""
        return await self._vault.db.read(
            trace_rows.newest, user, session.space if session else None, limit
        )

    def writer(self, space: Space, trace: Trace) -> Callable[[Connection], None] | None:
        """The write that keeps a finished trace, for the turn's last transaction."""

        def write(db: Connection) -> None:
            trace_rows.insert(db, space, trace)
            if self._vault.in_memory:
                trace_rows.keep_newest(db, self._vault.limits.memory_traces)

        return write if self._enabled else None
