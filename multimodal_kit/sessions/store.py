"""The store, which keeps sessions, libraries of assets and traces, and hands them out by name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from multimodal_kit._value import new_id
from multimodal_kit.assets import AssetRegistry, Erasure, StorageBackend, UrlSigner
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.limits import Limits
from multimodal_kit.sessions._shared import SharedStore, helper_prefix
from multimodal_kit.sessions.session import Session
from multimodal_kit.storage import EncryptionKey, Location, Namespace, erasure, trace_sql
from multimodal_kit.storage.blobs import off_loop
from multimodal_kit.storage.namespaces import NO_USER, checked_name, helpers_of, job_owner, owner_id
from multimodal_kit.tracing import SpanSink, current_span

if TYPE_CHECKING:
    from multimodal_kit.sessions.maintenance import Maintenance


class Store(SharedStore):
    """`Store()` is in memory and `Store("./data")` in a folder. Nothing is opened until first use.

    `url` holds the media, and may be any fsspec URL; `database` holds the rest. `url_signer` makes
    `asset.signed_url()` where the media's own store cannot. `sinks` hear of each span, whether or
    not `traces` keeps it.
    """

    def __init__(
        self,
        url: Location | None = None,
        *,
        database: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        encryption_key: EncryptionKey | None = None,
        url_signer: UrlSigner | None = None,
        limits: Limits | None = None,
        traces: bool = True,
        sinks: Sequence[SpanSink] = (),
    ) -> None:
        backend = StorageBackend(url, database, storage_options, encryption_key, url_signer, limits)
        super().__init__(backend, traces, sinks)

    @property
    def maintenance(self) -> "Maintenance":
        """Listing, exporting, checking, sweeping and copying."""
        from multimodal_kit.sessions.maintenance import Maintenance

        return Maintenance(self)

    def session(
        self, id: str, *, user: str, library: "str | AssetRegistry | None" = None
    ) -> Session:
        """This user's session of this id, new or not. It sees `library`, given by owner or as is."""
        namespace = Namespace(checked_name(user, "user id"), checked_name(id, "session id"))
        if isinstance(library, str):
            library = self.library(library)
        elif library and (library.backend is not self.backend or library.namespace.name):
            raise ConfigurationError(
                "library= takes an owner's name, or this store's library(owner)."
            )
        return Session(self, namespace, library)

    def new_session(self) -> Session:
        """A session with a new id, which is in no user's list of conversations.

        One that is made inside a turn, as by a tool, is erased with that turn or its session.
        `delete_runs` erases the others.
        """
        return self.session(helper_prefix() + new_id(), user=helper_owner() or NO_USER)

    async def session_of(self, trace_id: str) -> Session | None:
        """The session of a saved trace, opened with the library that its turn saw.

        It may be any user's, so check its `user` before you show it to someone.
        """
        if not (trace_id.isascii() and trace_id.isalnum()):
            return None
        if not (found := await self.backend.db.read(trace_sql.session_of, trace_id)):
            return None
        user, id, library = found
        return self.session(id, user=user, library=library)

    async def delete_user(self, user: str) -> Erasure:
        """Erase a user's sessions, library and traces, and what their tools gave to other agents.

        An SQLite file is then rewritten, which takes time in proportion to its size.
        """
        helpers, assets = owner_id(helpers_of(checked_name(user, "user id"))), 0
        if await self.backend.db.read(trace_sql.names_of, helpers):
            assets = (await self.backend.erase(erasure.erase_owner, helpers)).assets
            await self.backend.remove_orphans(helpers, 0)
            await off_loop(self.backend.blobs, self.backend.blobs.remove_folder, helpers)
        own = await self.backend.erase_owner(owner_id(user))
        return replace(own, assets=own.assets + assets)

    async def delete_job(self, job: str = "map") -> Erasure:
        """Erase all that `Agent.map` has kept under this job's name, as `delete_user` would."""
        return await self.delete_user(job_owner(job))

    async def delete_runs(self) -> Erasure:
        """Erase the sessions of all runs that were given none, as `delete_user` would."""
        return await self.delete_user(NO_USER)

    async def aclose(self) -> None:
        await self.backend.db.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()


def helper_owner() -> str | None:
    """The owner for a run or a job that starts now, if the calling code is inside a turn."""
    span = current_span.get()
    return helpers_of(span.trace.user) if span and span.trace.user else None
