"""The assets that a message names: by key, by file name, or by counting.

`recall/mentions.py` finds the numbers in the words. This module says which assets they stand for.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context.index import SessionIndex
from multimodal_kit.messages import AssetInfo
from multimodal_kit.recall import Mentions, fold

MAX_NAMED = 8
_KEY_LIKE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")


async def named_keys(
    text: str, index: SessionIndex, registry: AssetRegistry
) -> tuple[list[str], str]:
    """The assets that the text names by key or file name, and the folded text without the names."""
    words = dict.fromkeys(_KEY_LIKE.findall(text))
    if registry.library and (of_library := [word for word in words if word.startswith("asset_")]):
        for asset in (await registry.find(of_library[:MAX_NAMED])).values():
            index.add_asset(asset)
    named = {word: word for word in words if word in index.infos}
    folded = fold(text)
    for name, key in index.file_names.items():
        if name in folded and _whole_name(name).search(folded):
            named[name] = key
    for name in sorted(named, key=len, reverse=True):
        folded = _whole_name(name.lower()).sub(" ", folded)
    return list(named.values()), folded


def numbered_keys(
    mentions: Mentions, index: SessionIndex, is_current: Callable[[str], bool]
) -> Iterator[str]:
    """For "the first picture", "version 3" and "the original"."""
    infos = index.infos
    if mentions.pictures:
        # Deleted pictures keep their number, so that "the third" does not come to mean another.
        pictures = [key for key, it in index.appearances.items() if it.part.type == "image"]
        uploads = [key for key in pictures if key not in infos or not infos[key].tool]
        attached = sum(map(is_current, pictures))
        for number in mentions.pictures:
            counted = uploads if 0 < number <= len(uploads) else pictures
            # Beside several new pictures, "the second picture" is one of those.
            if attached < max(abs(number), 2) and 0 < abs(number) <= len(counted):
                yield counted[number - (number > 0)]
    if not (mentions.versions or mentions.original):
        return
    results = [key for key, info in infos.items() if info.tool and key in index.appearances]
    has_numbers = any(key.startswith("gen_v") for key in results)
    for number in mentions.versions if results else ():
        latest = infos[results[-1]]
        if number < 0:
            yield from [latest.key] if number == -1 else (latest.replaces or latest.parents)[:1]
        elif has_numbers:
            yield from (key for key in results if key.startswith(f"gen_v{number}_"))
        else:
            yield from results[number - 1 : number]
    if mentions.original and results:
        yield _ancestors(infos, results[-1])[-1]


def _ancestors(infos: Mapping[str, AssetInfo], key: str) -> list[str]:
    """The key, what it was made from, and so on back."""
    line = {key: None}
    while info := infos.get(key):
        earlier = info.parents
        if not earlier or earlier[0] in line:
            break
        line[key := earlier[0]] = None
    return list(line)


def _whole_name(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9_-]){re.escape(name)}(?![a-z0-9_-])")
