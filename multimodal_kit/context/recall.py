"""Recall: bringing back what the user's message needs and the window has left out.

A model that is not shown something rarely asks for it; it guesses. So before a turn's first request
the message is compared with all that is out of view. What it names always comes, and then the best
of what it matches. The choice is stored in the log, so it holds for the whole turn, for a backup
model, and through the small talk that may follow.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from math import inf

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.asset_text import CAPTION, TextReader, is_paid
from multimodal_kit.context.entries import RecalledMedia, RecalledMessage, RecallEntry
from multimodal_kit.context.excerpts import Basket
from multimodal_kit.context.history import History
from multimodal_kit.context.index import SessionIndex, Source, rank
from multimodal_kit.context.naming import MAX_NAMED, named_keys, numbered_keys
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import MediaRef
from multimodal_kit.context.trimming import opening_rows
from multimodal_kit.errors import MultimodalKitError, redact
from multimodal_kit.messages import Degradation, View
from multimodal_kit.recall import (
    Mentions,
    Query,
    Ranking,
    SemanticRanker,
    best_stretch,
    mentions_in,
)

# Scores that count as a match. About 1 is a perfect one; see `recall/ranking.py`.
# A longer message mentions more things in passing, so it needs a better match.
_BRIEF, _QUESTION, _STATEMENT = 0.3, 0.48, 0.8
_SAME_SUBJECT = 0.15  # for the document that the last turn was about
_WITH_MEANING = 1.5  # how much higher scores are with an embedder
_NEAR_BEST, _NEAR_BEST_PAGE = 0.45, 0.25  # shares of the best score, below which a match is noise
_BEATS_LATER_VERSION = 1.25
_MAX_MATCHED, _MAX_MESSAGES = 4, 4
_MESSAGE_LENGTH = 500
_FEW_WORDS = 6  # with fewer content words in its turn, nothing was said of a picture
_NEW_VECTORS = 1024


@dataclass(frozen=True)
class InView:
    """What the request holds before recall adds to it."""

    shown_until: Mapping[str, float]
    """By key: the last page or second that is shown, or infinity if all is."""
    start: int
    """The first message that is sent."""
    recalled: Sequence[MediaRef]
    """What an earlier choice brought, and is still shown."""

    def has_whole(self, key: str) -> bool:
        return self.shown_until.get(key) == inf


class Recall:
    """One request's use of the index. Call `read`, and then `choose`."""

    def __init__(
        self, history: History, index: SessionIndex, registry: AssetRegistry, target: Target
    ) -> None:
        self._history, self._index, self._registry, self._target = history, index, registry, target
        self._opening = opening_rows(history, history.turn_start, len(history.rows))
        self._text = "\n".join(row.sent.text for row in self._opening)
        self._refused = {key for keys in history.refused.values() for key in keys}
        turn, left = index.readings_left
        self._reader = TextReader(
            target.ocr,
            target.transcriber,
            target.meter,
            left if turn == history.turn_start else target.policy.max_recall_readings,
            use_paid=target.policy.paid_recall,
        )
        embedder = target.embedder
        may_embed = embedder and (target.policy.paid_recall or not is_paid(embedder))
        self._meaning = (
            SemanticRanker(embedder, target.meter, _NEW_VECTORS) if embedder and may_embed else None
        )
        self.degradations: list[Degradation] = []

    async def read(self, shown_until: Mapping[str, float]) -> None:
        """Read the text of what is out of view, the newest first, as far as the allowance goes."""
        index = self._index
        await index.catch_up(self._history, self._registry, self._history.turn_start)
        can_read = self._target.ocr or self._target.transcriber or self._target.captioner
        keys = [
            key
            for key, info in reversed(index.infos.items())
            if (can_read or info.kind == "document")
            and shown_until.get(key) != inf
            and self._may_recall(key, shown_until)
            and (key in shown_until or not self._is_current(key))
        ]
        edited = {
            old for info in index.infos.values() for old in info.replaces if old in info.parents
        }
        await self._read(key for key in keys if key not in edited)
        if captioner := self._target.captioner:
            unknown = [k for k in keys if self._is_unknown(k) and not index.text_of(k).is_captioned]
            found = await self._registry.find(unknown) if unknown else {}
            for key in filter(found.__contains__, unknown):
                await self._reader.caption(found[key], index.text_of(key), captioner)
        index.readings_left = self._history.turn_start, self._reader.allowance

    def hint(self, key: str) -> str:
        """What the label of an upload that is not shown can say of it."""
        text = self._index.read_text_of(key)
        if text is None or self._index.infos[key].tool or not self._may_recall(key, {}):
            return ""
        is_caption = self._index.infos[key].kind == "image" and CAPTION in text.corpus.places
        return labels.hint("shows" if is_caption else "begins", text.first_words)

    async def choose(self, view: InView, room: int) -> RecallEntry | None:
        """What to bring back within `room` tokens, or `None` if the last choice is to stand."""
        history, recalls = self._history, self._history.recalls
        if not self._opening:
            return None
        row, made = self._opening[-1].index, recalls.entries_of(history.turn_start)
        is_new_message = row > history.last_answer_index and all(e.row < row for e in made)
        covered = {item.part.key for entry in made for item in entry.media}
        too_long = [
            key
            for key, until in view.shown_until.items()
            if until < inf and key not in covered and self._is_current(key)
        ]
        if not (is_new_message or too_long):
            return None
        if not is_new_message:  # a tool has brought a long document, or a backup has less room
            row = max(row, *(self._index.appearances[key].row for key in too_long))
        basket = Basket(self._index, self._target, view.shown_until, room, bool(too_long))
        messages = await self._fill(basket, view, too_long, is_new_message)
        media = await basket.contents(self._registry)
        is_new = any(item.why == "named" or not _is_shown(item, view) for item in media)
        if not (is_new or any(message.row < view.start for message in messages)):
            return None
        return RecallEntry(row=row, media=media, messages=messages, tokens=basket.spent)

    async def _fill(
        self, basket: Basket, view: InView, too_long: list[str], is_new_message: bool
    ) -> tuple[RecalledMessage, ...]:
        index = self._index
        named, text = await named_keys(self._text, index, self._registry)
        kinds = {info.kind for info in index.infos.values()}
        mentions = mentions_in(
            text,
            pages="document" in kinds,
            times=not kinds.isdisjoint(("audio", "video")),
            versions=any(info.tool for info in index.infos.values()),
        )
        named = [
            key
            for key in dict.fromkeys([*named, *numbered_keys(mentions, index, self._is_current)])
            if is_new_message
            and not self._is_current(key)
            and self._may_recall(key, view.shown_until)
        ][:MAX_NAMED]
        await self._read(key for key in named if index.infos[key].kind == "document")
        subjects = list(dict.fromkeys([*too_long, *filter(basket.is_sectioned, named)]))
        places = self._add_places(basket, mentions, subjects, view)
        for key in named:
            if key not in places and key not in too_long and basket.add_whole(key, "named"):
                subjects = [subject for subject in subjects if subject != key]
        is_hiding = view.start or any(not view.has_whole(key) for key in index.infos)
        query = Query.of(mentions.rest, index.messages.has_word) if is_hiding else None
        messages: tuple[RecalledMessage, ...] = ()
        if query and query.terms:
            if is_new_message:
                ranking, sources = await self._rank_conversation(query)
                messages = self._matching_messages(ranking, view, basket)
                matches = self._matching_assets(ranking, sources, view, bool(named))
            else:
                matches = []
            subjects += [key for _, key, _ in matches if basket.is_sectioned(key)]
            if mentions.whole and not subjects:
                subjects = self._recent_subjects(view)[:1]
            with basket.sharing_with_spread(mentions.whole and bool(subjects)):
                await self._add_matches(basket, query, matches, subjects, view, is_new_message)
        self._add_spreads(basket, mentions, query, subjects, view, places)
        if is_new_message and query and query.terms:
            basket.keep(ref for ref in view.recalled if self._is_from_last_turn(ref))
            self._report_unread(query, basket, view)
        return messages

    def _add_places(
        self, basket: Basket, mentions: Mentions, subjects: Sequence[str], view: InView
    ) -> set[str]:
        """Add the pages and times that it names. Returns the keys of their assets."""
        if not (mentions.pages or mentions.seconds):
            return set()
        infos, found = self._index.infos, set[str]()
        by_use = sorted(self._index.appearances, key=lambda key: -self._last_use(key, view))
        likely = [
            infos[key] for key in [*subjects, *by_use] if self._may_recall(key, view.shown_until)
        ]
        if mentions.pages:
            having = (
                i for i in likely if i.kind == "document" and (i.pages or 1) >= min(mentions.pages)
            )
            if document := next(having, None):
                pages = sorted(page for page in mentions.pages if 0 < page <= (document.pages or 1))
                found.add(document.key)
                if pages and pages[-1] > view.shown_until.get(document.key, 0):
                    basket.add_view(document.key, View(pages=tuple(pages)))
        for second in mentions.seconds[:_MAX_MATCHED]:
            having = (i for i in likely if i.kind != "image" and (i.duration or 0) > second)
            if recording := next(having, None):
                stretch = max(second - 15, 0), min(second + 45, recording.duration or 0)
                found.add(recording.key)
                if stretch[1] > view.shown_until.get(recording.key, 0) or recording.kind == "video":
                    basket.add_view(recording.key, View(seconds=stretch))
        return found

    # What the message matches.

    async def _rank(self, query: Query, sources: Sequence[Source]) -> Ranking:
        try:
            return await rank(query, sources, self._registry, self._meaning)
        except MultimodalKitError as error:
            self._meaning = None
            self._degrade(f"Recall went by keywords alone, as the embedder failed: {error}")
            return await rank(query, sources, self._registry, None)

    async def _rank_conversation(self, query: Query) -> tuple[Ranking, list[str]]:
        """Messages, names and the text in pictures. Also returns those pictures' keys, in order."""
        index = self._index
        texts = {
            key: text
            for key, info in index.infos.items()
            if info.kind == "image" and (text := index.read_text_of(key))
        }
        sources = [
            Source(index.messages, self._registry.namespace.id),
            Source(index.names),
            *(Source(text.corpus, index.content_ids[key]) for key, text in texts.items()),
        ]
        return await self._rank(query, sources), list(texts)

    def _threshold(self, query: Query, base: float | None = None) -> float:
        least = base or (
            _BRIEF if query.is_brief else _QUESTION if query.is_question else _STATEMENT
        )
        return least * (_WITH_MEANING if self._meaning else 1)

    def _matching_assets(
        self, ranking: Ranking, pictures: Sequence[str], view: InView, has_named: bool
    ) -> list[tuple[float, str, tuple[str, ...]]]:
        """Each with its score and the words that it matches, the best first."""
        index, messages = self._index, len(self._index.messages)
        described = index.assets_described()

        def described_by_own(passage: int) -> Sequence[tuple[str, float]]:
            source, own = ranking.locate(passage)
            key = pictures[source - 2] if source > 1 else index.named_keys[index.names.places[own]]
            return [(key, 1.0)]

        others = {p: described_by_own(p) for p in ranking.passages_from(messages)}
        scores, words = ranking.group_scores(described, others)
        least = self._threshold(ranking.query, _STATEMENT if has_named else None)
        strong = {
            key: score
            for key, score in scores.items()
            if score >= least
            and self._may_recall(key, view.shown_until)
            and not self._is_current(key)
        }
        best, matches, brought = max(strong.values(), default=0), [], 0
        line_scores: dict[str, float] = {}
        for key in sorted(strong, key=lambda key: (-strong[key], -self._last_use(key, view))):
            if strong[key] < _NEAR_BEST * best or brought == _MAX_MATCHED:
                break
            if not view.has_whole(key) and self._later_version_serves(
                key, scores, view, line_scores
            ):
                continue
            brought += not view.has_whole(key)
            matches.append((strong[key], key, words(key)))
        return matches[: 2 * _MAX_MATCHED]

    def _later_version_serves(
        self, key: str, scores: Mapping[str, float], view: InView, taken: dict[str, float]
    ) -> bool:
        """Edits and screenshots share their words, so one must stand out from its line to come back."""
        lines = self._index.lines
        if not self._index.infos[key].tool:
            return False
        line = lines[key]
        if line not in taken:
            in_view = (other for other in view.shown_until if lines.get(other) == line)
            taken[line] = max((scores.get(other, 0) for other in in_view), default=0)
        if scores[key] <= taken[line] * _BEATS_LATER_VERSION:
            return True
        taken[line] = scores[key]
        return False

    def _matching_messages(
        self, ranking: Ranking, view: InView, basket: Basket
    ) -> tuple[RecalledMessage, ...]:
        """Excerpts of the trimmed messages that match, each with the answer that it got."""
        if not view.start:
            return ()
        index, query = self._index, ranking.query
        corpus, asked = index.messages, self._text.strip()
        scores = {
            passage: score
            for passage, score in ranking.scores().items()
            if passage < len(corpus) and corpus.texts[passage] != asked
        }
        least = max(self._threshold(query), _NEAR_BEST * max(scores.values(), default=0))
        strong = [passage for passage, score in scores.items() if score >= least]
        chosen: dict[int, RecalledMessage] = {}
        trimmed = (passage for passage in strong if corpus.places[passage] < view.start)
        for hit in nlargest(_MAX_MESSAGES, trimmed, key=lambda passage: (scores[passage], passage)):
            is_answered = index.roles[hit : hit + 2] == ["user", "assistant"]
            for passage in range(hit, hit + 1 + is_answered):
                text = best_stretch(query, corpus.texts[passage], _MESSAGE_LENGTH)
                if passage not in chosen and basket.spend_on_text(text):
                    chosen[passage] = RecalledMessage(
                        row=corpus.places[passage],
                        text=f"{index.place_of(passage)}: {text}",
                        words=ranking.words_in(hit),
                    )
        return tuple(chosen[passage] for passage in sorted(chosen))

    async def _add_matches(
        self,
        basket: Basket,
        query: Query,
        assets: Sequence[tuple[float, str, tuple[str, ...]]],
        subjects: Sequence[str],
        view: InView,
        is_new_message: bool,
    ) -> None:
        """Pictures, pages and stretches compete for the room by their scores."""
        index = self._index
        keys = [
            key
            for key in (index.infos if is_new_message else subjects)
            if basket.is_sectioned(key) and self._may_recall(key, view.shown_until)
        ]
        wanted: list[tuple[float, str, int | None, tuple[str, ...]]] = [
            (score, key, None, words) for score, key, words in assets if key not in keys
        ]
        if keys:
            sources = [Source(index.text_of(key).corpus, index.content_ids[key]) for key in keys]
            ranking, recent = await self._rank(query, sources), self._recent_subjects(view)
            scores, best = ranking.scores(), dict[str, float]()
            ranked = nlargest(basket.most_sections, scores, key=scores.__getitem__)
            for passage in ranked:
                source, own = ranking.locate(passage)
                key, score = keys[source], scores[passage]
                least = self._threshold(query, _SAME_SUBJECT if key in recent else None)
                is_wanted = key in subjects or best.setdefault(key, score) >= least
                if is_wanted and score >= _NEAR_BEST_PAGE * scores[ranked[0]] / (
                    1 + (key in subjects)
                ):
                    place = sources[source].corpus.places[own]
                    wanted.append(
                        (score + (key in subjects), key, place, ranking.words_in(passage))
                    )
        for _, key, section, words in sorted(wanted, key=lambda each: -each[0]):
            if section is None:
                basket.add_whole(key, "matched", words)
            else:
                basket.add_section(key, section, words)

    def _add_spreads(
        self,
        basket: Basket,
        mentions: Mentions,
        query: Query | None,
        subjects: Sequence[str],
        view: InView,
        places: Iterable[str],
    ) -> None:
        """A document that is asked about as a whole, or in words that it lacks, is sampled evenly."""
        subjects = [key for key in subjects if key not in places]
        is_about_something = mentions.whole or (query and query.terms and not view.recalled)
        if not subjects and is_about_something and basket.is_empty and not self._has_attachments():
            subjects = self._recent_subjects(view)[:1]
        spread = [key for key in subjects if mentions.whole or not basket.has(key)]
        for done, key in enumerate(spread):
            basket.add_spread(key, 1 / (len(spread) - done), of_the_whole=mentions.whole)

    def _report_unread(self, query: Query, basket: Basket, view: InView) -> None:
        """Tell the caller when the answer may be in something that recall could not judge."""
        reader, things = self._reader, "pictures, scanned pages or recordings that are out of view"
        if reader.failure:
            self._degrade(f"Recall could not read some {things}: {reader.failure}")
        elif reader.postponed:
            self._degrade(
                f"Recall has yet to read {reader.postponed} {things}. Later turns read more; "
                "ContextPolicy.max_recall_readings says how many."
            )
        if not (query.is_question and basket.is_empty) or self._has_attachments():
            return
        if reader.unpaid:
            self._degrade(
                f"Nothing matched, and {reader.unpaid} {things} were not read, as the engine is paid "
                "for. Allow it with ContextPolicy(paid_recall=True)."
            )
        elif not view.recalled:
            hidden = (k for k in self._index.infos if k not in view.shown_until)
            uploads = (
                k for k in hidden if not self._index.infos[k].tool and self._may_recall(k, {})
            )
            if unknown := next((k for k in uploads if self._is_unknown(k)), None):
                self._degrade(
                    f"Nothing matched, and nothing is known of pictures that are out of view, such as "
                    f"{unknown}. Give them a description, or add ocr= or ContextPolicy(captioner=)."
                )

    # Facts about assets.

    async def _read(self, keys: Iterable[str]) -> None:
        index = self._index
        unread = [k for k in keys if self._reader.has_work(index.infos[k].kind, index.text_of(k))]
        found = await self._registry.find(unread) if unread else {}
        for key in unread:
            if key in found and key in index.infos:
                await self._reader.read(found[key], index.text_of(key))

    def _may_recall(self, key: str, shown_until: Mapping[str, float]) -> bool:
        info, appearance = self._index.infos.get(key), self._index.appearances.get(key)
        if info is None or info.kind == "file":
            return False
        if key in shown_until:
            return True
        is_hidden = key in self._refused or (appearance is not None and appearance.is_hidden)
        return not is_hidden and self._target.policy.media == "window"

    def _is_current(self, key: str) -> bool:
        appearance = self._index.appearances.get(key)
        return appearance is not None and appearance.row >= self._history.turn_start

    def _has_attachments(self) -> bool:
        return any(not ref.is_label_only for row in self._opening for ref in row.refs)

    def _is_unknown(self, key: str) -> bool:
        """Whether it is a picture of which nothing was said, and in which nothing was read."""
        index, appearance = self._index, self._index.appearances.get(key)
        if appearance is None or index.infos[key].kind != "image" or index.infos[key].description:
            return False
        if appearance.is_talked_about is None:
            said = " ".join(map(index.said_in, appearance.turns))
            appearance.is_talked_about = Query.of(said).size >= _FEW_WORDS
        text = index.read_text_of(key)
        is_read = text and (text.is_captioned or text.corpus.total_length >= _FEW_WORDS)
        return not (appearance.is_talked_about or is_read)

    def _last_use(self, key: str, view: InView) -> int:
        appearance = self._index.appearances.get(key)
        recalled = (ref.row for ref in view.recalled if ref.key == key)
        return max([appearance.row if appearance else -1, *recalled])

    def _is_from_last_turn(self, ref: MediaRef) -> bool:
        start = self._history.turn_start
        return ref.row >= self._history.rows[max(start - 1, 0)].turn

    def _recent_subjects(self, view: InView) -> list[str]:
        """The long assets that the conversation has just been about, the latest first."""
        index = self._index
        turn = index.turn_numbers[self._history.turn_start]
        attached = [*index.keys_by_turn.get(turn - 1, ()), *self._history.pins]
        keys = dict.fromkeys([*attached, *(ref.key for ref in view.recalled)])
        return [
            key
            for key in keys
            if (text := index.read_text_of(key))
            and text.sections
            and not view.has_whole(key)
            and self._may_recall(key, view.shown_until)
        ]

    def _degrade(self, reason: str) -> None:
        model = self._target.model
        self.degradations.append(Degradation(kind="omitted", reason=redact(reason), model=model))


def _is_shown(item: RecalledMedia, view: InView) -> bool:
    if view.has_whole(item.part.key):
        return True
    for held in (ref.recalled for ref in view.recalled if ref.recalled and ref.part == item.part):
        if held.excerpt is None:
            return True
        if item.excerpt and all(
            set(getattr(item.excerpt, name)) <= set(getattr(held.excerpt, name))
            for name in ("pages", "drawn", "seconds")
        ):
            return True
    return False
