"""Files as the parts of A2A messages, in both directions, for the client and the server alike.

It is imported only once the a2a extra is known to be there.
"""

from collections.abc import Iterable, Iterator

import filetype
from a2a.types import Part
from google.protobuf.json_format import MessageToDict
from pydantic_core import to_json

from multimodal_kit.assets import Asset, Media, file_name
from multimodal_kit.interop import exchange
from multimodal_kit.limits import MAX_INLINE_BYTES


async def file_parts(assets: Iterable[Asset], outgoing: exchange.OutgoingFiles) -> list[Part]:
    """A part for each asset: its bytes while they fit in one message, and after that a URL."""
    parts, room = [], MAX_INLINE_BYTES
    for asset in assets:
        part = Part(media_type=asset.mime_type, filename=asset.filename or file_name(asset))
        part.metadata.update({"key": asset.key})
        if asset.size <= room:
            part.raw, room = await asset.read(), room - asset.size
        else:
            part.url = await outgoing.url(asset)
        parts.append(part)
    return parts


def joined(parts: Iterable[Part]) -> Iterator[Part]:
    """An artifact's parts, with the chunks of a streamed text or file put together again."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _continues(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    for first, *rest in runs:
        if rest and first.HasField("text"):
            first.text += "".join(chunk.text for chunk in rest)
        elif rest:
            first.raw += b"".join(chunk.raw for chunk in rest)
        yield first


def _continues(first: Part, part: Part) -> bool:
    """Whether `part` is a further chunk of `first`.

    A finished task does not say which parts were appended. So a chunk is told by having the same
    name and type, and bytes that do not start a file of their own.
    """
    if not (first.HasField("raw") and part.HasField("raw")):
        return first.HasField("text") and part.HasField("text")
    if part.filename != first.filename or part.metadata or part.media_type != first.media_type:
        return False
    kind = filetype.guess_mime(first.raw[:300]) if first.raw else None
    return kind is not None and bool(not part.raw or filetype.guess_mime(part.raw[:300]) is None)


def inline(part: Part) -> str | Media:
    """The text, JSON or file in a part that is not a URL."""
    if part.HasField("raw"):
        return Media(part.raw, filename=part.filename or None, mime_type=part.media_type or None)
    return (
        to_json(_with_integers(MessageToDict(part.data))).decode()
        if part.HasField("data")
        else part.text
    )


def _with_integers(value: object) -> object:
    """Protobuf makes every number a float, and an order number should not read 1042.0."""
    if isinstance(value, dict):
        return {name: _with_integers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
