"""A session's index: its messages, and what was said around each of its assets.

It is built when something first leaves the model's view, and then takes in only what is new. It is
kept in memory with the session and never stored. `recall.py` chooses from it, and `search` here
serves `search_history` from the same text with the same ranking.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from typing import NamedTuple

from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.asset_text import CAPTION, AssetText, AssetTexts, TextReader
from multimodal_kit.context.history import EvictedRowsError, History
from multimodal_kit.context.rows import HistoryMessage, prompt_of
from multimodal_kit.messages import AnyMediaPart, AssetInfo, Role, SearchHit, SearchResult
from multimodal_kit.recall import Corpus, Query, Ranking, SemanticRanker, best_stretch, fold

_OWN_TOOLS = ("search_history", "list_assets")
_PASSAGE, _OVERLAP = 1500, 100  # characters of a long message
_MANY_ROWS = 200  # more would keep the event loop busy for too long
_HIT_LENGTH = 300
_LEADING_UP, _GOING_ON = 0.45, 0.55


@dataclass(slots=True)
class Appearance:
    """How an asset has appeared in the messages."""

    part: AnyMediaPart
    is_hidden: bool
    """It was sent as a label only, so recall neither reads nor attaches it."""
    is_partial: bool
    """Only some pages, a region or a stretch of it were ever attached, and the rest stays unread."""
    prompt: str
    row: int
    turns: list[int] = field(default_factory=list)
    """The numbers of the turns that it was attached in."""
    is_talked_about: bool | None = None
    """Whether enough was said in them to find it by. `None` until that is asked."""


class Source(NamedTuple):
    """A corpus, and the id of the content or session under which its vectors are stored."""

    corpus: Corpus
    stored_under: str | None = None


class SessionIndex:
    def __init__(self, texts: AssetTexts) -> None:
        self._shared_texts = texts
        self._reset(0)
        self.readings_left: tuple[int, int] = (-1, 0)
        """For the turn that starts at this row, how many more readings recall may ask for."""

    def _reset(self, edits: int) -> None:
        self._edits, self._rows_with_text, self._rows_with_media = edits, 0, 0
        self.messages = Corpus(grows=True)
        """Each passage's place is its message's index."""
        self.roles: list[Role] = []
        self.turns: list[int] = []
        """For each passage, its role and the number of its turn."""
        self.turn_numbers: dict[int, int] = {}
        """By the index of a turn's first message."""
        self.appearances: dict[str, Appearance] = {}
        self.keys_by_turn: dict[int, list[str]] = {}
        self._texts: dict[str, AssetText] = {}
        self._described: list[tuple[tuple[str, float], ...]] = []
        self.forget_assets()

    def forget_assets_of(self, owner_id: str | None) -> None:
        """`None` stands for any owner."""
        if owner_id is None or owner_id in self._owners:
            self.forget_assets()

    def forget_assets(self) -> None:
        """After an erasure. What is still stored is looked up again on the next use."""
        self._owners: set[str] = set()
        self.infos: dict[str, AssetInfo] = {}
        self.content_ids: dict[str, str] = {}
        self.names = Corpus(grows=True)
        """File names, descriptions and prompts. A passage's place is an index into `named_keys`."""
        self.named_keys: list[str] = []
        self.file_names: dict[str, str] = {}
        """The key for each folded name. Of equal names, the latest wins."""
        self.lines: dict[str, str] = {}
        """For each key, the first of the results that replaced one another up to it."""
        self._not_looked_up = list(self.appearances)

    async def catch_up(self, history: History, registry: AssetRegistry, end: int) -> None:
        """Take in all media, and the text of the messages before `end`."""
        if history.edits != self._edits:
            if history.first_edited_row(self._edits) < self._rows_with_text:
                self._reset(history.edits)
            self._edits = history.edits
        if self._rows_with_text < history.evicted_until:
            raise EvictedRowsError
        for row in history.rows[self._rows_with_media :]:
            self._add_media(row)
        self._rows_with_media = len(history.rows)
        while self._rows_with_text < end:
            for row in history.rows[
                self._rows_with_text : min(end, self._rows_with_text + _MANY_ROWS)
            ]:
                self._add_text(row)
            if self._rows_with_text < end:
                await asyncio.sleep(0)
        if keys := list(self._not_looked_up):
            found = await registry.find(keys)
            self._not_looked_up = []
            for key in keys:
                if key in found:
                    self.add_asset(found[key])

    def add_asset(self, asset: Asset) -> None:
        if asset.key in self.infos:
            return
        self.infos[asset.key], self.content_ids[asset.key] = asset.info, asset.content_id
        self._owners.add(asset.registry.namespace.owner_id)
        appearance = self.appearances.get(asset.key)
        name = (asset.filename or "").rpartition(".")[0] or asset.filename
        if asset.filename and name:
            # Without its extension it must be no ordinary word, or "report" would name a file.
            short = [name] if len(name) > 4 and not name.isalpha() else []
            full = [asset.filename] if name != asset.filename else []
            self.file_names |= dict.fromkeys(map(fold, [*full, *short]), asset.key)
        replaced = asset.info.replaces
        self.lines[asset.key] = self.lines.get(replaced[0], replaced[0]) if replaced else asset.key
        said = [name, asset.description or (appearance.prompt if appearance else None)]
        self.names.add(len(self.named_keys), " ".join(filter(None, said)))
        self.named_keys.append(asset.key)

    def text_of(self, key: str) -> AssetText:
        """What has been read of an asset that `infos` has; it may be nothing yet."""
        content_id = self.content_ids[key]
        if content_id not in self._texts:
            self._texts[content_id] = self._shared_texts.of(content_id)
        return self._texts[content_id]

    def read_text_of(self, key: str) -> AssetText | None:
        """`text_of`, if anything has been read that recall may use."""
        text = self._texts.get(self.content_ids.get(key, ""))
        return (
            text if text and (text.corpus or text.sections) and not self.is_partial(key) else None
        )

    def is_partial(self, key: str) -> bool:
        return key in self.appearances and self.appearances[key].is_partial

    def assets_described(self) -> Sequence[Sequence[tuple[str, float]]]:
        """For each passage of the messages, the assets that it may speak of, and how surely.

        A turn with media is about that. One without may lead up to the next turn's, or go on about
        the last one's.
        """
        described, by_turn = self._described, self.keys_by_turn
        # The latest turn's passages are done again, as the turn after it may have gained media.
        del described[bisect_left(self.turns, self.turns[len(described) - 1]) if described else 0 :]
        for turn in self.turns[len(described) :]:
            nearby = [(turn + 1, _LEADING_UP), (turn - 1, _GOING_ON)]
            shares = [(turn, 1.0)] if turn in by_turn else nearby
            described.append(tuple((k, share) for at, share in shares for k in by_turn.get(at, ())))
        return described

    def said_in(self, turn: int, role: Role | None = None) -> str:
        """The text of a turn that has been taken in."""
        passages = range(bisect_left(self.turns, turn), bisect_left(self.turns, turn + 1))
        return " ".join(self.messages.texts[p] for p in passages if role in (None, self.roles[p]))

    def _add_media(self, row: HistoryMessage) -> None:
        turn = self.turn_numbers.setdefault(row.turn, len(self.turn_numbers))
        for ref in row.refs:
            if ref.looked_at:
                continue
            if (earlier := self.appearances.get(ref.key)) is None:
                self._not_looked_up.append(ref.key)
            turns, prompt = (earlier.turns, earlier.prompt) if earlier else ([], ref.prompt)
            was_whole = earlier is not None and not (earlier.is_partial or earlier.is_hidden)
            self.appearances[ref.key] = Appearance(
                ref.part,
                ref.is_label_only,
                not (ref.is_whole or was_whole),
                prompt,
                row.index,
                [*turns, turn],
            )
            self.keys_by_turn.setdefault(turn, []).append(ref.key)

    def _add_text(self, row: HistoryMessage) -> None:
        self._rows_with_text, message = row.index + 1, row.message
        is_own = row.is_internal or any(r.name in _OWN_TOOLS for r in message.tool_results)
        if message.role == "system" or is_own or row.withdrawn:
            return
        calls = (call for call in message.tool_calls if call.name not in _OWN_TOOLS)
        text = " ".join([message.text, *map(prompt_of, calls)]).strip()
        for start in range(0, max(len(text) - _OVERLAP, 1), _PASSAGE - _OVERLAP):
            self.messages.add(row.index, text[start : start + _PASSAGE])
        added = len(self.messages) - len(self.roles)
        self.roles += [message.role] * added
        self.turns += [self.turn_numbers[row.turn]] * added

    async def search(
        self,
        text: str,
        assets: Sequence[Asset],
        registry: AssetRegistry,
        reader: TextReader,
        meaning: SemanticRanker | None,
        *,
        with_messages: bool,
        limit: int,
    ) -> SearchResult:
        """The best passages of these assets, each cut to the stretch that matters."""
        names, sources, nothing = Corpus(), list[Source](), Source(Corpus())
        for number, asset in enumerate(assets):
            if number and number % _MANY_ROWS == 0:
                await asyncio.sleep(0)
            names.add(number, " ".join(filter(None, [asset.filename, asset.description])))
            read = self._shared_texts.of(asset.content_id)
            if asset.kind != "file" and reader.has_work(asset.kind, read):
                await reader.read(asset, read)
            if read.unread is not None or read.corpus:  # a library may hold many unread pictures
                self._shared_texts.keep(asset.content_id, read)
            sources.append(Source(read.corpus, asset.content_id) if read.corpus else nothing)
        messages = Source(self.messages if with_messages else Corpus(), registry.namespace.id)
        sources += [Source(names), messages]
        query = Query.of(text, self.messages.has_word, keep_all_if_none=True)
        ranking = await rank(query, sources, registry, meaning)
        scores = ranking.scores()

        def hits() -> Iterator[SearchHit]:
            for passage in nlargest(limit, scores, key=scores.__getitem__):
                source, index = ranking.locate(passage)
                place = sources[source].corpus.places[index]
                if source < len(assets):
                    where = _place_in(assets[source].info, place)
                else:
                    where = assets[place].key if source == len(assets) else self.place_of(index)
                yield SearchHit(where, best_stretch(query, ranking.text(passage), _HIT_LENGTH))

        return SearchResult(list(hits()), reader.postponed, reader.unreadable)

    def place_of(self, passage: int) -> str:
        """With its turn's keys, so that what was said about a picture leads to the picture."""
        keys = list(dict.fromkeys(self.keys_by_turn.get(self.turns[passage], ())))[:5]
        about = f" (turn with {' '.join(keys)})" if keys else ""
        return f"message {self.messages.places[passage] + 1}, {self.roles[passage]}{about}"


async def rank(
    query: Query, sources: Iterable[Source], registry: AssetRegistry, meaning: SemanticRanker | None
) -> Ranking:
    corpora, homes = zip(*sources, strict=True)
    if all(corpus.is_stemmed(query.language) for corpus in corpora):
        ranking = Ranking(query, corpora)
    else:
        ranking = await asyncio.to_thread(Ranking, query, corpora)
    if meaning:
        store = registry.backend.derived.get_or_make
        await meaning.add_to(ranking, [partial(store, home) if home else None for home in homes])
    return ranking


def _place_in(info: AssetInfo, place: int) -> str:
    if info.kind in ("audio", "video"):
        return f"{info.key} at {labels.clock(place)}"
    is_paged = info.kind == "document" or info.pages
    return f"{info.key} page {place}" if is_paged and place != CAPTION else info.key
