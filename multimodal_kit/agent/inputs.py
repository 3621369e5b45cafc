"""From what the caller passes to the user's message."""

from collections.abc import Sequence
from typing import TypeAlias

from multimodal_kit.agent.results import is_media
from multimodal_kit.assets import Asset, AssetRegistry, Media, MediaInput
from multimodal_kit.assets.source import as_media
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import ContentPart, TextPart, media_part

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


async def store_inputs(
    inputs: Sequence[str | Media], registry: AssetRegistry
) -> tuple[list[ContentPart], list[Asset]]:
    """The message's parts and its assets. If one file is refused, none is stored."""
    files = [item for item in inputs if isinstance(item, Media)]
    assets = await registry.add_all(files) if files else []
    stored = {
        item: media_part(asset.kind, asset.key, item.view)
        for item, asset in zip(files, assets, strict=True)
    }
    return [
        TextPart(text=item) if isinstance(item, str) else stored[item] for item in inputs
    ], assets
