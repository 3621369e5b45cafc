"""From rows and showings to the messages that are sent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from multimodal_kit.assets import Asset
from multimodal_kit.context import labels
from multimodal_kit.context.history import Row, Slot
from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.messages import (
    Attachment,
    MediaPart,
    Message,
    ResultPart,
    Sighting,
    Size,
    TextPart,
    media_part,
)

if TYPE_CHECKING:
    from multimodal_kit.context.forms import Showing

_ATTACHED_KINDS = ("image", "audio", "video")


class Rendering:
    """Puts a label in each asset's place, and after it whatever is shown of the asset."""

    def __init__(
        self,
        assets: Mapping[str, Asset],
        showings: Mapping[Slot, "Showing"],
        reasons: Mapping[Slot, str],
        can_view: bool,
    ) -> None:
        self._assets, self._showings, self._reasons = assets, showings, reasons
        self._can_view = can_view
        self._labels: dict[Slot, str] = {}
        self.media: dict[str, Attachment] = {}
        self.sightings: list[Sighting] = []
        self.shown_sizes: dict[str, Size] = {}

    def label_tokens(self, slot: Slot) -> int:
        return text_tokens(self._label(slot))

    def message(self, row: Row) -> Message:
        return row.sent.model_copy(update={"parts": self._placed(row.sent.parts, iter(row.slots))})

    def notice(self, text: str, slots: Sequence[Slot]) -> Message:
        parts = [part for slot in slots for part in self._parts(slot, in_place=False)]
        return Message(role="user", parts=(TextPart(text=text), *parts))

    def _placed(self, parts: Iterable[Any], slots: Iterator[Slot]) -> tuple[Any, ...]:
        placed: list[Any] = []
        for part in parts:
            if isinstance(part, MediaPart):
                placed += self._parts(next(slots), in_place=True)
            elif part.type == "tool_result":
                placed.append(
                    part.model_copy(update={"content": self._placed(part.content, slots)})
                )
            else:
                placed.append(part)
        return tuple(placed)

    def _parts(self, slot: Slot, *, in_place: bool) -> list[ResultPart]:
        parts: list[ResultPart] = [TextPart(text=self._label(slot))]
        key, kind, showing = slot.key, slot.part.type, self._showings.get(slot)
        if showing is None:
            self.sightings.append(
                Sighting(key=key, kind=kind, form="label", reason=self._reasons[slot])
            )
            return parts
        parts += [self._item(key, item) for item in showing.items]
        if in_place and slot.part.echo:
            parts[-1] = parts[-1].model_copy(update={"echo": slot.part.echo})
        if showing.shown_size:
            self.shown_sizes[key] = showing.shown_size
        self.sightings.append(
            Sighting(
                key=key,
                kind=kind,
                form=showing.form,
                renditions=showing.renditions,
                tokens=showing.cost.tokens,
            )
        )
        return parts

    def _item(self, key: str, item: str | Attachment) -> ResultPart:
        if isinstance(item, str):
            return TextPart(text=item)
        name, number = key, 1
        while name in self.media:
            number += 1
            name = f"{key}#{number}"
        self.media[name] = item
        kind = item.mime_type.partition("/")[0]
        return media_part(kind if kind in _ATTACHED_KINDS else "document", name)

    def _label(self, slot: Slot) -> str:
        if slot not in self._labels:
            asset = self._assets.get(slot.key)
            gone = labels.gone_label(slot.part.type, slot.key)
            self._labels[slot] = labels.label(asset.info, self._note(slot)) if asset else gone
        return self._labels[slot]

    def _note(self, slot: Slot) -> str:
        if showing := self._showings.get(slot):
            return showing.note
        reason = self._reasons[slot]
        if reason in (labels.TOOLS_ONLY, labels.UNSHOWABLE, labels.REPEATED):
            return f"not shown: {reason}"
        return labels.not_shown(self._can_view)
