"""Stores what a model made: its pictures and speech, and the files of the provider's sandbox.

OpenAI's models link to a file that they made by its path in the sandbox, which leads nowhere. Only
here is the file's key known, so this is where such a link becomes `asset:KEY`.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.errors import LimitError, MediaError, ProviderError
from multimodal_kit.messages import (
    Attachment,
    ContentPart,
    GenerateResponse,
    MediaPart,
    Message,
    TextPart,
)

# A link's target may have spaces and one level of brackets. A bare path ends at a space.
_SANDBOX_LINK = re.compile(
    r"(?<=\]\()sandbox:(?:[^()\n]|\([^()\n]{0,200}\)){1,1000}(?=\))"
    r"|sandbox:/[^\s()<>\"'`*]{0,1000}\w"
)


async def with_stored_media(response: GenerateResponse, assets: AssetRegistry) -> Message:
    """The response's message, with the model's own media stored under real keys and its sources named.

    A sandbox's file that the registry refuses is left out, so that the answer is not lost with it.
    """
    parts: list[ContentPart] = []
    keys: dict[str, list[str | None]] = {}
    for part in response.message.parts:
        if isinstance(part, MediaPart) and (made := response.media.get(part.key)):
            try:
                asset = await _stored(made, assets)
            except (MediaError, LimitError):
                if made.filename is None:
                    raise
                keys.setdefault(made.filename, []).append(None)
                if made.held_at:  # it has no asset to be erased with
                    host, copy = made.held_at
                    with suppress(ProviderError):
                        await host.delete_file(copy)
                continue
            keys.setdefault(made.filename or "", []).append(asset.key)
            part = asset.part.model_copy(update={"echo": part.echo})
        parts.append(part)
    cited = await assets.find(each.key for each in response.message.citations if each.key)
    by_path = _keys_by_path(parts, keys) if keys else {}
    linked = (_linked(_titled(p, cited), by_path) if p.type == "text" else p for p in parts)
    return response.message.model_copy(update={"parts": tuple(linked)})


async def _stored(made: Attachment, assets: AssetRegistry) -> Asset:
    parents = await assets.find(made.parents) if made.parents else {}
    add = partial(assets.add, parents=list(parents.values()), tool="model")
    try:
        asset = await add(
            Media(made.data, mime_type=made.mime_type, filename=made.filename, replaces=None)
        )
    except MediaError:
        if not made.filename:
            raise
        # Code may write anything under any ending, such as CSV as .xlsx, so let the bytes decide.
        asset = await add(Media(made.data, filename=made.filename.replace(".", "_"), replaces=None))
    if made.held_at:
        await asset.uploads(f"made/{made.held_at[1].id}").put(*made.held_at)
    return asset


def _titled(part: TextPart, cited: Mapping[str, Asset]) -> TextPart:
    """A provider knows a document only by its place in the request, and so cannot give its name."""
    if not (cited and part.citations):
        return part
    citations = tuple(
        each.model_copy(update={"title": cited[each.key].filename or each.key})
        if each.key and each.key in cited
        else each
        for each in part.citations
    )
    return part.model_copy(update={"citations": citations})


def _keys_by_path(
    parts: Sequence[ContentPart], keys: Mapping[str, Sequence[str | None]]
) -> dict[str, str | None]:
    """The key for each path that the text links to. `keys` has those of each file name, in order.

    A provider gives a file's name without its folder, so files of one name are matched to their
    paths by order. If one of them is missing, their links stay dead, since any could be wrong.
    """
    links = (link for p in parts if p.type == "text" for link in _SANDBOX_LINK.findall(p.text))
    by_name: dict[str, list[str]] = {}
    for path in dict.fromkeys(map(unquote, links)):
        by_name.setdefault(path.rpartition("/")[2], []).append(path)
    found: dict[str, str | None] = {}
    for name, paths in by_name.items():
        made = keys.get(name, ()) if name else ()
        if len(paths) == 1:  # it may have been written more than once
            made = made[-1:]
        if len(made) == len(paths):
            found.update(zip(paths, made, strict=True))
    return found


def _linked(part: TextPart, keys: Mapping[str, str | None]) -> TextPart:
    """The part with its links to made files rewritten, and its citations moved to match."""
    edits = [
        (link.start(), link.end(), f"asset:{key}")
        for link in _SANDBOX_LINK.finditer(part.text)
        if (key := keys.get(unquote(link[0])))
    ]
    if not edits:
        return part

    def moved(index: int) -> int:
        return index + sum(len(new) - (end - start) for start, end, new in edits if end <= index)

    text = part.text
    for start, end, new in reversed(edits):
        text = text[:start] + new + text[end:]
    citations = part.citations and tuple(
        each.model_copy(update={"start": moved(each.start), "end": moved(each.end)})
        for each in part.citations
    )
    return part.model_copy(update={"text": text, "citations": citations})
