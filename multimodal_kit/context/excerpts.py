"""Spending recall's allowance: which pictures, pages and stretches fit, and at what price.

Prices are estimates from the index, so nothing is converted only to be left out. A page goes as
text, and only the best few go with their pictures, since one picture costs as much as two pages.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context.asset_text import Section
from multimodal_kit.context.entries import Excerpt, RecalledMedia, RecallReason
from multimodal_kit.context.index import SessionIndex
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import MediaRef
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.messages import AnyMediaPart, View, media_part

_LABEL_TOKENS, _FENCE_TOKENS = 60, 20
_READING_TOKENS = 500  # a guess at text that no engine has read yet
_DRAWN_PAGES = 1  # that get their pictures before any lesser page gets its text
_WITH_NEIGHBOURS = 1
_MAX_PICTURES = 4
_MATCHES_BESIDE_SPREAD = 0.4  # the share of the room for matches, when the whole is asked about


@dataclass
class _Chosen:
    """The sections of one asset that are in the basket, the best first."""

    places: list[int] = field(default_factory=list)
    drawn: list[int] = field(default_factory=list)
    words: dict[str, None] = field(default_factory=dict)
    spread: bool = False


class Basket:
    """What one turn recalls. Things are offered the best first, and taken while they fit.

    `room` is the most that the request can spare. The allowance is less, except for a long upload
    of this turn or a request about the whole, which get a larger share of the budget.
    """

    def __init__(
        self,
        index: SessionIndex,
        target: Target,
        shown_until: Mapping[str, float],
        room: int,
        has_long_upload: bool,
    ) -> None:
        self._index, self._target, self._shown_until = index, target, shown_until
        self._share = min(room, target.recall_share)
        self._limit = self._share if has_long_upload else min(room, target.recall_budget)
        self._items: list[RecalledMedia] = []
        self._chosen: dict[str, _Chosen] = {}
        self._sendings: set[int | str] = set()
        self.spent = 0

    @property
    def is_empty(self) -> bool:
        return not (self._items or self._chosen or self.spent)

    @property
    def most_sections(self) -> int:
        """More than could fit, even if they are short."""
        return self._limit // 150 + 10

    def has(self, key: str) -> bool:
        return key in self._chosen or any(item.part.key == key for item in self._items)

    def is_sectioned(self, key: str) -> bool:
        """Whether it is a document or a recording that can be shown in part, and is not in view."""
        text = self._index.read_text_of(key)
        return bool(text and text.sections) and self._shown_until.get(key) != inf

    def spend_on_text(self, text: str) -> bool:
        """For an excerpt of a message. Those may take a third of the room."""
        tokens = text_tokens(text) + _FENCE_TOKENS
        fits = self.spent + tokens <= self._limit / 3 or (not self.spent and tokens <= self._limit)
        self.spent += tokens * fits
        return fits

    def add_whole(
        self, key: str, why: RecallReason, words: Sequence[str] = (), *, share: float = 1
    ) -> bool:
        """False if it does not fit this share of the room that is left.

        What is named comes in any case, unless a part of it can. Pictures that were sent together
        count as one.
        """
        if self.has(key):
            return True
        if self._shown_until.get(key) != inf:
            tokens = _LABEL_TOKENS + self._whole_tokens(key)
            appearance = self._index.appearances.get(key)
            sending = appearance.row if appearance else key
            is_full = tokens > (self._limit - self.spent) * share or (
                len(self._sendings | {sending}) > _MAX_PICTURES
            )
            if is_full and (why != "named" or self.is_sectioned(key)):
                return False
            self.spent += tokens
            self._sendings.add(sending)
        self._items.append(RecalledMedia(part=self._part(key), why=why, words=tuple(words)))
        return True

    def add_match(self, key: str, words: Sequence[str]) -> None:
        """Under a small budget the best picture comes even so, and is shrunk to fit."""
        is_squeezed = self.is_empty and self._target.policy.max_recall_tokens is None
        if not self.add_whole(key, "matched", words) and is_squeezed:
            self._items.append(
                RecalledMedia(part=self._part(key), why="matched", words=tuple(words))
            )
            self.spent = self._limit

    def add_view(self, key: str, view: View) -> None:
        """Pages or a stretch that the message names, shown as `view_asset` would show them."""
        self.spent += len(view.pages or [1]) * (self._image_tokens + _READING_TOKENS)
        part = media_part(self._index.infos[key].kind, key, view)
        self._items.append(RecalledMedia(part=part, why="named"))

    def add_section(self, key: str, place: int, words: Sequence[str]) -> None:
        chosen = self._chosen.get(key, _Chosen())
        if place in chosen.places or not self._is_missing(key, place):
            return
        section = self._index.text_of(key).sections[place]
        drawn = sum(len(each.drawn) for each in self._chosen.values())
        most = _DRAWN_PAGES + section.is_doubtful
        draws = self._must_draw(key, place) or (section.pictured and drawn < most)
        for draw in dict.fromkeys([draws and self._sees(key), self._must_draw(key, place)]):
            tokens = self._price(section, draw) + _LABEL_TOKENS * (not chosen.places)
            # The best page comes even if it must be cut short.
            if self.spent + tokens <= self._limit or (self.is_empty and not draw):
                self._take(key, place, draw, tokens)
                self._chosen[key].words |= dict.fromkeys(words)
                return

    @contextmanager
    def sharing_with_spread(self, is_sharing: bool) -> Iterator[None]:
        limit = self._limit
        self._limit = int(limit * _MATCHES_BESIDE_SPREAD) if is_sharing else limit
        yield
        self._limit = limit

    def add_spread(self, key: str, share: float, *, of_the_whole: bool) -> None:
        """As many sections as fit in this share of the room that is left, evenly apart."""
        self._limit = max(self._limit, self._share if of_the_whole else 0)
        sections, taken = self._index.text_of(key).sections, self._chosen.get(key, _Chosen()).places
        places = [p for p in sections if p not in taken and self._is_missing(key, p)]
        prices = {p: self._price(sections[p], self._must_draw(key, p)) for p in places}
        room = (self._limit - self.spent) * share - _LABEL_TOKENS
        count = min(len(places), int(room * len(places) * 1.5 / (sum(prices.values()) or 1)) + 1)
        while count > 0:
            picked = [
                places[round(n * (len(places) - 1) / max(count - 1, 1))] for n in range(count)
            ]
            images = sum(self._must_draw(key, place) for place in picked)
            fits = sum(map(prices.__getitem__, picked)) <= room
            is_all_it_gets = count == 1 and key not in self._shown_until
            if (
                fits and images <= max(self._target.capabilities.max_images // 2, 1)
            ) or is_all_it_gets:
                for place in picked:
                    self._take(key, place, self._must_draw(key, place), prices[place])
                self._chosen[key].spread = True
                return
            count -= max(count // 20, 1)

    def keep(self, refs: Iterable[MediaRef]) -> None:
        """Keep the last turn's best picture beside new matches, as a follow-up may be about it."""
        best = next((ref for ref in refs if ref.recalled and ref.part.type == "image"), None)
        was_matched = best and best.recalled and best.recalled.why == "matched"
        if best and was_matched and not self.is_empty and best.key in self._index.infos:
            self.add_whole(best.key, "kept")

    async def contents(self, registry: AssetRegistry) -> tuple[RecalledMedia, ...]:
        """Without what has been erased or has expired since it was indexed."""
        for key in self._chosen:
            self._complete(key)
        items = [*self._items, *(self._excerpt(key, each) for key, each in self._chosen.items())]
        hidden = {item.part.key for item in items} - self._shown_until.keys()
        gone = hidden - (await registry.find(hidden)).keys() if hidden else set()
        if gone:
            self._index.forget_assets()
        return tuple(item for item in items if item.part.key not in gone)

    def _complete(self, key: str) -> None:
        """Spend what is left: on all of a short document, or else around its best pages."""
        sections, chosen = self._index.text_of(key).sections, self._chosen[key]
        rest = [p for p in sections if p not in chosen.places and self._is_missing(key, p)]
        prices = {p: self._price(sections[p], self._must_draw(key, p)) for p in rest}
        if self.spent + sum(prices.values()) > self._limit:
            # A passage often runs on to the next page, or began on the one before.
            order = list(sections)
            beside = (
                order.index(p) + step for p in chosen.places[:_WITH_NEIGHBOURS] for step in (1, -1)
            )
            nearby = dict.fromkeys(order[at] for at in beside if 0 <= at < len(order))
            rest = [] if chosen.spread else [place for place in nearby if place in prices]
        for place in rest:
            if self.spent + prices[place] <= self._limit:
                self._take(key, place, self._must_draw(key, place), prices[place])
        for place in chosen.places if self._sees(key) else ():
            fits = (
                self.spent + self._image_tokens <= self._limit and len(chosen.drawn) < _MAX_PICTURES
            )
            if fits and sections[place].pictured and place not in chosen.drawn:
                chosen.drawn.append(place)
                self.spent += self._image_tokens

    def _excerpt(self, key: str, chosen: _Chosen) -> RecalledMedia:
        sections, places = self._index.text_of(key).sections, sorted(chosen.places)
        if self._index.infos[key].kind == "document":
            drawn = tuple(sorted(chosen.drawn))
            excerpt = Excerpt(pages=tuple(places), drawn=drawn, spread=chosen.spread)
        else:
            stretches: list[tuple[float, float]] = []
            for place in places:
                start = stretches.pop()[0] if stretches and stretches[-1][1] == place else place
                stretches.append((start, sections[place].end))
            excerpt = Excerpt(seconds=tuple(stretches), spread=chosen.spread)
        why: RecallReason = "spread" if chosen.spread else "matched"
        words = tuple(chosen.words)[:5]
        return RecalledMedia(part=self._part(key), excerpt=excerpt, why=why, words=words)

    def _take(self, key: str, place: int, draw: bool, tokens: int) -> None:
        chosen = self._chosen.setdefault(key, _Chosen())
        chosen.places.append(place)
        chosen.drawn += [place] * draw
        self.spent += tokens

    def _is_missing(self, key: str, place: int) -> bool:
        """Whether neither the asset's own place nor anything named already shows this section."""
        named = (item.part.view for item in self._items if item.part.key == key)
        if any(view and place in (view.pages or ()) for view in named):
            return False
        end = self._index.text_of(key).sections[place].end or place
        return end > self._shown_until.get(key, 0)

    def _sees(self, key: str) -> bool:
        view = self._part(key).view
        return self._target.capabilities.vision and not (view and view.as_text)

    def _must_draw(self, key: str, place: int) -> bool:
        """Whether the page would say nothing without its picture."""
        text = self._index.text_of(key)
        section = text.sections[place]
        is_unread = section.scanned and place in (text.unread or ())
        return self._sees(key) and (is_unread or (section.pictured and section.tokens < 10))

    @property
    def _image_tokens(self) -> int:
        return self._target.image_tokens if self._target.capabilities.vision else 0

    def _price(self, section: Section, draw: bool) -> int:
        is_unread = section.scanned and not draw and section.tokens < 10
        text = _READING_TOKENS if is_unread else section.tokens
        return _FENCE_TOKENS + text + self._image_tokens * draw

    def _whole_tokens(self, key: str) -> int:
        info, text = self._index.infos[key], self._index.read_text_of(key)
        if info.kind == "image":
            if not self._sees(key):
                return sum(map(text_tokens, text.corpus.texts)) if text else _READING_TOKENS
            side = self._target.policy.max_image_side / max(info.width or 1, info.height or 1)
            size = (max(int((n or 1) * min(side, 1)), 1) for n in (info.width, info.height))
            return self._target.capabilities.image_tokens.count((next(size), next(size)))
        frames = self._target.recall_budget // 2 * (info.kind == "video")
        if text and text.sections:
            return frames + sum(self._price(s, s.pictured) for s in text.sections.values())
        return self._target.recall_budget // 2

    def _part(self, key: str) -> AnyMediaPart:
        """As it was attached, so that `max_side` and `as_text` still hold."""
        appearance, kind = self._index.appearances.get(key), self._index.infos[key].kind
        view = appearance.part.view if appearance else None
        if self._index.is_partial(key):
            return media_part(kind, key, view)
        return media_part(kind, key, view and View(max_side=view.max_side, as_text=view.as_text))
