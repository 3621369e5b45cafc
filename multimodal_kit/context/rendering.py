"""From history's rows and converted media to the messages that are sent.

Every asset stands in its place as a label, followed by whatever is shown of it. What recall brings
back goes after the message that asked for it, so that nothing earlier in the request changes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.entries import RecalledMedia, RecalledMessage
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rows import HistoryMessage, Labelled, MediaRef
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.messages import (
    Attachment,
    Citation,
    GenerateRequest,
    MediaPart,
    Message,
    Recollection,
    ResultPart,
    SentMedia,
    Size,
    TextPart,
    ToolResultPart,
    media_part,
)

if TYPE_CHECKING:
    from multimodal_kit.context.convert import ConvertedMedia

_ATTACHED_KINDS = ("image", "audio", "video")
_EXPLAINED = (labels.TOOLS_ONLY, labels.UNSHOWABLE, labels.REPEATED)
_IN_PIXELS, _IN_THOUSANDTHS = (
    b"In an image's pixels as shown.",
    b"From 0 to 1000, across and down an image.",
)
_REASONS = {
    "named": "the message names it",
    "matched": "it matches the message",
    "spread": "an even spread of the whole",
    "kept": "the last message matched it",
}


class Rendering:
    """Renders one request. The public attributes collect what was rendered."""

    def __init__(
        self,
        assets: Mapping[str, Asset],
        converted: Mapping[MediaRef, "ConvertedMedia"],
        reasons: Mapping[MediaRef, str],
        target: Target,
        turn_start: int,
        hint: Callable[[str], str] | None,
    ) -> None:
        self._assets, self._converted, self._reasons = assets, converted, reasons
        self._target, self._turn_start, self._hint = target, turn_start, hint
        self._in_pixels = target.capabilities.coordinates == "pixels"
        self._labels: dict[MediaRef, str] = {}
        self.media: dict[str, Attachment] = {}
        self.sightings: list[SentMedia] = []
        self.recalled: list[Recollection] = []
        self.shown_sizes: dict[str, Size] = {} if self._in_pixels else {"*": (1000, 1000)}

    def label_tokens(self, ref: MediaRef) -> int:
        return text_tokens(self._label(ref))

    def message(self, row: HistoryMessage, recalled: Sequence[MediaRef | TextPart] = ()) -> Message:
        if recalled or any(ref in self._converted for ref in row.refs):
            return self._message(row, recalled)
        # Most of a long history is labels that have not changed since the last request.
        basis = [(self._label(ref), self._reasons[ref]) for ref in row.refs]
        if (kept := row.labelled) and kept.basis == basis:
            self.sightings += kept.sightings
            return kept.message
        first, message = len(self.sightings), self._message(row, ())
        row.labelled = Labelled(basis, message, self.sightings[first:])
        return message

    def _message(self, row: HistoryMessage, recalled: Sequence[MediaRef | TextPart]) -> Message:
        parts = self._placed(row.sent.parts, iter(row.refs)) if row.refs else row.sent.parts
        if added := self._all_parts(recalled):
            if isinstance(last := parts[-1], ToolResultPart):
                parts = (*parts[:-1], last.model_copy(update={"content": (*last.content, *added)}))
            else:
                parts = (*parts, *added)
        return row.sent.model_copy(update={"parts": parts})

    def notice(self, text: str, items: Sequence[MediaRef | TextPart]) -> Message:
        """The message that stands for trimmed history, with the media that outlasts it."""
        return Message(role="user", parts=(TextPart(text=text), *self._all_parts(items)))

    def note_messages(self, row: int, messages: Iterable[RecalledMessage]) -> None:
        """Record that these trimmed messages are shown again after the one at `row`."""
        for message in messages:
            reason = self._reason("matched", message.words, row)
            self.recalled.append(Recollection(where=f"message {message.row + 1}", reason=reason))

    def _all_parts(self, items: Sequence[MediaRef | TextPart]) -> list[ResultPart]:
        return [
            part
            for item in items
            for part in (
                [item] if isinstance(item, TextPart) else self._parts(item, in_place=False)
            )
        ]

    def _placed(self, parts: Iterable[Any], refs: Iterator[MediaRef]) -> tuple[Any, ...]:
        placed: list[Any] = []
        for part in parts:
            if isinstance(part, MediaPart):
                placed += self._parts(next(refs), in_place=True)
            elif part.type == "tool_result":
                placed.append(part.model_copy(update={"content": self._placed(part.content, refs)}))
            else:
                placed.append(part)
        return tuple(placed)

    def _parts(self, ref: MediaRef, *, in_place: bool) -> list[ResultPart]:
        parts: list[ResultPart] = [TextPart(text=self._label(ref))]
        key, kind, converted = ref.key, ref.part.type, self._converted.get(ref)
        if converted is None:
            self.sightings.append(
                SentMedia(key=key, kind=kind, form="label", reason=self._reasons[ref])
            )
            return parts
        parts += [self._item(ref, item) for item in converted.items]
        if in_place and ref.part.echo:
            parts[-1] = parts[-1].model_copy(update={"echo": ref.part.echo})
        if converted.shown_size:
            self.shown_sizes[key] = self.shown_sizes.get("*", converted.shown_size)
        reason = None
        if item := ref.recalled:
            reason = self._reason(item.why, item.words, ref.row)
            self.recalled.append(Recollection(key=key, where=_where(item), reason=reason))
        self.sightings.append(
            SentMedia(
                key=key,
                kind=kind,
                form=converted.form,
                renditions=converted.renditions,
                tokens=converted.cost.tokens,
                recalled=reason,
            )
        )
        return parts

    def _reason(self, why: str, words: Sequence[str], row: int) -> str:
        if row < self._turn_start:
            return f"it stays from message {row + 1}"
        return f"{_REASONS[why]} ({', '.join(words)})" if words else _REASONS[why]

    def _item(self, ref: MediaRef, item: str | Attachment) -> ResultPart:
        key = ref.key
        if isinstance(item, str):
            page = labels.fenced_page(item, self._assets[key].info)
            source = (Citation(start=0, end=len(item), key=key, page=page),) if page else None
            return TextPart(text=item, citations=source)
        name, number = key, 1
        while name in self.media:
            number += 1
            name = f"{key}#{number}"
        self.media[name] = item
        kind = item.mime_type.partition("/")[0]
        return media_part(kind if kind in _ATTACHED_KINDS else "document", name)

    def _label(self, ref: MediaRef) -> str:
        if ref not in self._labels:
            asset = self._assets.get(ref.key)
            self._labels[ref] = (
                labels.label(asset.info, *self._note_and_hint(ref))
                if asset
                else labels.gone_label(ref.part.type, ref.key)
            )
        return self._labels[ref]

    def _note_and_hint(self, ref: MediaRef) -> tuple[str, str]:
        if converted := self._converted.get(ref):
            notes = ["shown again" if ref.recalled else "", converted.note]
            if converted.shown_size and not self._in_pixels:
                notes.append("give places in it from 0 to 1000")
            return ", ".join(filter(None, notes)), ""
        reason = self._reasons[ref]
        if reason in _EXPLAINED:
            return f"not shown: {reason}", ""
        hint = "" if ref.looked_at else self._what_it_is(ref)
        return labels.not_shown(self._target.can_view), hint

    def _what_it_is(self, ref: MediaRef) -> str:
        if ref.prompt:
            return labels.hint("made with", ref.prompt)
        return self._hint(ref.key) if self._hint else ""


def recalled_messages(messages: Iterable[RecalledMessage]) -> TextPart:
    quoted = labels.fenced("\n".join(message.text for message in messages), None, "history")
    return TextPart(text=f"[earlier messages that match, shown again]\n{quoted}")


def in_thousandths(request: GenerateRequest) -> GenerateRequest:
    """The request with `Box` and `Point` described for a model that counts from 0 to 1000."""

    def reworded(schema: Mapping[str, Any]) -> Mapping[str, Any]:
        text = to_json(schema)
        return (
            from_json(text.replace(_IN_PIXELS, _IN_THOUSANDTHS)) if _IN_PIXELS in text else schema
        )

    return replace(
        request,
        tools=[replace(tool, parameters=reworded(tool.parameters)) for tool in request.tools],
        output_schema=request.output_schema and reworded(request.output_schema),
    )


def _where(item: RecalledMedia) -> str:
    view, excerpt = item.part.view, item.excerpt
    if pages := excerpt.pages if excerpt else view and view.pages:
        return f"pages {labels.ranges(pages)}"
    stretches = excerpt.seconds if excerpt else [view.seconds] if view and view.seconds else ()
    return ", ".join(f"{labels.clock(start)} to {labels.clock(end)}" for start, end in stretches)


def weakest_first(ref: MediaRef) -> tuple[int, int]:
    """A sort key for what is recalled, since models favour the picture that they saw last.

    Matches are stored the best first. What is named keeps the message's order, and pictures that
    were sent together keep theirs.
    """
    why = ref.recalled.why if ref.recalled else None
    return (2, ref.number) if why == "named" else (why != "kept", -ref.number)
