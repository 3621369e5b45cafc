"""Recall: bringing back what the user's message needs and the window has left out.

A model that is not shown something rarely asks for it; it guesses. So before a turn's first request
the message is compared with all that is out of view. What it names always comes, and then the best
of what it matches. The choice is stored in the log, so it holds for the whole turn, for a backup
model, and through the small talk that may follow.

`naming.py` says what is named, `matching.py` what matches, and `excerpts.py` what fits.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from multimodal_kit.assets import AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.asset_text import CAPTION, TextReader, is_paid
from multimodal_kit.context.entries import RecalledMedia, RecalledMessage, RecallEntry
from multimodal_kit.context.excerpts import Basket
from multimodal_kit.context.history import History
from multimodal_kit.context.index import SessionIndex
from multimodal_kit.context.matching import Match, Matcher
from multimodal_kit.context.naming import MAX_NAMED, Naming, add_named_of_library, other_versions
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import MediaRef
from multimodal_kit.context.trimming import opening_rows
from multimodal_kit.errors import redact
from multimodal_kit.messages import Degradation
from multimodal_kit.recall import Query, SemanticRanker

_MAX_MATCHED = 4
_AS_GOOD = 0.9  # the share of the best score at which a match that is left out is a loss
_SMALL_TALK_TURNS = 5  # through which the conversation is still about what came before them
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
            and not index.is_partial(key)
            and self._may_recall(key, shown_until)
            and (key in shown_until or not self._appeared_this_turn(key))
        ]
        edited = {
            old for info in index.infos.values() for old in info.replaces if old in info.parents
        }
        unedited = [key for key in keys if key not in edited]
        # The screen in view is read too, or an old screenshot would always match better than it.
        lines = {index.lines[key] for key in unedited if index.infos[key].tool}
        latest = (key for key in shown_until if index.lines.get(key) in lines)
        await self._read([*(key for key in latest if not self._appeared_this_turn(key)), *unedited])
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
            if until < inf and key not in covered and self._appeared_this_turn(key)
        ]
        if not (is_new_message or too_long):
            return None
        if not is_new_message:  # a tool has brought a long document, or a backup has less room
            row = max(row, *(self._index.appearances[key].row for key in too_long))
        basket = Basket(self._index, self._target, view.shown_until, room, bool(too_long))
        messages = await self._fill(basket, view, too_long, is_new_message)
        media = await basket.contents(self._registry)
        is_new = any(item.why == "named" or not _is_shown(item, view) for item in media)
        is_new = is_new or (bool(media) and self._is_crowded(view, room))
        if not (is_new or any(message.row < view.start for message in messages)):
            return None
        return RecallEntry(row=row, media=media, messages=messages, tokens=basket.spent)

    def _is_crowded(self, view: InView, room: int) -> bool:
        """Whether the last choice may not fit. It would then go first, though it is needed again."""
        tokens = sum(entry.tokens for entry in self._history.recalls.entries)
        images = len(view.shown_until) + len(view.recalled)
        is_over = tokens > room or images > self._target.capabilities.max_images > 0
        return is_over and any(ref.row < self._history.turn_start for ref in view.recalled)

    async def _fill(
        self, basket: Basket, view: InView, too_long: list[str], is_new_message: bool
    ) -> tuple[RecalledMessage, ...]:
        index = self._index
        await add_named_of_library(self._text, index, self._registry)
        naming = Naming(self._text, index, self._appeared_this_turn)
        mentions = naming.mentions
        named = await self._named(naming, view) if is_new_message else []
        subjects = list(dict.fromkeys([*too_long, *filter(basket.is_sectioned, named)]))
        placed = self._add_places(basket, naming, subjects, view)
        whole = [key for key in named if key not in placed and key not in too_long]
        for done, key in enumerate(whole):
            documents_left = sum(map(basket.is_sectioned, whole[done:]))
            if basket.add_whole(key, "named", share=1 / max(documents_left, 1)):
                subjects = [subject for subject in subjects if subject != key]
        if not view.start and all(map(view.has_whole, index.infos)):
            return ()
        if mentions.whole and is_new_message and not subjects:
            titled = (key for key in naming.titled if self._may_recall(key, view.shown_until))
            subjects = list(filter(basket.is_sectioned, titled))
        query = Query.of(re.sub(" +", " ", mentions.rest), index.messages.has_word)
        versions = other_versions(index, named)
        matcher = Matcher(
            index,
            self._registry,
            self._meaning,
            view.shown_until,
            lambda key: (
                self._may_recall(key, view.shown_until)
                and not (self._appeared_this_turn(key) or key in versions)
            ),
            lambda key: self._last_use(key, view),
        )
        excerpts, matches = list[RecalledMessage](), list[Match]()
        if is_new_message and mentions.first_message and view.start and "user" in index.roles:
            excerpts += matcher.with_answer(index.roles.index("user"), query)
        if is_new_message and query.terms:
            ranking = await matcher.rank_conversation(query)
            excerpts += matcher.messages(ranking, view.start, self._text.strip())
            matches = await matcher.assets(ranking, has_named=bool(named))
        unique = {excerpt.text: excerpt for excerpt in reversed(excerpts)}
        messages = [each for each in reversed(unique.values()) if basket.spend_on_text(each.text)]
        best = self._best_of(matches, view)
        subjects += [match.key for match in best if basket.is_sectioned(match.key)]
        is_open = not (subjects or named or placed or self._has_attachments())
        wanted = query
        if is_open and mentions.whole:
            subjects = self._latest_subjects(view)
        elif is_open and basket.is_empty and not view.recalled and query.is_follow_up:
            # The last answer had the whole document, so "why?" needs the pages that it spoke of.
            subjects, wanted = (
                self._latest_subjects(view),
                Query.of(index.said_in(self._last_turn())),
            )
        if query.terms or (wanted.terms and subjects):
            keys = [
                key
                for key in (index.infos if is_new_message and query.terms else subjects)
                if basket.is_sectioned(key) and self._may_recall(key, view.shown_until)
            ]
            with basket.sharing_with_spread(mentions.whole and bool(subjects)):
                recent = self._recent_subjects(view) if keys else []
                found = await matcher.sections(wanted, keys, subjects, recent, basket.most_sections)
                self._add_matches(basket, [*(m for m in best if m.key not in keys), *found])
        if is_open and not subjects and query.terms and basket.is_empty and not view.recalled:
            subjects = self._latest_subjects(view)
        self._add_spreads(basket, [key for key in subjects if key not in placed], mentions.whole)
        if matcher.failure:
            self._degrade(
                f"Recall went by keywords alone, as the embedder failed: {matcher.failure}"
            )
        if is_new_message and query.terms:
            basket.keep(ref for ref in view.recalled if not versions and self._may_keep(ref))
            self._report_left_out(matches, basket, view)
            self._report_unread(query, basket, view)
        return tuple(sorted(messages, key=lambda message: message.row))

    async def _named(self, naming: Naming, view: InView) -> list[str]:
        """The earlier assets that the message names, with their documents opened."""
        keys = [
            key
            for key in naming.keys
            if not self._appeared_this_turn(key) and self._may_recall(key, view.shown_until)
        ]
        hidden = [key for key in keys if not view.has_whole(key)]
        if left_out := hidden[MAX_NAMED:]:
            self._degrade(
                f"A message brings back at most {MAX_NAMED} things by name, so the model did not "
                f"get {_some_of(left_out)}."
            )
        in_view = [key for key in keys if view.has_whole(key)]
        keys = [*hidden[:MAX_NAMED], *in_view][:MAX_NAMED]
        await self._read(key for key in keys if self._index.infos[key].kind == "document")
        return keys

    def _add_places(
        self, basket: Basket, naming: Naming, subjects: Sequence[str], view: InView
    ) -> set[str]:
        """Add the pages and times that it names. Returns the keys of their assets."""
        if not naming.mentions.places:
            return set()
        by_use = sorted(self._index.infos, key=lambda key: -self._last_use(key, view))
        likely = [
            key
            for key in dict.fromkeys([*subjects, *by_use])
            if self._may_recall(key, view.shown_until)
        ]
        last_pages = {r.key: r.part.view.pages or () for r in view.recalled if r.part.view}
        views = naming.views(likely, last_pages)
        for key, place in views:
            is_video = self._index.infos[key].kind == "video"
            if self._index.is_partial(key):
                basket.add_whole(key, "named")
                self._degrade(
                    f"Only a part of {key} was attached, so the model gets that part alone."
                )
            elif is_video or max(place.pages or place.seconds or [0]) > view.shown_until.get(
                key, 0
            ):
                basket.add_view(key, place)
        for loss in dict.fromkeys(naming.losses[:_MAX_MATCHED]):
            self._degrade(loss)
        return {key for key, _ in views}

    def _best_of(self, matches: Sequence[Match], view: InView) -> list[Match]:
        """A few of them. What was sent together comes together, as the same words describe it."""
        best, rows, in_view = list[Match](), set[int | str](), 0
        for match in matches:
            appearance = self._index.appearances.get(match.key)
            row = appearance.row if appearance else match.key
            if view.has_whole(match.key):
                in_view += 1
                best += [match] * (in_view <= _MAX_MATCHED and len(rows) < _MAX_MATCHED)
            elif len(rows | {row}) <= _MAX_MATCHED:
                rows.add(row)
                best.append(match)
        return best[: 2 * _MAX_MATCHED]

    def _add_matches(self, basket: Basket, matches: Iterable[Match]) -> None:
        """Pictures, pages and stretches compete for the room by their scores."""
        for match in sorted(matches, key=lambda match: -match.score):
            if match.section is not None:
                basket.add_section(match.key, match.section, match.words)
            else:
                basket.add_match(match.key, match.words)

    def _add_spreads(self, basket: Basket, subjects: Iterable[str], of_the_whole: bool) -> None:
        """A document that is asked about as a whole, or in words that it lacks, is sampled evenly."""
        spread = [key for key in dict.fromkeys(subjects) if of_the_whole or not basket.has(key)]
        for done, key in enumerate(spread):
            basket.add_spread(key, 1 / (len(spread) - done), of_the_whole=of_the_whole)

    # What the caller is told.

    def _report_left_out(self, matches: Sequence[Match], basket: Basket, view: InView) -> None:
        as_good = (match.key for match in matches if match.score >= _AS_GOOD * matches[0].score)
        if keys := [key for key in as_good if not (basket.has(key) or key in view.shown_until)]:
            self._degrade(
                f"Recall had no room for {_some_of(keys)}, which the message matches as well as "
                "anything that is shown. Name what is needed by its key."
            )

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
                    f"Nothing matched, and little or nothing is known of pictures that are out of view, "
                    f"such as {unknown}. Give them a description, or add ocr= or ContextPolicy(captioner=)."
                )

    # Facts about assets.

    async def _read(self, keys: Iterable[str]) -> None:
        index = self._index
        keys = (key for key in keys if not index.is_partial(key))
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

    def _appeared_this_turn(self, key: str) -> bool:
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

    def _may_keep(self, ref: MediaRef) -> bool:
        """Whether the last turn recalled it, and it is no old version of something."""
        last_turn = self._history.rows[max(self._history.turn_start - 1, 0)].turn
        is_replaced = any(ref.key in info.replaces for info in self._index.infos.values())
        return ref.row >= last_turn and not is_replaced

    def _last_turn(self) -> int:
        """The number of the latest earlier turn that was more than small talk."""
        index = self._index
        turn = index.turn_numbers[self._history.turn_start] - 1
        for _ in range(_SMALL_TALK_TURNS):
            if turn in index.keys_by_turn or Query.of(index.said_in(turn, "user")).terms:
                break
            turn -= 1
        return turn

    def _latest_subjects(self, view: InView) -> list[str]:
        """The latest of the recent subjects, with any that came or were recalled together with it."""
        uses = {key: self._last_use(key, view) for key in self._recent_subjects(view)}
        latest = next(iter(uses.values()), None)
        return [key for key, row in uses.items() if row == latest][:MAX_NAMED]

    def _recent_subjects(self, view: InView) -> list[str]:
        """The long assets that the conversation has just been about, the latest first."""
        index = self._index
        if not any(info.kind != "image" for info in index.infos.values()):
            return []
        attached = [*index.keys_by_turn.get(self._last_turn(), ()), *self._history.pins]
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


def _some_of(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _MAX_MATCHED} more" if len(keys) > _MAX_MATCHED else ""
    return ", ".join(keys[:_MAX_MATCHED]) + more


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
