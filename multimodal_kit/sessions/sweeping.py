"""Clearing away what has expired, and what killed workers left behind."""

from dataclasses import dataclass

from multimodal_kit.assets import Vault
from multimodal_kit.storage import erasure, lapsed_rows

_BATCH = 500


@dataclass
class Swept:
    """How many of each a sweep removed."""

    assets: int = 0
    sessions: int = 0
    traces: int = 0
    """Apart from those that went with their sessions."""
    orphans: int = 0
    """Blobs that no row named."""


async def sweep(vault: Vault, grace: float) -> Swept:
    swept = Swept()
    while await expire(vault, swept, _BATCH):
        pass
    swept.orphans = await vault.remove_erased(None) + await vault.remove_orphans(None, grace)
    await vault.provider_files.remove_pending()
    return swept


async def expire(vault: Vault, swept: Swept, most: int) -> bool:
    """Erase up to about `most` lapsed assets, sessions and traces. True if there may be more."""
    db, limits = vault.db, vault.limits
    lapsed, idle, traces = await db.read(lapsed_rows.spaces_with_keys, most), list[str](), 0
    done = [await vault.erase_rows(erasure.erase_lapsed_keys, space) for space in set(lapsed)]
    if limits.session_retention is not None:
        idle, since = await db.read(lapsed_rows.sessions, limits.session_retention, most)
        done += [await vault.erase_rows(erasure.erase_space, space, since) for space in idle]
    if limits.trace_retention is not None:
        traces = await db.write(lapsed_rows.delete_traces, limits.trace_retention, most)
    for owner_id in {erased.owner_id for erased in done}:
        await vault.remove_erased(owner_id)
    if done or traces:
        await db.scrub(thorough=False)
    if done:
        await vault.provider_files.remove_pending()
    swept.assets += sum(erased.keys for erased in done)
    swept.sessions += sum(len(erased.spaces) for erased in done)
    swept.traces += traces
    return max(len(lapsed), len(idle), traces) >= most
