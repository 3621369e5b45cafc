"""Which files a provider's code gets.

Code works on the original, where the model reads only its text. The original is a further copy at
the provider, so only a file that the model is already being shown goes, and never one that the
application attached with a restriction.
"""

import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.history import EvictedRowsError, History
from multimodal_kit.context.policy import Target
from multimodal_kit.errors import UnsupportedMediaError
from multimodal_kit.messages import Attachment, Degradation, GenerateRequest, Message
from multimodal_kit.messages.message import with_provider_tools_as_text

_NOT_FOR_THE_MODEL = (labels.TOOLS_ONLY, labels.UNSHOWABLE)  # but code may well read them


async def with_sandbox_files(
    request: GenerateRequest, history: History, assets: Mapping[str, Asset], target: Target
) -> GenerateRequest:
    """The request with its `sandbox_files`, and a degradation for each that had to stay behind."""
    current = [ref for row in history.rows[history.turn_start :] for ref in row.refs]
    uploads = {ref.key for ref in current if ref.role == "user" and not ref.is_label_only}
    members = {key for asset in assets.values() for key in asset.info.members}
    shown = {sent.key for sent in request.sightings if sent.form != "label"}
    unread = {sent.key for sent in request.sightings if sent.reason in _NOT_FOR_THE_MODEL} - shown
    if target.policy.media == "current_turn":
        unread &= {ref.key for ref in current}
    data_files = {key for key in shown | unread if assets[key].kind in ("document", "file")}
    restricted = _restricted(data_files, history, assets)
    files, left_behind = dict[str, Attachment](), list[Degradation]()
    for key in dict.fromkeys(sent.key for sent in request.sightings):
        if key not in data_files:
            continue
        asset = assets[key]
        if (obstacle := _obstacle(asset, key in restricted, target)) is None:
            name = _filename(asset)
            copies = asset.uploads(f"sandbox/{name}")
            files[key] = Attachment(await asset.read(), asset.mime_type, name, uploads=copies)
        elif key in unread & uploads - members and asset.kind not in _own_tools_take(request):
            raise UnsupportedMediaError(
                f"Nothing can read {key} ({asset.mime_type}), not even CodeExecution(): {obstacle}. "
                "Convert it, or give the agent a tool with an Asset parameter."
            )
        elif key in shown or key not in restricted:
            reason = f"The provider's code did not get this file: {obstacle}."
            left_behind.append(
                Degradation(kind="omitted", reason=reason, key=key, model=target.model)
            )
    # That the model cannot read a file is no loss if its code can.
    kept = [step for step in request.degradations if not (step.key in unread and step.key in files)]
    messages = _without_stale_sandboxes(request.messages, history, assets)
    return replace(
        request, messages=messages, sandbox_files=files, degradations=[*kept, *left_behind]
    )


def _without_stale_sandboxes(
    messages: Sequence[Message], history: History, assets: Mapping[str, Asset]
) -> list[Message]:
    """Leave any sandbox that holds a file which is erased or has left the conversation.

    Its code could still read the file. With its steps as text, the provider starts a new one.
    """
    stale = {
        sandbox["id"]
        for row in history.rows
        if (sandbox := _sandbox_of(row.message))
        and not all(key in assets for key in (*sandbox["keys"], *(ref.key for ref in row.refs)))
    }
    return [
        with_provider_tools_as_text(message) if _sandbox_of(message).get("id") in stale else message
        for message in messages
    ]


def _sandbox_of(message: Message) -> dict[str, Any]:
    """The `id` of the sandbox that an answer used and the `keys` that it was given, if it had one."""
    echoes = (part.echo for part in message.parts if part.type == "provider_tool" and part.echo)
    return next((echo.data["sandbox"] for echo in echoes if "sandbox" in echo.data), {})


def _restricted(keys: set[str], history: History, assets: Mapping[str, Asset]) -> set[str]:
    """What was attached as a label, or by some of its pages. A later look does not change that."""
    refs = [ref for row in history.rows for ref in row.refs if not ref.looked_at]
    if history.evicted_until and keys - {ref.key for ref in refs}:
        raise EvictedRowsError  # how it was attached is in a row that memory no longer holds
    found = {r.key for r in refs if r.is_label_only or (r.part.view and r.part.view.pages)}
    return found.union(*(assets[key].info.members for key in found & assets.keys()))


def _own_tools_take(request: GenerateRequest) -> set[str]:
    return {kind for tool in request.tools for kind in tool.takes_media}


def _obstacle(asset: Asset, is_restricted: bool, target: Target) -> str | None:
    types, most = target.capabilities.sandbox_types, target.capabilities.max_sandbox_bytes
    if is_restricted:
        return "it was attached as a label, or only in part"
    if asset.info.this_turn_only:
        return "it is for this turn only, and a sandbox would keep it longer"
    if types is not None and asset.mime_type not in types:
        return f"its sandbox takes only {', '.join(types)}"
    return f"its sandbox takes {most:,} bytes at most" if asset.size > most else None


def _filename(asset: Asset) -> str:
    """The key, by which the model knows the file, with the ending that its code needs."""
    suffix = PurePosixPath(asset.filename or "").suffix.lower()
    if not re.fullmatch(r"\.[a-z0-9]{1,10}", suffix):
        suffix = mimetypes.guess_extension(asset.mime_type) or ""
    return asset.key + suffix
