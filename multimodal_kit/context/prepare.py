"""From the untouched history to one model's request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import TYPE_CHECKING, Any

from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.entries import Entry, SummaryEntry, WindowEntry
from multimodal_kit.context.history import EvictedRowsError, History, HistoryMessage, MediaRef
from multimodal_kit.context.policy import Target
from multimodal_kit.context.tokens import (
    MESSAGE_TOKENS,
    clip,
    json_tokens,
    message_tokens,
    text_tokens,
    tool_tokens,
)
from multimodal_kit.context.trimming import Trimming, last_cut, sent_rows, summarize, summary_tokens
from multimodal_kit.context.window import MediaWindow, Selection
from multimodal_kit.errors import AssetNotFoundError, ContextOverflowError, redact
from multimodal_kit.messages import (
    Attachment,
    Degradation,
    GenerateRequest,
    MediaPart,
    Message,
    ResultPart,
    SentMedia,
    Size,
    TextPart,
    media_part,
)

if TYPE_CHECKING:
    from multimodal_kit.context.convert import ConvertedMedia


_ATTACHED_KINDS = ("image", "audio", "video")


class Rendering:
    """Puts a label in each asset's place, and after it whatever is shown of the asset."""

    def __init__(
        self,
        assets: Mapping[str, Asset],
        converted: Mapping[MediaRef, "ConvertedMedia"],
        reasons: Mapping[MediaRef, str],
        can_view: bool,
    ) -> None:
        self._assets, self._converted, self._reasons = assets, converted, reasons
        self._can_view = can_view
        self._labels: dict[MediaRef, str] = {}
        self.media: dict[str, Attachment] = {}
        self.sightings: list[SentMedia] = []
        self.shown_sizes: dict[str, Size] = {}

    def label_tokens(self, ref: MediaRef) -> int:
        return text_tokens(self._label(ref))

    def message(self, row: HistoryMessage) -> Message:
        return row.sent.model_copy(update={"parts": self._placed(row.sent.parts, iter(row.refs))})

    def notice(self, text: str, refs: Sequence[MediaRef]) -> Message:
        parts = [part for ref in refs for part in self._parts(ref, in_place=False)]
        return Message(role="user", parts=(TextPart(text=text), *parts))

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
        key, kind, showing = ref.key, ref.part.type, self._converted.get(ref)
        if showing is None:
            self.sightings.append(
                SentMedia(key=key, kind=kind, form="label", reason=self._reasons[ref])
            )
            return parts
        parts += [self._item(key, item) for item in showing.items]
        if in_place and ref.part.echo:
            parts[-1] = parts[-1].model_copy(update={"echo": ref.part.echo})
        if showing.shown_size:
            self.shown_sizes[key] = showing.shown_size
        self.sightings.append(
            SentMedia(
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

    def _label(self, ref: MediaRef) -> str:
        if ref not in self._labels:
            asset = self._assets.get(ref.key)
            gone = labels.gone_label(ref.part.type, ref.key)
            self._labels[ref] = labels.label(asset.info, self._note(ref)) if asset else gone
        return self._labels[ref]

    def _note(self, ref: MediaRef) -> str:
        if showing := self._converted.get(ref):
            return showing.note
        reason = self._reasons[ref]
        if reason in (labels.TOOLS_ONLY, labels.UNSHOWABLE, labels.REPEATED):
            return f"not shown: {reason}"
        return labels.not_shown(self._can_view)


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
    if (ceiling := history.learned_input_limits.get(target.model, target.budget)) < target.budget:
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
        self._correction = history.estimate_correction(target.model, target.budget)
        self._fixed = self._fixed_tokens()
        self._room = int(target.budget / self._correction) - self._fixed
        self._summary = history.summary if target.policy.summarizer else None
        summarized = self._summary.end if self._summary else 0
        if (
            min(self._window.start, summarized if target.policy.summarizer else inf)
            < history.evicted_until
        ):
            raise EvictedRowsError
        self._assets: dict[str, Asset] = {}
        self._selection = Selection()
        self._converted: dict[MediaRef, ConvertedMedia] = {}
        self._degradations: list[Degradation] = []
        self._entries: list[Entry] = []

    async def run(self) -> Prepared:
        first = self._window
        rows = sent_rows(self._history, first.start, self._room)
        refs = await self._refs(rows) if self._history.kinds else []
        if refs:
            await self._show(refs)
        rendering = Rendering(
            self._assets, self._converted, self._selection.reasons, self._target.can_view
        )
        trimming = Trimming(self._history, first, rows, rendering.label_tokens, self._converted)
        tokens = self._tokens(trimming, rows, refs)
        if tokens > self._room:
            rows = await self._trim(trimming, refs)
            tokens = self._tokens(trimming, rows, refs)
        if tokens > self._room:
            raise self._overflow(tokens)
        if self._window is not first:
            self._entries.append(self._window)
        request = replace(
            self._base,
            messages=self._messages(rendering, rows, refs),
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

    async def _refs(self, rows: Sequence[HistoryMessage]) -> list[MediaRef]:
        """Every place where an asset appears in the request, oldest first."""
        history = self._history
        refs = [*map(history.ref, self._window.carried), *(s for row in rows for s in row.refs)]
        refs.sort(key=lambda ref: ref.id)
        self._assets = await self._registry.find([*(ref.key for ref in refs), *history.pins])
        placed = {ref.key for ref in refs if not ref.looked_at}
        pins = [key for key in history.pins if key in self._assets and key not in placed]
        return [*(MediaRef(-1, n, self._assets[key].part) for n, key in enumerate(pins)), *refs]

    async def _show(self, refs: Sequence[MediaRef]) -> None:
        from multimodal_kit.context.window import Fitting

        history, target = self._history, self._target
        gone = self._gone_uploads(refs)
        window = MediaWindow(history, self._window, refs, self._assets, target)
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
        self._converted, self._degradations = fitting.converted, [*gone, *fitting.degradations]
        if selection.dropped:
            dropped = self._window.dropped | {ref.id for ref in selection.dropped}
            self._window = self._window.model_copy(update={"dropped": dropped})

    def _gone_uploads(self, refs: Sequence[MediaRef]) -> list[Degradation]:
        """What the user sent in this turn and is no more. No model answers about it unseen."""
        history, model = self._history, self._target.model
        gone = [s for s in refs if history.is_current_upload(s) and s.key not in self._assets]
        for ref in gone:
            later = history.rows[ref.row + 1 :]
            if ref.row > history.last_answer_index and all(
                row.message.role != "user" for row in later
            ):
                raise AssetNotFoundError(
                    f"{ref.key} was deleted or expired before the model saw it. Send it again."
                )
        reason = "It was deleted or has expired."
        return [Degradation(kind="omitted", reason=reason, key=s.key, model=model) for s in gone]

    def _media_room(self) -> int:
        """The tokens that are left once all text that can go has gone."""
        start = last_cut(self._history, self._window.start)
        rows = sent_rows(self._history, start, self._room)
        chosen = [*self._selection.required, *self._selection.optional]
        named = {*chosen, *(ref for row in rows for ref in row.refs)}
        text = sum(row.tokens for row in rows if row.message.role != "system")
        if text > self._room:
            raise self._overflow(text)
        text += sum(_NOTE_TOKENS + self._bare_label_tokens(ref) for ref in named)
        return self._room - text - (self._notice_room() if start or self._history.pins else 0)

    def _bare_label_tokens(self, ref: MediaRef) -> int:
        asset = self._assets.get(ref.key)
        return text_tokens(labels.label(asset.info) if asset else ref.key)

    def _notice_room(self) -> int:
        return _NOTICE_TOKENS + (
            summary_tokens(self._target) if self._target.policy.summarizer else 0
        )

    def _tokens(
        self, trimming: Trimming, rows: Sequence[HistoryMessage], refs: Sequence[MediaRef]
    ) -> int:
        tokens = sum(map(trimming.weight, rows)) + self._media_tokens()
        carried = self._carried(refs)
        if carried or self._window.start:
            tokens += MESSAGE_TOKENS + text_tokens(self._notice())
        return tokens + sum(map(trimming.label_tokens, carried))

    def _media_tokens(self) -> int:
        return sum(showing.cost.tokens for showing in self._converted.values())

    def _carried(self, refs: Sequence[MediaRef]) -> list[MediaRef]:
        carried = set(self._window.carried)
        return [ref for ref in refs if ref.row < 0 or ref.id in carried]

    async def _trim(self, trimming: Trimming, refs: Sequence[MediaRef]) -> list[HistoryMessage]:
        pins = sum(trimming.label_tokens(ref) for ref in refs if ref.row < 0)
        room = self._room - self._media_tokens() - self._notice_room() - pins
        start, earlier = trimming.step([ref for ref in refs if ref.key in self._assets], room)
        rows = sent_rows(self._history, start, self._room)
        # What stays as a label must stay one, even once the asset that replaced it is out of sight.
        dropped = {ref.id for ref in earlier if self._is_retired(ref)}
        visible = {ref.id for row in rows for ref in row.refs} | {ref.id for ref in earlier}
        step = {
            "start": start,
            "carried": tuple(ref.id for ref in earlier),
            "dropped": (self._window.dropped & visible) | dropped,
        }
        self._window = self._window.model_copy(update=step)
        await self._summarize(start)
        return rows

    def _is_retired(self, ref: MediaRef) -> bool:
        return self._selection.reasons.get(ref, "").startswith("replaced")

    async def _summarize(self, end: int) -> None:
        model, last = self._target.policy.summarizer, self._summary
        rows = self._history.rows[last.end if last else 0 : end]
        rows = [row for row in rows if row.message.role != "system"]
        if model is None or not rows:
            return
        assets = await self._registry.find(ref.key for row in rows for ref in row.refs)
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
        self, rendering: Rendering, rows: Sequence[HistoryMessage], refs: Sequence[MediaRef]
    ) -> list[Message]:
        history, start = self._history, self._window.start
        messages = [
            *self._base.messages,
            *(history.rows[i].sent for i in history.system_rows if i < start),
        ]
        if (carried := self._carried(refs)) or start:
            messages.append(rendering.notice(self._notice(), carried))
        return messages + [rendering.message(row) if row.refs else row.sent for row in rows]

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
