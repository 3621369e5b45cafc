"""From the untouched history to one model's request."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import TYPE_CHECKING

from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.entries import Entry, SummaryEntry, WindowEntry
from multimodal_kit.context.history import History, ReleasedError, Row, Slot
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rendering import Rendering
from multimodal_kit.context.summary import summarize, summary_tokens
from multimodal_kit.context.tokens import (
    MESSAGE_TOKENS,
    clip,
    json_tokens,
    message_tokens,
    text_tokens,
    tool_tokens,
)
from multimodal_kit.context.trimming import Trimming, last_cut, sent_rows
from multimodal_kit.context.window import MediaWindow, Selection
from multimodal_kit.errors import AssetNotFoundError, ContextOverflowError, redact
from multimodal_kit.messages import Degradation, GenerateRequest, Message

if TYPE_CHECKING:
    from multimodal_kit.context.forms import Showing

_NOTICE_TOKENS = 60
_NOTE_TOKENS = 14  # the most that a label's note adds
_BYTES_PER_TOKEN = 8  # text's share of a request's size, with room for escapes


@dataclass(frozen=True)
class Prepared:
    request: GenerateRequest
    entries: Sequence[Entry]
    """The steps that the window took, for the log."""
    uncorrected_tokens: int
    assets: Mapping[str, Asset]
    """Those that the request names."""


async def prepare(
    history: History, registry: AssetRegistry, target: Target, base: GenerateRequest
) -> Prepared:
    """`base` holds the instructions, tools and settings, to which history and media are added."""
    if (ceiling := history.ceilings.get(target.model, target.budget)) < target.budget:
        # A ceiling is a guess from an overflow. What cannot fit it is left for the provider to judge.
        with suppress(ContextOverflowError):
            return await _Preparation(
                history, registry, replace(target, budget=ceiling), base
            ).run()
    return await _Preparation(history, registry, target, base).run()


class _Preparation:
    def __init__(
        self, history: History, registry: AssetRegistry, target: Target, base: GenerateRequest
    ) -> None:
        self._history, self._registry, self._target, self._base = history, registry, target, base
        budgets = target.budget, target.media_budget
        stored = history.windows.get(target.model)
        fresh = stored is None or stored.budgets != budgets
        self._window = (
            stored if stored and not fresh else WindowEntry(model=target.model, budgets=budgets)
        )
        self._correction = history.correction(target.model, target.budget)
        self._fixed = self._fixed_tokens()
        self._room = int(target.budget / self._correction) - self._fixed
        self._summary = history.summary if target.policy.summarizer else None
        summarized = self._summary.end if self._summary else 0
        if (
            min(self._window.start, summarized if target.policy.summarizer else inf)
            < history.released
        ):
            raise ReleasedError
        self._assets: dict[str, Asset] = {}
        self._selection = Selection()
        self._showings: dict[Slot, Showing] = {}
        self._degradations: list[Degradation] = []
        self._entries: list[Entry] = []

    async def run(self) -> Prepared:
        first = self._window
        rows = sent_rows(self._history, first.start, self._room)
        slots = await self._slots(rows) if self._history.kinds else []
        if slots:
            await self._show(slots)
        rendering = Rendering(
            self._assets, self._showings, self._selection.reasons, self._target.can_view
        )
        trimming = Trimming(self._history, first, rows, rendering.label_tokens, self._showings)
        tokens = self._tokens(trimming, rows, slots)
        if tokens > self._room:
            rows = await self._trim(trimming, slots)
            tokens = self._tokens(trimming, rows, slots)
        if tokens > self._room:
            raise self._overflow(tokens)
        if self._window is not first:
            self._entries.append(self._window)
        request = replace(
            self._base,
            messages=self._messages(rendering, rows, slots),
            media=rendering.media,
            estimated_tokens=round((self._fixed + tokens) * self._correction),
            sightings=rendering.sightings,
            degradations=self._degradations,
            shown_sizes=rendering.shown_sizes,
        )
        return Prepared(request, self._entries, self._fixed + tokens, self._assets)

    def _fixed_tokens(self) -> int:
        base, history = self._base, self._history
        tokens = sum(map(message_tokens, base.messages)) + tool_tokens(base.tools)
        tokens += sum(history.rows[index].tokens for index in history.system_rows)
        return tokens + (json_tokens(base.output_schema) if base.output_schema else 0)

    async def _slots(self, rows: Sequence[Row]) -> list[Slot]:
        """Every place where an asset appears in the request, oldest first."""
        history = self._history
        slots = [*map(history.slot, self._window.carried), *(s for row in rows for s in row.slots)]
        slots.sort(key=lambda slot: slot.id)
        self._assets = await self._registry.find([*(slot.key for slot in slots), *history.pins])
        placed = {slot.key for slot in slots if not slot.looked_at}
        pins = [key for key in history.pins if key in self._assets and key not in placed]
        return [*(Slot(-1, n, self._assets[key].part) for n, key in enumerate(pins)), *slots]

    async def _show(self, slots: Sequence[Slot]) -> None:
        from multimodal_kit.context.fitting import Fitting

        history, target = self._history, self._target
        gone = self._gone_uploads(slots)
        window = MediaWindow(history, self._window, slots, self._assets, target)
        self._selection = selection = window.select()
        text_bytes = min(self._room, sum(row.tokens for row in history.rows[self._window.start :]))
        inline_bytes = target.capabilities.max_request_bytes - _BYTES_PER_TOKEN * (
            text_bytes + self._fixed
        )
        fitting = Fitting(
            history, selection, self._assets, target, self._media_room(), inline_bytes
        )
        window.step(selection, await fitting.earlier_tokens())
        await fitting.fit()
        self._showings, self._degradations = fitting.showings, [*gone, *fitting.degradations]
        if selection.dropped:
            dropped = self._window.dropped | {slot.id for slot in selection.dropped}
            self._window = self._window.model_copy(update={"dropped": dropped})

    def _gone_uploads(self, slots: Sequence[Slot]) -> list[Degradation]:
        """What the user sent in this turn and is no more. No model answers about it unseen."""
        history, model = self._history, self._target.model
        gone = [s for s in slots if history.is_owed(s) and s.key not in self._assets]
        for slot in gone:
            later = history.rows[slot.row + 1 :]
            if slot.row > history.answered and all(row.message.role != "user" for row in later):
                raise AssetNotFoundError(
                    f"{slot.key} was deleted or expired before the model saw it. Send it again."
                )
        reason = "It was deleted or has expired."
        return [Degradation(kind="omitted", reason=reason, key=s.key, model=model) for s in gone]

    def _media_room(self) -> int:
        """The tokens that are left once all text that can go has gone."""
        start = last_cut(self._history, self._window.start)
        rows = sent_rows(self._history, start, self._room)
        chosen = [*self._selection.required, *self._selection.optional]
        named = {*chosen, *(slot for row in rows for slot in row.slots)}
        text = sum(row.tokens for row in rows if row.message.role != "system")
        if text > self._room:
            raise self._overflow(text)
        text += sum(_NOTE_TOKENS + self._bare_label_tokens(slot) for slot in named)
        return self._room - text - (self._notice_room() if start or self._history.pins else 0)

    def _bare_label_tokens(self, slot: Slot) -> int:
        asset = self._assets.get(slot.key)
        return text_tokens(labels.label(asset.info) if asset else slot.key)

    def _notice_room(self) -> int:
        return _NOTICE_TOKENS + (
            summary_tokens(self._target) if self._target.policy.summarizer else 0
        )

    def _tokens(self, trimming: Trimming, rows: Sequence[Row], slots: Sequence[Slot]) -> int:
        tokens = sum(map(trimming.weight, rows)) + self._media_tokens()
        carried = self._carried(slots)
        if carried or self._window.start:
            tokens += MESSAGE_TOKENS + text_tokens(self._notice())
        return tokens + sum(map(trimming.label_tokens, carried))

    def _media_tokens(self) -> int:
        return sum(showing.cost.tokens for showing in self._showings.values())

    def _carried(self, slots: Sequence[Slot]) -> list[Slot]:
        carried = set(self._window.carried)
        return [slot for slot in slots if slot.row < 0 or slot.id in carried]

    async def _trim(self, trimming: Trimming, slots: Sequence[Slot]) -> list[Row]:
        pins = sum(trimming.label_tokens(slot) for slot in slots if slot.row < 0)
        room = self._room - self._media_tokens() - self._notice_room() - pins
        start, earlier = trimming.step([slot for slot in slots if slot.key in self._assets], room)
        rows = sent_rows(self._history, start, self._room)
        # What stays as a label must stay one, even once the asset that replaced it is out of sight.
        dropped = {slot.id for slot in earlier if self._is_retired(slot)}
        visible = {slot.id for row in rows for slot in row.slots} | {slot.id for slot in earlier}
        step = {
            "start": start,
            "carried": tuple(slot.id for slot in earlier),
            "dropped": (self._window.dropped & visible) | dropped,
        }
        self._window = self._window.model_copy(update=step)
        await self._summarize(start)
        return rows

    def _is_retired(self, slot: Slot) -> bool:
        return self._selection.reasons.get(slot, "").startswith("replaced")

    async def _summarize(self, end: int) -> None:
        model, last = self._target.policy.summarizer, self._summary
        rows = self._history.rows[last.end if last else 0 : end]
        rows = [row for row in rows if row.message.role != "system"]
        if model is None or not rows:
            return
        assets = await self._registry.find(slot.key for row in rows for slot in row.slots)
        try:
            self._summary = await summarize(model, last, rows, assets, self._target)
            self._entries.append(self._summary)
        except Exception as error:  # whatever went wrong, the turn can go on without it
            if usage := getattr(error, "usage", None):
                self._target.meter.charge(usage)
            reason = redact(f"Old messages were left out with no summary: {error}")
            self._degradations.append(Degradation(kind="trimmed", reason=reason, model=model.id))

    def _notice(self) -> str:
        if not self._window.start:
            return "[Pinned for this conversation:]"
        text = f"[Earlier messages ({self._window.start}) are left out. Their assets still work by key."
        if any(tool.name == "search_history" for tool in self._base.tools):
            text += " search_history finds them."
        return f"{text}]{_summary_text(self._summary, self._target)}"

    def _messages(
        self, rendering: Rendering, rows: Sequence[Row], slots: Sequence[Slot]
    ) -> list[Message]:
        history, start = self._history, self._window.start
        messages = [
            *self._base.messages,
            *(history.rows[i].sent for i in history.system_rows if i < start),
        ]
        if (carried := self._carried(slots)) or start:
            messages.append(rendering.notice(self._notice(), carried))
        return messages + [rendering.message(row) if row.slots else row.sent for row in rows]

    def _overflow(self, tokens: int) -> ContextOverflowError:
        needed = round((self._fixed + tokens) * self._correction)
        return ContextOverflowError(
            f"The latest message, with the instructions and tools, takes about {needed:,} tokens, and "
            f"the budget for {self._target.model} is {self._target.budget:,}. Shorten it, attach long "
            "text as a document, raise ContextPolicy.max_input_tokens or use a larger model."
        )


def _summary_text(summary: SummaryEntry | None, target: Target) -> str:
    if summary is None:
        return ""
    return "\n" + labels.fenced(clip(summary.text, summary_tokens(target)), None, "summary")
