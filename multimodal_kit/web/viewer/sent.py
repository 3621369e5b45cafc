"""What one model call was sent: its instructions and notices, its media and its messages.

Each original stands beside the very bytes and text that were sent. Those are read from the stored
renditions that the span names, and are never made again for the page. The messages are read from
the session's log as it stood at the time, by the span's outline.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from multimodal_kit.assets import Asset, Derived
from multimodal_kit.context import History, labels
from multimodal_kit.context.convert.base import sent_items
from multimodal_kit.context.rendering import recalled_messages
from multimodal_kit.context.rows import HistoryMessage, MediaRef
from multimodal_kit.messages import Message, Reading, SentMedia, View
from multimodal_kit.storage import turn_sql
from multimodal_kit.tracing import Span
from multimodal_kit.tracing.outline import NOTICE_ROW, Outline
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.context import link
from multimodal_kit.web.viewer.gallery import Gallery
from multimodal_kit.web.viewer.html import Child, Html, absent, badge, counted, facts, tag
from multimodal_kit.web.viewer.rendering import (
    BY_THE_LIBRARY,
    MessageRenderer,
    recalled_items,
    side_by_side,
)

_MAX_LABELS = 20  # a long session has thousands
_MAX_MESSAGES = 40
_MAX_CAPTION = 40  # a shorter text before a file, such as a frame's time, is kept with it
_FORMS = {
    "original": "sent as it is",
    "rendition": "sent as a rendition",
    "text": "sent as text",
    "label": "label only",
}


@dataclass
class _Placed:
    """One of the call's media, and where it stood in the request."""

    item: SentMedia
    row: int | None = None
    label: str | None = None
    ref: MediaRef | None = None


@dataclass(frozen=True)
class SentRequest:
    gallery: Gallery
    span: Span
    outline: Outline
    history: History
    """As it stood at the call. It is empty if the outline names no messages."""
    rows: Sequence[HistoryMessage]
    """Those that were sent."""
    media: Sequence[_Placed]

    @classmethod
    async def of(cls, gallery: Gallery, span: Span) -> Self:
        outline, session = span.outline or Outline(), gallery.session
        history, rows = History(), []
        if length := outline.get("entries"):
            history = await session.store.logs.of(session.namespace).as_of(length)
            rows = [
                row for first, last in outline["rows"] for row in history.rows[first : last + 1]
            ]
        media = [_Placed(SentMedia.model_validate(x)) for x in span.attributes.get("media", ())]
        refs = {row.index: deque(row.refs) for row in rows}
        for placed, (row, label) in zip(media, outline.get("labels", ()), strict=False):
            placed.row, placed.label = row, label
            if (left := refs.get(row)) and left[0].key == placed.item.key:
                placed.ref = left.popleft()
        return cls(gallery, span, outline, history, rows, media)

    async def shown(self) -> Child:
        altered = None
        if self.outline.get("altered"):
            cause = "The application changed this request's messages after they were prepared."
            altered = absent("not-captured", cause, " They are shown as they were prepared.")
        return [
            altered,
            recalled_items(self.span.attributes),
            [self._excerpts(row.index) for row in self.rows],
            self._instructions(),
            self._notice(),
            await self._messages(),
            await self._media(),
        ]

    def _more(self, words: str) -> Html:
        everything = link("trace", id=self.span.trace.id, span=self.span.id, all="yes")
        return tag("p.more-link", tag("a", words, href=everything))

    # The text that is in no message.

    def _instructions(self) -> Child:
        outlines = (span.outline for span in self._calls_so_far() if span.outline)
        text = next((each["instructions"] for each in outlines if "instructions" in each), "")
        if not (self.outline and (length := self.outline.get("instructions_length"))):
            return None
        if not self.gallery.request.access.sees_instructions:
            shown: Child = absent("not-permitted", "You may not see the model's instructions.")
        elif text is None:
            shown = absent("deleted", "They went with an erased file, which they may have quoted.")
        else:
            rest = f"{length - len(text):,} more characters were sent, and are not kept."
            shown = [
                tag("pre", text, dir="auto"),
                tag("p.quiet", rest) if length > len(text) else None,
            ]
        return [tag("h3", "Instructions"), tag("div.instructions", shown)]

    def _calls_so_far(self) -> Iterator[Span]:
        spans = self.span.trace.spans
        return reversed(spans[: spans.index(self.span) + 1])

    def _notice(self) -> Child:
        if not (notice := self.outline.get("notice")):
            return None
        shown: list[Child] = [tag("pre", notice)]
        if length := self.outline.get("summary_length"):
            if summary := self.history.summary:
                kept = summary.text[: length - len(labels.fenced("", None, "summary"))]
                shown.append(tag("pre", labels.fenced(kept, None, "summary"), dir="auto"))
            else:
                shown.append(absent("deleted", "A summary followed, which is no longer stored."))
        return [tag("h3", "Notice to the model"), tag("div.parts.notice", shown)]

    # Media.

    async def _media(self) -> Child:
        newest = self.media[::-1]  # the likeliest to matter
        heard = {id(each): words for each in newest if (words := await self._transcript(each))}
        bare = [each for each in newest if each.item.form == "label" and id(each) not in heard]
        sent = [each for each in newest if each.item.form != "label" or id(each) in heard]
        listed = bare if self.gallery.request.param("all") else bare[:_MAX_LABELS]
        cards: list[Child] = [await self._card(x, heard.get(id(x))) for x in (*sent, *listed)]
        if self.span.attributes.get("media_altered"):
            cards.insert(0, html.altered_notice())
        if older := len(bare) - len(listed):
            cards.append(self._more(f"Show {older:,} more that were not sent"))
        shown = {each.item.key for each in sent}
        labelled = {each.item.key for each in bare} - shown
        unnamed = [
            key for key in self.history.first_rows if key not in shown and key not in labelled
        ]
        if unnamed:
            cause = "Their messages were left out, so the model got not even a label: "
            cards.append(absent("not-sent", cause, tag("code", ", ".join(unnamed)), "."))
        counts = {"sent": shown, "as a label only": labelled, "not mentioned": unnamed}
        total = counted(sum(map(len, counts.values())), "asset")
        tally = facts(
            [tag("b", total), *(f"{len(keys):,} {how}" for how, keys in counts.items() if keys)]
        )
        nothing = tag("p.quiet", "No media was in this call.")
        return [tag("h3", "What the model saw"), [tally, cards] if cards else nothing]

    async def _transcript(self, placed: _Placed) -> str | None:
        """The words that went in place of a voice note. They are stored as the user's own text."""
        ref = placed.ref
        if not (ref and ref.role == "user" and ref.part.type == "audio" and ref.is_label_only):
            return None
        asset = await self.gallery.find(ref.key)
        if not isinstance(asset, Asset):
            return None
        said = {p.text for p in self.history.rows[ref.row].message.parts if p.type == "text"}
        read = self.gallery.session.store.backend.db.read
        for name in await read(turn_sql.reading_names, asset.content_id):
            if kept := await asset.derived(name):
                words = Reading.model_validate_json(kept.text).text.strip() or "(silence)"
                if words in said:
                    return words
        return None

    async def _card(self, placed: _Placed, transcript: str | None) -> Html:
        item, gallery = placed.item, self.gallery
        found, form = await gallery.find(item.key), _FORMS[item.form]
        if transcript:
            sent: Child = tag("pre", transcript, dir="auto")
            form = "sent as its transcript"
        elif item.form == "label":
            sent = absent("not-sent", f"The model got only a label: {item.reason}.")
        else:
            sent = await _what_went(gallery, found, item) if isinstance(found, Asset) else found
        view = placed.ref.part.view if placed.ref else None
        label = None
        if not isinstance(found, Asset):
            original = found
        else:
            original = gallery.original(found, marked=view.region if view else None)
            label = placed.label and tag("p.label", tag("code", placed.label))
        cost = tag("small.cost", f"about {counted(item.tokens, 'token')}") if item.tokens else None
        tone = "plain" if item.form == "label" and not transcript else item.kind
        recalled = (
            [badge("recalled", "route"), tag("small", item.recalled)] if item.recalled else None
        )
        side = "Prepared" if self.span.attributes.get("media_altered") else "Sent"
        return tag(
            "section.card",
            tag("header", tag("code", item.key), badge(form, tone), recalled, cost),
            side_by_side(("Original", original), (side, [sent, label])),
            data_key=item.key,
        )

    # Messages.

    async def _messages(self) -> Child:
        if not self.rows:
            why = "This trace does not say which they were."
            if self.outline:
                why = "A sub-agent's messages are not stored."
            return [tag("h3", "Messages sent"), absent("not-captured", why)]
        everything = bool(self.gallery.request.param("all"))
        rows = self.rows if everything else self.rows[-_MAX_MESSAGES:]
        by_row = defaultdict[int | None, deque[_Placed]](deque)
        for placed in self.media:
            by_row[placed.row].append(placed)
        shown: list[Child] = []
        if older := len(self.rows) - len(rows):
            shown.append(self._more(f"Show {older:,} earlier messages"))
        elif notice := self.outline.get("notice"):
            shown.append(await self._message(NOTICE_ROW, Message.user(notice), by_row[NOTICE_ROW]))
        shown += [await self._message(row.index, row.sent, by_row[row.index]) for row in rows]
        count = f"{len(self.rows):,} of the conversation's {len(self.history.rows):,}"
        if len(self.rows) == len(self.history.rows):
            count = f"all {len(self.rows):,}"
        summary = tag("summary", tag("h3", "Messages sent"), " ", tag("small", count))
        return tag("details.request", summary, shown, open=everything)

    async def _message(self, row: int, message: Message, media: deque[_Placed]) -> Html:
        """Its media take their labels in turn. Those that are left over were recalled after it."""

        async def show(key: str, view: View | None = None) -> Html:
            return await self._label(media.popleft()) if media else tag("code", key)

        length = dict(self.outline.get("shortened", ())).get(row)
        renderer = MessageRenderer(show, None, length)
        parts = [await renderer.part(part) for part in message.parts]
        parts += [*self._excerpts(row), *[await self._label(placed) for placed in media]]
        if row == NOTICE_ROW or self.history.rows[row].is_internal:
            return renderer.framed(message, parts, BY_THE_LIBRARY)
        return renderer.framed(message, parts, None if length is None else "cut short")

    async def _label(self, placed: _Placed) -> Html:
        item = placed.item
        is_readable = isinstance(await self.gallery.find(item.key), Asset)
        words = placed.label if is_readable and placed.label else f"[{item.kind} {item.key} …]"
        form = None if item.form == "label" else badge(_FORMS[item.form], item.kind)
        return tag("p.label", tag("code", words), " ", form)

    def _excerpts(self, row: int) -> Iterator[Html]:
        """The trimmed messages that recall showed again after this row."""
        if not any(item.get("key") is None for item in self.span.attributes.get("recalled", ())):
            return
        for entry in self.history.recalls.entries:
            if entry.row == row:
                sent = {each.index for each in self.rows}
                if trimmed := [each for each in entry.messages if each.row not in sent]:
                    yield tag("pre.recalled", recalled_messages(trimmed).text, dir="auto")


async def _what_went(gallery: Gallery, asset: Asset, item: SentMedia) -> Child:
    if item.form == "original":
        return gallery.original(asset)
    shown: list[Child] = []
    for name in item.renditions:
        if kept := await asset.derived(name):
            shown.append(await _rendition(gallery, asset, name, kept))
        else:
            shown.append(absent("not-captured", "It was sent, but the store has lost its copy."))
    return shown or absent("not-captured", "It was sent, but no copy was kept.")


async def _rendition(gallery: Gallery, asset: Asset, name: str, kept: Derived) -> Child:
    """A rendition's text and files, in the order in which the model got them."""
    files = [await gallery.piece(asset, name, *numbered) for numbered in enumerate(kept.pieces)]
    remaining, shown, caption = iter(files), list[Child](), None
    for item, following in pairwise([*sent_items(name, kept), ""]):
        if item is None:
            shown.append(tag("div.piece", caption, next(remaining)))
            caption = None
        elif following is None and len(item) < _MAX_CAPTION:
            caption = tag("pre", item)
        elif item:
            shown.append(tag("pre", item))
    return tag("div.parts.many", shown) if len(files) > 2 else shown
