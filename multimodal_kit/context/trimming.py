"""Which messages are sent. Trimming moves in large steps, so that prefixes stay cached."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from multimodal_kit.context.entries import WindowEntry
from multimodal_kit.context.history import History, Row, Slot
from multimodal_kit.messages import ContentPart, TextPart

_EXCERPT = 400  # characters kept of a text that could never fit


def opening_rows(history: History, start: int) -> list[Row]:
    """What the user said to open the turn that a cut at `start` falls inside."""
    if start >= len(history.rows):
        return []
    said = (r for r in history.rows[history.rows[start].turn : start] if r.message.role != "system")
    return list(takewhile(lambda row: row.message.role == "user", said))


def sent_rows(history: History, start: int, room: int) -> list[Row]:
    """The rows from `start` on. An earlier one that could never fit stands as an excerpt, so that
    one mistaken paste does not push out all that came before it."""
    rows = [*opening_rows(history, start), *history.rows[start:]]
    return [_excerpt(r) if r.tokens > room and r.index < history.turn else r for r in rows]


def last_cut(history: History, start: int) -> int:
    """The latest place to cut: before the last call and its results, or the turn's opening."""
    rows = history.rows[max(start, history.turn) :]
    answers = (row.index for row in reversed(rows) if row.message.role == "assistant")
    return next(answers, max(start, history.turn))


@dataclass(frozen=True)
class Trimming:
    history: History
    window: WindowEntry
    rows: Sequence[Row]
    label_tokens: Callable[[Slot], int]
    attached: Collection[Slot]

    def weight(self, row: Row) -> int:
        """System messages always stay, so they are counted apart."""
        if row.slots:
            return row.tokens + sum(map(self.label_tokens, row.slots))
        return 0 if row.message.role == "system" else row.tokens

    def step(self, slots: Sequence[Slot], room: int) -> tuple[int, list[Slot]]:
        """The new first row, and the earlier slots to keep naming. Text is cut to half the room,
        and old labels get up to a quarter."""
        history = self.history
        tails = list(accumulate(map(self.weight, reversed(self.rows))))[::-1]
        after = {
            r.index: t
            for r, t in zip(self.rows, tails, strict=True)
            if r.index >= self.window.start
        }
        start = next(
            (i for i, t in after.items() if history.rows[i].turn == i and t <= room / 2), None
        )
        opening = 0
        if start is None:
            start = max(history.turn, self.window.start)
            if start > history.turn or after.get(start, 0) > room * 3 / 4:
                last = last_cut(history, start)
                opening = sum(map(self.weight, opening_rows(history, last)))
                cuts = (
                    i for i in range(start, last) if history.rows[i].message.role == "assistant"
                )
                start = next((i for i in cuts if opening + after[i] <= room / 2), last)
        sent = {row.index for row in opening_rows(history, start)}
        earlier = [slot for slot in slots if 0 <= slot.row < start and slot.row not in sent]
        left = room - opening - after.get(start, 0)
        return start, self._carried(earlier, min(left, room // 4))

    def _carried(self, slots: Sequence[Slot], room: int) -> list[Slot]:
        kept = {slot.key: slot for slot in slots if slot in self.attached and not slot.looked_at}
        looks = [slot for slot in slots if slot in self.attached and slot.looked_at]
        room -= sum(map(self.label_tokens, [*kept.values(), *looks]))
        for slot in reversed(slots):
            if slot.key not in kept and not slot.looked_at:
                room -= self.label_tokens(slot)
                if room < 0:
                    break
                kept[slot.key] = slot
        return sorted([*kept.values(), *looks], key=lambda slot: slot.id)


def _excerpt(row: Row) -> Row:
    if row.message.role == "system":
        return row
    message = row.message.model_copy(update={"parts": tuple(map(_shortened, row.message.parts))})
    short = Row(row.index, message, row.turn, row.trace_id)
    short.slots = row.slots
    return short


def _shortened(part: ContentPart) -> ContentPart:
    if part.type == "tool_result":
        return part.model_copy(update={"content": tuple(map(_shortened, part.content))})
    if part.type == "text" and len(part.text) > _EXCERPT:
        return TextPart(text=f"{part.text[:_EXCERPT]}… [the rest is too long to show]")
    return part
