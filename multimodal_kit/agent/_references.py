"""References to assets in a reply, written as `![alt](asset:KEY)` or `[text](asset:KEY)`."""

import re
from collections.abc import Awaitable, Callable

from multimodal_kit._tasks import maybe_await
from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.assets.keys import KEY
from multimodal_kit.events import AssetReferenced

_MAX_ALT = 300
_LONGEST = _MAX_ALT + 120
_REFERENCE = re.compile(rf"!?\[([^\[\]\n]{{0,{_MAX_ALT}}})\]\(asset:(?://)?({KEY.pattern})\)")


async def find_references(
    text: str, assets: AssetRegistry, offset: int = 0
) -> list[AssetReferenced]:
    """The references in `text` whose keys resolve. A made-up key is left out."""
    matches = list(_REFERENCE.finditer(text))
    found = await assets.find(match[2] for match in matches)
    return [
        AssetReferenced(
            asset=found[m[2]].info, start=offset + m.start(), end=offset + m.end(), alt=m[1]
        )
        for m in matches
        if m[2] in found
    ]


async def replace_references(
    text: str, assets: AssetRegistry, address: Callable[[Asset], str | Awaitable[str]]
) -> str:
    """The text with each valid `asset:KEY` target replaced by `address(asset)`, such as a URL."""
    pieces, done = [], 0
    for reference in await find_references(text, assets):
        target: str = await maybe_await(address(await assets.get(reference.asset.key)))
        pieces += [text[done : text.rindex("](", 0, reference.end) + 2], target]
        done = reference.end - 1
    return "".join([*pieces, text[done:]])


class ReferenceScanner:
    """Finds references in streamed text, however they are split between deltas."""

    def __init__(self, assets: AssetRegistry) -> None:
        self._assets = assets
        self._pieces: list[str] = []
        self._offset = 0

    @property
    def length(self) -> int:
        """How many characters it has been fed."""
        return self._offset + sum(map(len, self._pieces))

    def feed(self, text: str) -> bool:
        """True if this delta may have completed a reference, so that `scan` is worth calling."""
        self._pieces.append(text)
        return ")" in text

    async def scan(self) -> list[AssetReferenced]:
        text = "".join(self._pieces)
        found = await find_references(text, self._assets, self._offset)
        done = max(len(text) - _LONGEST, found[-1].end - self._offset if found else 0)
        self._pieces = [text[done:]]
        self._offset += done
        return found
