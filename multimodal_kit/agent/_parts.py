"""From Python values to the parts of a message: a caller's prompt, and a tool's result."""

from collections.abc import Mapping, Sequence, ValuesView
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeAlias

from pydantic import BaseModel
from pydantic_core import to_json

from multimodal_kit.agent._schemas import children
from multimodal_kit.assets import Asset, AssetRegistry, Media, MediaInput
from multimodal_kit.assets.source import as_media, is_raw_media
from multimodal_kit.context import labels
from multimodal_kit.errors import HistoryError, ToolError
from multimodal_kit.messages import (
    AnyMediaPart,
    MediaPart,
    ResultPart,
    TextPart,
    media_part,
)

_MAX_DEPTH = 100


class Delegated(list[object]):
    """A sub-agent's answer and then its assets, which are new although they are stored already."""

    def __init__(self, answer: str, assets: Sequence[Asset]) -> None:
        super().__init__([answer, *assets])
        self.assets = assets


class DelegationError(ToolError):
    """A sub-agent's failure, with the assets that it had made by then."""

    def __init__(self, cause: Exception, assets: Sequence[Asset]) -> None:
        made = f"It had made {', '.join(asset.key for asset in assets)}. " if assets else ""
        super().__init__(f"The helper failed. {made}{type(cause).__name__}: {cause}")
        self.cause, self.assets = cause, assets


def is_media(value: object) -> bool:
    return isinstance(value, Media | Asset) or is_raw_media(value)


async def result_parts(
    value: object,
    registry: AssetRegistry,
    *,
    tool: str,
    parents: Sequence[Asset],
    replaces: Sequence[str] | None,
    max_characters: int,
) -> tuple[list[ResultPart], list[Asset]]:
    """The result's parts, with each piece of media in it stored under a key, and the new assets."""
    found = {id(item): as_media(item) for item in media_in(value, 0)}
    items = [
        replace(item, replaces=replaces) if replaces is not None and item.replaces is True else item
        for item in found.values()
    ]
    assets = await registry.add_all(items, parents=parents, tool=tool) if items else []
    stored = {
        identity: media_part(asset.kind, asset.key, item.view)
        for identity, item, asset in zip(found, items, assets, strict=True)
    }
    parts = [_limited(part, max_characters) for part in _parts(value, stored)]
    if aliases := {
        item.alias: it.key for item, it in zip(items, assets, strict=True) if item.alias
    }:
        parts.append(TextPart(text=labels.aliases_note(aliases)))
    return parts, [
        asset for item, asset in zip(items, assets, strict=True) if asset is not item.source
    ]


def _parts(value: Any, stored: Mapping[int, AnyMediaPart]) -> list[Any]:
    """Text and media, alone or in a flat list, stand as they are. Anything else becomes JSON."""
    listed = value if isinstance(value, list | tuple) else [value]
    parts = [TextPart(text=x) if isinstance(x, str) else stored.get(id(x), x) for x in listed]
    has_media = any(isinstance(part, MediaPart) for part in parts)
    if (has_media or isinstance(value, str)) and all(
        isinstance(p, TextPart | MediaPart) for p in parts
    ):
        return parts
    plain = _swapped(value, stored) if stored else value
    return [
        TextPart(text=to_json(plain, fallback=_plain, inf_nan_mode="strings").decode()),
        *stored.values(),
    ]


def _plain(value: Any) -> Any:
    """What JSON lacks. The `str` of a table or an array would leave out most of it."""
    for method in ("to_csv", "to_dicts", "tolist"):  # pandas, Polars and NumPy
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "keys"):  # a database's row
        return dict(value)
    return list(value) if isinstance(value, ValuesView) else str(value)


def _limited(part: ResultPart, limit: int) -> ResultPart:
    if part.type != "text":
        return part
    text = part.text.encode(errors="replace").decode() or "(empty)"
    if len(text) > limit:
        raise ToolError(
            f"The output of {len(text):,} characters is over the limit of "
            f"{limit:,} (Agent's max_tool_output). Ask for less."
        )
    return TextPart(text=text)


def media_in(value: object, depth: int) -> list[Any]:
    if value is None or isinstance(value, str | int | float):
        return []
    if is_media(value):
        return [] if value == b"" else [value]  # such as a command's empty stderr
    if depth > _MAX_DEPTH:
        raise ToolError(f"The result is nested over {_MAX_DEPTH} deep, or in a circle.")
    inside = _public_fields(value).values() if isinstance(value, BaseModel) else children(value)
    return [item for child in inside for item in media_in(child, depth + 1)]


def _swapped(value: Any, stored: Mapping[int, AnyMediaPart]) -> Any:
    if id(value) in stored:
        return stored[id(value)].key
    if not media_in(value, 0):
        return value
    if isinstance(value, BaseModel):
        value = _public_fields(value)
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _swapped(child, stored) for name, child in value.items()}
    return [_swapped(child, stored) for child in value]


def _public_fields(model: BaseModel) -> dict[str, Any]:
    declared = type(model).model_fields
    return {
        name: value for name, value in model if not (name in declared and declared[name].exclude)
    }


Prompt: TypeAlias = "str | MediaInput | Sequence[str | MediaInput]"


def gather_inputs(prompt: Prompt, media: Sequence[MediaInput]) -> list[str | Media]:
    if any(isinstance(item, str) for item in media):
        raise TypeError(
            "A str is always text, so it cannot be among the media. For a file pass Path(name), "
            "for a URL Media.from_url(url), and for more text a list as the prompt."
        )
    items = [*(prompt if isinstance(prompt, list | tuple) else [prompt]), *media]
    for item in items:
        if not isinstance(item, str) and not is_media(item):
            raise TypeError(
                f"{type(item).__name__} is neither text nor media. Pass a str, Path, bytes, binary file, "
                "PIL image, Media or Asset; spread a list of media with *."
            )
    inputs = [
        x if isinstance(x, str) else as_media(x)
        for x in items
        if not isinstance(x, str) or x.strip()
    ]
    if not inputs:
        raise HistoryError("The prompt is empty. Give text, media or both.")
    return inputs
