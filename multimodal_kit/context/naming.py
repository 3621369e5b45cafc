"""The assets and places that a message names: by key, by file name, by title or by counting.

`recall/mentions.py` finds the numbers in the words. This module says which assets they stand for,
and to which document or recording each page and time belongs.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context.index import SessionIndex
from multimodal_kit.messages import AssetInfo, View
from multimodal_kit.recall import BLANK, NamedPart, Query, fold, mentions_in

MAX_NAMED, MAX_PAGES, MAX_STRETCHES = 8, 12, 4
_KEY_LIKE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_SPACES = re.compile(r"\s{2,}")
_AS_A_TOPIC = re.compile(r"\b(?:about|regarding|mentions?|uber|sobre|про|об?)(?: \w{1,3})? $")


async def add_named_of_library(text: str, index: SessionIndex, registry: AssetRegistry) -> None:
    """The index takes in a library's assets only as they are named."""
    keys = [word for word in dict.fromkeys(_KEY_LIKE.findall(text)) if word.startswith("asset_")]
    if registry.library and keys:
        for asset in (await registry.find(keys[: MAX_NAMED + 1])).values():
            index.add_asset(asset)


class Naming:
    """What one message names. `appeared_this_turn` says whether an asset came with it."""

    def __init__(
        self, text: str, index: SessionIndex, appeared_this_turn: Callable[[str], bool]
    ) -> None:
        self._index, self._appeared_this_turn = index, appeared_this_turn
        self._names: list[tuple[int, str]] = []  # positions in the message, and keys
        kinds = {info.kind for info in index.infos.values()}
        self.mentions = mentions_in(
            self._take_names(_SPACES.sub(" ", text)),
            pages="document" in kinds,
            times=not kinds.isdisjoint(("audio", "video")),
            versions=any(info.tool for info in index.infos.values()),
        )
        self._names += self._documents()
        keys = (key for _, key in sorted(self._names, key=lambda name: name[0]))
        self.keys = list(dict.fromkeys([*keys, *self._pictures(), *self._versions()]))
        titles = list(self._titles()) if self.mentions.places or self.mentions.whole else []
        self.titled = list(dict.fromkeys(key for _, key in titles))
        """Files that a word of their name points at, as "the lease" does at lease_2024.pdf."""
        self._names += titles
        self.losses: list[str] = []
        """What `views` could not give."""

    def views(
        self, likely: Sequence[str], last_pages: Mapping[str, Sequence[int]]
    ) -> list[tuple[str, View]]:
        """The pages and times that it names, each with its asset's key.

        One that stands beside no name belongs to the first of `likely` that has such a place.
        `last_pages` are those that "the next page" goes on from.
        """
        pages, stretches = dict[str, set[int]](), dict[tuple[str, tuple[float, float]], None]()
        infos = [self._index.infos[key] for key in likely]
        documents = [info for info in infos if info.kind == "document"]
        paged = [place for place in self.mentions.places if place.seconds is None]
        for place, named in self._beside_names(paged, documents):
            found = [(it.key, _pages_in(it, place, last_pages)) for it in named or documents]
            found = [(key, numbers) for key, numbers in found if numbers][: len(named) or 1]
            for key, numbers in found:
                pages.setdefault(key, set()).update(numbers)
            if documents and place.pages and not found:
                which = named[0].key if named else "any document"
                self.losses.append(
                    f"The message names page {place.pages[0]}, which is not in {which}."
                )
        recordings = [info for info in infos if info.kind in ("audio", "video")]
        timed = [place for place in self.mentions.places if place.seconds]
        for place, named in self._beside_names(timed, recordings):
            having = [(it.key, s) for it in named or recordings if (s := _stretch_in(it, place))]
            stretches |= dict.fromkeys(having[: len(named) or 1])
        if len(stretches) > MAX_STRETCHES or any(len(each) > MAX_PAGES for each in pages.values()):
            self.losses.append(
                f"Of what the message names, only the first {MAX_PAGES} pages of a document and "
                f"{MAX_STRETCHES} stretches of time are brought back."
            )
        return [
            *((key, View(pages=tuple(sorted(each)[:MAX_PAGES]))) for key, each in pages.items()),
            *((key, View(seconds=each)) for key, each in list(stretches)[:MAX_STRETCHES]),
        ]

    def _beside_names(
        self, places: Sequence[NamedPart], assets: Sequence[AssetInfo]
    ) -> Iterator[tuple[NamedPart, list[AssetInfo]]]:
        """Each place with the assets that are named beside it.

        A message puts its names either after their places, as in "page 3 of a.pdf and page 5 of
        b.pdf", or before them. Whichever comes first in it tells which.
        """
        infos = {info.key: info for info in assets}
        items: list[tuple[int, NamedPart | str]] = [(place.at, place) for place in places]
        items += [(at, key) for at, key in self._names if key in infos]
        in_order = (item for _, item in sorted(items, key=lambda each: each[0]))
        runs = [list(run) for _, run in groupby(in_order, lambda item: isinstance(item, NamedPart))]
        for number, run in enumerate(runs):
            beside = number + 1 if number % 2 == 0 and number + 1 < len(runs) else number - 1
            keys = dict.fromkeys(runs[beside]) if len(runs) > 1 else {}
            named = [infos[key] for key in keys if isinstance(key, str)]
            yield from ((place, named) for place in run if isinstance(place, NamedPart))

    def _take_names(self, text: str) -> str:
        """Note the keys and file names, and return the folded text without them."""
        index, folded = self._index, fold(text)
        words = set(_KEY_LIKE.findall(text))
        names = {key.lower(): key for key in index.infos if key in words or key.upper() in words}
        names |= {name: key for name, key in index.file_names.items() if name in folded}
        for name in sorted(names, key=len, reverse=True):
            pattern = _whole_name(name)
            self._names += [(match.start(), names[name]) for match in pattern.finditer(folded)]
            folded = pattern.sub(BLANK * len(name), folded)
        return folded

    def _titles(self) -> Iterator[tuple[int, str]]:
        words = {
            key: {term.word for term in Query.of(info.filename.rpartition(".")[0]).terms}
            for key, info in self._index.infos.items()
            if info.filename and info.kind in ("document", "audio", "video")
        }
        uses, text = Counter(word for each in words.values() for word in each), self.mentions.rest
        for key, each in words.items():
            for word in sorted(w for w in each if uses[w] == 1 and len(w) > 1 + w.isascii()):
                for match in _whole_name(word).finditer(text) if word in text else ():
                    # "What does page 3 say about insurance?" is not about insurance.pdf.
                    if not _AS_A_TOPIC.search(text[max(match.start() - 20, 0) : match.start()]):
                        yield match.start(), key

    def _of_kind(self, kind: str) -> list[str]:
        """Deleted ones keep their number, so that "the third" does not come to mean another."""
        return [key for key, it in self._index.appearances.items() if it.part.type == kind]

    def _documents(self) -> Iterator[tuple[int, str]]:
        documents = self._of_kind("document") if self.mentions.documents else []
        attached = list(filter(self._appeared_this_turn, documents))
        for at, number in dict.fromkeys(self.mentions.documents):
            counted = attached if len(attached) >= max(abs(number), 2) else documents
            if not number:
                yield from ((at, key) for key in reversed(counted))
            elif abs(number) <= len(counted):
                yield at, counted[number - (number > 0)]

    def _pictures(self) -> Iterator[str]:
        infos, pictures = (
            self._index.infos,
            self._of_kind("image") if self.mentions.pictures else [],
        )
        uploads = [key for key in pictures if key not in infos or not infos[key].tool]
        attached = sum(map(self._appeared_this_turn, pictures))
        for number in self.mentions.pictures:
            counted = uploads if 0 < number <= len(uploads) else pictures
            # Beside several new pictures, "the second picture" is one of those.
            if attached < max(abs(number), 2) and 0 < abs(number) <= len(counted):
                yield counted[number - (number > 0)]

    def _versions(self) -> Iterator[str]:
        index, mentions = self._index, self.mentions
        if not (mentions.versions or mentions.original):
            return
        results = [
            key for key, info in index.infos.items() if info.tool and key in index.appearances
        ]
        if not results:
            return
        has_numbers = any(key.startswith("gen_v") for key in results)
        for number in dict.fromkeys(mentions.versions):
            if number < 0:
                line = _line_back(index.infos, results[-1], lambda it: it.replaces or it.parents)
                yield from line[-number - 1 : -number]
            elif has_numbers:
                yield from (key for key in results if key.startswith(f"gen_v{number}_"))
            else:
                yield from results[number - 1 : number]
        if mentions.original:
            yield _line_back(index.infos, results[-1], lambda it: it.parents)[-1]


def other_versions(index: SessionIndex, named: Sequence[str]) -> set[str]:
    """The results in the same lines of edits as these versions, or as were made from these uploads.

    A message that names one version has said which it means, whatever words the others share.
    """
    results = {key: info for key, info in index.infos.items() if info.tool} if named else {}
    lines = {
        index.lines[key]
        for key, info in results.items()
        if key in named or not set(named).isdisjoint(info.parents)
    }
    return {key for key in results if index.lines[key] in lines}


def _pages_in(
    info: AssetInfo, place: NamedPart, last_pages: Mapping[str, Sequence[int]]
) -> list[int]:
    count, last = info.pages or 1, last_pages.get(info.key)
    pages = [page + (count + 1) * (page < 0) for page in place.pages]
    if place.step and last:
        pages.append((max(last) if place.step > 0 else min(last)) + place.step)
    return [page for page in pages if 0 < page <= count]


def _stretch_in(info: AssetInfo, place: NamedPart) -> tuple[float, float] | None:
    (start, end), duration = place.seconds or (0, 0), info.duration or 0
    if start < 0:
        start, end = max(duration + start, 0), duration
    return (start, min(end, duration)) if start < min(end, duration) else None


def _line_back(
    infos: Mapping[str, AssetInfo], key: str, before: Callable[[AssetInfo], Sequence[str]]
) -> list[str]:
    """The key, what came before it, and so on back."""
    line = {key: None}
    while info := infos.get(key):
        earlier = before(info)
        if not earlier or earlier[0] in line:
            break
        line[key := earlier[0]] = None
    return list(line)


def _whole_name(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z0-9_-]){re.escape(name)}(?![a-z0-9_-])")
