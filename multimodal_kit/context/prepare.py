"""From the untouched history to one model's request.

This is where the other modules of `context` meet, in this order:

1. `window.py` says which assets are shown, and `fitting.py` converts them within the hard limits.
2. `trimming.py` cuts old messages if the request is still over its budget.
3. `recall.py` brings back what the user's message needs of all that was left out.
4. `rendering.py` writes the messages.

Nothing here changes the session. The steps that were taken come back as entries for its log.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.context import labels
from multimodal_kit.context.entries import Entry, RecalledMessage, WindowEntry
from multimodal_kit.context.history import EvictedRowsError, History, gone_uploads
from multimodal_kit.context.policy import Target
from multimodal_kit.context.rendering import (
    Rendering,
    in_thousandths,
    recalled_messages,
    weakest_first,
)
from multimodal_kit.context.rows import MediaRef
from multimodal_kit.context.tokens import (
    MESSAGE_TOKENS,
    json_tokens,
    message_tokens,
    text_tokens,
    tool_tokens,
)
from multimodal_kit.context.trimming import (
    Trimming,
    last_cut,
    notice,
    sent_rows,
    summarize,
    summary_tokens,
)
from multimodal_kit.context.window import REPLACED_BY, Selection, WindowSelector
from multimodal_kit.errors import ContextOverflowError, redact
from multimodal_kit.messages import Degradation, GenerateRequest, Message, TextPart

if TYPE_CHECKING:  # a turn with no media and no trimming needs none of these
    from multimodal_kit.context.fitting import Fitting
    from multimodal_kit.context.index import SessionIndex
    from multimodal_kit.context.recall import Recall

_NOTICE_TOKENS = 60
_NOTE_TOKENS = 14  # the most that a label's note adds
_BYTES_PER_TOKEN = 8  # text's share of a request's size, with room for escapes
_RECALL_SHARE = 0.6  # of the spare room; the rest is for the window and recent text


@dataclass(frozen=True)
class Prepared:
    request: GenerateRequest
    entries: Sequence[Entry]
    """The steps that the window, trimming and recall took, for the log."""
    uncorrected_tokens: int
    assets: Mapping[str, Asset]
    """Those that the request names."""
    inline_bytes: int = 0
    """Of the media that travels in the request's body."""
    text_bytes: int = 0
    """What was allowed for the rest of a body that has media."""


async def prepare(
    history: History,
    index: Callable[[], "SessionIndex"],
    registry: AssetRegistry,
    target: Target,
    base: GenerateRequest,
) -> Prepared:
    """`base` holds the instructions, tools and settings, to which history and media are added."""
    if target.capabilities.coordinates == "thousandths":
        base = in_thousandths(base)
    # Lowered limits and corrected estimates are guesses. What cannot fit them is left for the
    # provider to judge, since only its answer can put a wrong guess right.
    correction = history.estimate_correction(target.model, target.budget)
    attempt = partial(_Preparation, history, index, registry, base)
    if (lowered := _lowered(history, target)) is not target:
        with suppress(ContextOverflowError):
            preparation = attempt(lowered, correction)
            prepared = await preparation.run()
            is_tighter = lowered.budget < target.budget
            return _with_cause(prepared, target.model, preparation.trimmed if is_tighter else 0)
    if correction > 1:
        with suppress(ContextOverflowError):
            return await attempt(target, correction).run()
    return await attempt(target, min(correction, 1)).run()


def _lowered(history: History, target: Target) -> Target:
    """The target under the limits that its provider's errors have taught, if any are in force."""
    if learned := history.corrections.get(target.model):
        if (tokens := learned.tokens.value) and tokens < target.budget:
            target = replace(target, budget=tokens)
        if (size := learned.bytes.value) and size < target.capabilities.max_request_bytes:
            smaller = replace(target.capabilities, max_request_bytes=size)
            target = replace(target, capabilities=smaller)
    return target


def _with_cause(prepared: Prepared, model: str, trimmed: int) -> Prepared:
    """What a lowered limit leaves out is reported in every turn, and not only when it is cut."""
    found = list(prepared.request.degradations)
    if trimmed and (degradation := _trimmed(trimmed, model)) not in found:
        found.append(degradation)
    cause = " The limit is lowered for some turns, because the provider refused a larger request."
    degradations = [
        it.model_copy(update={"reason": it.reason + cause})
        if it.kind in ("trimmed", "shrunk") or "request was over" in it.reason
        else it
        for it in found
    ]
    return replace(prepared, request=replace(prepared.request, degradations=degradations))


def _trimmed(messages: int, model: str) -> Degradation:
    reason = f"The first {messages} messages no longer fit, and are left out."
    return Degradation(kind="trimmed", reason=reason, model=model)


class _Preparation:
    def __init__(
        self,
        history: History,
        index: Callable[[], "SessionIndex"],
        registry: AssetRegistry,
        base: GenerateRequest,
        target: Target,
        correction: float,
    ) -> None:
        self._history, self._registry, self._target, self._base = history, registry, target, base
        self._index = index
        budgets, stored = (target.budget, target.media_budget), history.windows.get(target.model)
        is_current = stored is not None and stored.budgets == budgets
        self._window = (
            stored if stored and is_current else WindowEntry(model=target.model, budgets=budgets)
        )
        self._correction, self._text_bytes = correction, 0
        self._fixed = self._fixed_tokens()
        self._room = int(target.budget / self._correction) - self._fixed
        self._summary = history.summary if target.policy.summarizer else None
        summarized = self._summary.end if self._summary else 0
        first_needed = min(self._window.start, summarized if target.policy.summarizer else inf)
        if first_needed < history.evicted_until:
            raise EvictedRowsError
        self._rows, self._cut_short = sent_rows(history, self._window.start, self._room)
        self._refs: list[MediaRef] = []
        """Every place where an asset appears in those rows or outlasts its own, oldest first."""
        self._assets: dict[str, Asset] = {}
        self._selection = Selection()
        self._media_window: WindowSelector | None = None
        self._fitting: Fitting | None = None
        self._recall: Recall | None = None
        self._recalls = history.recalls
        self._recalled_messages: dict[int, list[RecalledMessage]] = {}
        self._degradations: list[Degradation] = []
        self._entries: list[Entry] = []

    @property
    def trimmed(self) -> int:
        """How many messages are left out."""
        return self._window.start

    async def run(self) -> Prepared:
        history, first = self._history, self._window
        if history.kinds or self._recalls.entries:
            await self._find_refs()
        elif not self._wants_recall() and (plain := self._plain_text()):
            return plain
        if self._refs:
            await self._fit_window()
        if self._wants_recall():
            await self._start_recall()
        rendering = self._rendering()
        tokens = await self._trim_to_fit(rendering)
        if self._recall is None and self._wants_recall():  # it has just been trimmed
            await self._start_recall()
        if self._recall and await self._add_recalled(self._recall):
            rendering = self._rendering()
            tokens = await self._trim_to_fit(rendering)
        if tokens > self._room and self._recalled_messages:
            self._recalled_messages = {}
            tokens = await self._trim_to_fit(rendering)
        if tokens > self._room:
            raise self._overflow(tokens)
        if dropped := {ref.id for ref in self._selection.dropped} - self._window.dropped:
            self._window = self._window.model_copy(
                update={"dropped": self._window.dropped | dropped}
            )
        if self._window is not first:
            self._entries.append(self._window)
        request = replace(
            self._base,
            messages=self._messages(rendering),
            media=rendering.media,
            estimated_tokens=round((self._fixed + tokens) * self._correction),
            sightings=rendering.sightings,
            degradations=self._all_degradations(first),
            recalled=rendering.recalled,
            shown_sizes=rendering.shown_sizes,
        )
        if any(tool.name == "code_execution" for tool in request.provider_tools):
            from multimodal_kit.context.sandbox import with_sandbox_files

            request = await with_sandbox_files(request, history, self._assets, self._target)
        converted = self._fitting.converted.values() if self._fitting else ()
        sizes = sum(each.cost.inline_bytes for each in converted), self._text_bytes
        return Prepared(request, self._entries, self._fixed + tokens, self._assets, *sizes)

    def _plain_text(self) -> Prepared | None:
        """The request for a conversation of text that fits whole, which needs none of the steps."""
        tokens = sum([row.tokens for row in self._rows if row.message.role != "system"])
        in_pixels = self._target.capabilities.coordinates == "pixels"
        if self._window.start or self._cut_short or tokens > self._room or not in_pixels:
            return None
        messages = [*self._base.messages, *[row.sent for row in self._rows if row.is_sent]]
        estimate = round((self._fixed + tokens) * self._correction)
        request = replace(self._base, messages=messages, estimated_tokens=estimate)
        return Prepared(request, (), self._fixed + tokens, {})

    def _fixed_tokens(self) -> int:
        base, history = self._base, self._history
        tokens = sum(map(message_tokens, base.messages)) + tool_tokens(base.tools)
        tokens += sum(history.rows[index].tokens for index in history.system_rows)
        return tokens + (json_tokens(base.output_schema) if base.output_schema else 0)

    def _all_degradations(self, first: WindowEntry) -> list[Degradation]:
        found = [*self._degradations, *(self._fitting.degradations if self._fitting else ())]
        reason = "The provider refused it lately, so it is left out for some turns."
        found += [
            Degradation(kind="omitted", reason=reason, key=ref.key, model=self._target.model)
            for ref, why in self._selection.reasons.items()
            if why == labels.REFUSED
        ]
        if self.trimmed > first.start:
            found.append(_trimmed(self.trimmed, self._target.model))
        if self._cut_short:
            reason = f"Of the earlier messages, {self._cut_short} cannot fit and went as excerpts."
            found.append(Degradation(kind="trimmed", reason=reason, model=self._target.model))
        return [*found, *(self._recall.degradations if self._recall else ())]

    # The media window.

    async def _find_refs(self) -> None:
        history, recalls = self._history, self._recalls
        refs = [
            *map(history.ref, self._window.carried),
            *(r for row in self._rows for r in row.refs),
        ]
        if self._target.policy.recall:
            # What was named joins the window only in a later turn, so that this one's stays as it is.
            refs += recalls.earlier_named
            refs += recalls.last_named if recalls.turn < history.turn_start else ()
        refs.sort(key=lambda ref: ref.id)
        keys = (ref.key for ref in (*refs, *recalls.refs, *recalls.last_named))
        self._assets = await self._registry.find([*keys, *history.pins])
        placed = {ref.key for ref in refs if not (ref.looked_at or ref.recalled)}
        pins = [key for key in history.pins if key in self._assets and key not in placed]
        self._refs = [*(MediaRef(-1, n, self._assets[k].part) for n, k in enumerate(pins)), *refs]

    async def _fit_window(self) -> None:
        self._degradations += gone_uploads(
            self._history, self._refs, self._assets, self._target.model
        )
        window = WindowSelector(self._history, self._window, self._refs, self._assets, self._target)
        self._media_window, self._selection = window, window.select()
        fitting = self._start_fitting()
        fitting.check_unreadable()
        window.step(self._selection, await fitting.earlier_tokens())
        await fitting.fit()

    def _start_fitting(self) -> "Fitting":
        from multimodal_kit.context.fitting import Fitting

        if self._fitting is None:
            text = self._fixed + min(self._room, sum(row.tokens for row in self._rows))
            self._text_bytes = _BYTES_PER_TOKEN * text
            inline_bytes = self._target.capabilities.max_request_bytes - self._text_bytes
            self._fitting = Fitting(
                self._history,
                self._selection,
                self._assets,
                self._target,
                self._media_room(),
                inline_bytes,
            )
        return self._fitting

    def _media_room(self) -> int:
        """The tokens that are left once all text that can go has gone."""
        start = last_cut(self._history, self._window.start)
        rows, _ = sent_rows(self._history, start, self._room)
        named = {*self._selection.shown, *(ref for row in rows for ref in row.refs)}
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

    # Recall.

    def _wants_recall(self) -> bool:
        """Whether there may be anything to bring back, or to keep in view for being named."""
        history = self._history
        if not self._target.policy.recall or history.turn_without_recall == history.turn_start:
            return False
        if self._window.start or self._recalls.entries or self._selection.reasons:
            return True
        shown = self._fitting.shown_until if self._fitting else {}
        if any(until < inf for until in shown.values()):
            return True
        if len(shown) > 1 and self._refs[0].row < history.turn_start:
            return True
        said = (row.sent.text for row in history.rows[history.turn_start :])
        return self._registry.library is not None and any("asset_" in text for text in said)

    async def _start_recall(self) -> None:
        from multimodal_kit.context.recall import Recall

        self._recall = Recall(self._history, self._index(), self._registry, self._target)
        await self._recall.read(self._fitting.shown_until if self._fitting else {})

    async def _add_recalled(self, recall: "Recall") -> bool:
        """Add this turn's choice, or the last turn's if that stands. False if there is nothing."""
        from multimodal_kit.context.recall import InView

        shown = self._fitting.shown_until if self._fitting else {}
        room = self._fitting.spare_tokens if self._fitting else self._media_room()
        view = InView(shown, self._window.start, self._recalled_refs(shown))
        if entry := await recall.choose(view, int(room * _RECALL_SHARE)):
            self._entries.append(entry)
            self._recalls = self._recalls.after(entry, self._history.turn_start)
            if missing := {item.part.key for item in entry.media} - self._assets.keys():
                self._assets |= await self._registry.find(missing)
        self._recalled_messages = {
            e.row: list(e.messages) for e in self._recalls.entries if e.messages
        }
        self._selection.recalled += self._recalled_refs(shown)
        if self._selection.recalled:
            await self._start_fitting().fit()
        return bool(self._selection.recalled or self._recalled_messages or self._selection.dropped)

    def _recalled_refs(self, shown_until: Mapping[str, float]) -> list[MediaRef]:
        """Those of recall's choices that this request would otherwise lack, and may still show."""
        history, recalls, target = self._history, self._recalls, self._target
        is_this_turn = recalls.turn == history.turn_start
        refs = [*recalls.refs, *(recalls.last_named if is_this_turn else ())]
        if not is_this_turn:
            is_large = sum(entry.tokens for entry in recalls.entries) > target.recall_budget
            is_old = recalls.turn < history.rows[max(history.turn_start - 1, 0)].turn
            if target.policy.media == "current_turn" or (is_large and is_old):
                return []
        refused, found = history.refused.get(target.model, ()), dict[object, MediaRef]()
        in_window = [*self._selection.required, *self._selection.optional]
        for ref in refs:
            if ref.key not in self._assets or (ref.key in refused and ref.key not in shown_until):
                continue
            is_closer_look = ref.part.type == "video" and ref.part.view and ref.part.view.seconds
            is_in_view = shown_until.get(ref.key) == inf and not is_closer_look
            if not (ref.is_whole or (ref.recalled and ref.recalled.excerpt)):
                is_in_view = is_in_view or any(
                    ref.part == it.part and not it.looked_at for it in in_window
                )
            successor = self._media_window and self._media_window.successor(ref)
            # As in the window, an edit's source stays for the turn, to be compared with the result.
            if not is_in_view and not (successor and successor.row < history.turn_start):
                found.setdefault(ref.key if ref.is_whole else ref, ref)
        return list(found.values())

    def _trimmed_excerpts(self) -> dict[int, list[RecalledMessage]]:
        """By the row that they follow, the recalled messages that this request does not hold."""
        start = self._window.start
        trimmed = {
            row: [message for message in messages if message.row < start]
            for row, messages in self._recalled_messages.items()
        }
        return {
            row: messages
            for row, messages in trimmed.items()
            if messages and (row >= start or row >= self._history.turn_start)
        }

    # Trimming.

    async def _trim_to_fit(self, rendering: Rendering) -> int:
        """Take a step if the request is over its budget. Returns its tokens then."""
        converted = self._fitting.converted if self._fitting else {}
        trimming = Trimming(
            self._history, self._window, self._rows, rendering.label_tokens, converted
        )
        if (tokens := self._tokens(trimming)) <= self._room:
            return tokens
        pins = sum(trimming.label_tokens(ref) for ref in self._refs if ref.row < 0)
        room = self._room - self._untrimmable_tokens(trimming) - self._notice_room() - pins
        in_rows = [ref for ref in self._refs if ref.key in self._assets and not ref.recalled]
        start, earlier = trimming.step(in_rows, room)
        self._rows, self._cut_short = sent_rows(self._history, start, self._room)
        outlasting = [*earlier, *(ref for ref in self._refs if ref.recalled)]
        # What stays as a label must stay one, even once the asset that replaced it is out of sight.
        dropped = {ref.id for ref in outlasting if self._is_retired(ref)}
        visible = {ref.id for ref in (*outlasting, *(r for row in self._rows for r in row.refs))}
        step = {
            "start": start,
            "carried": tuple(ref.id for ref in earlier),
            "dropped": (self._window.dropped & visible) | dropped,
        }
        self._window = self._window.model_copy(update=step)
        self._refs = [ref for ref in self._refs if ref.row < 0 or ref.id in visible]
        await self._summarize(start)
        return self._tokens(trimming)

    def _tokens(self, trimming: Trimming) -> int:
        tokens = sum(map(trimming.weight, self._rows)) + self._untrimmable_tokens(trimming)
        carried = self._carried()
        if carried or self._window.start:
            tokens += MESSAGE_TOKENS + text_tokens(self._notice())
        return tokens + sum(map(trimming.label_tokens, carried))

    def _untrimmable_tokens(self, trimming: Trimming) -> int:
        """Of the media that is shown, and of all that recall adds."""
        converted = self._fitting.converted if self._fitting else {}
        tokens = sum(each.cost.tokens for each in converted.values())
        tokens += sum(trimming.label_tokens(ref) for ref in converted if ref.recalled)
        excerpts = map(recalled_messages, self._trimmed_excerpts().values())
        return tokens + sum(text_tokens(part.text) for part in excerpts)

    def _carried(self) -> list[MediaRef]:
        """Pins, and media that the model is still told of although its message is trimmed."""
        carried = set(self._window.carried)
        return [ref for ref in self._refs if ref.row < 0 or ref.id in carried]

    def _is_retired(self, ref: MediaRef) -> bool:
        return self._selection.reasons.get(ref, "").startswith(REPLACED_BY)

    async def _summarize(self, end: int) -> None:
        model, last = self._target.policy.summarizer, self._summary
        rows = self._history.rows[last.end if last else 0 : end]
        rows = [row for row in rows if row.message.role != "system" and row.is_sent]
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

    # Rendering.

    def _rendering(self) -> Rendering:
        return Rendering(
            self._assets,
            self._fitting.converted if self._fitting else {},
            self._selection.reasons,
            self._target,
            self._history.turn_start,
            self._recall.hint if self._recall else None,
        )

    def _notice(self) -> str:
        return notice(self._window.start, self._summary, self._base.tools, self._target)

    def _messages(self, rendering: Rendering) -> list[Message]:
        history, start = self._history, self._window.start
        added: dict[int, list[MediaRef | TextPart]] = {}
        for row, excerpts in self._trimmed_excerpts().items():
            added[row] = [recalled_messages(excerpts)]
            rendering.note_messages(row, excerpts)
        converted = self._fitting.converted if self._fitting else {}
        for ref in sorted((ref for ref in converted if ref.recalled), key=weakest_first):
            added.setdefault(ref.row, []).append(ref)
        sent = {row.index for row in self._rows} if added else set()
        homeless = [item for row, items in added.items() if row not in sent for item in items]
        messages = [
            *self._base.messages,
            *(history.rows[i].sent for i in history.system_rows if i < start),
        ]
        if (carried := self._carried()) or start:
            messages.append(rendering.notice(self._notice(), [*carried, *homeless]))
        return messages + [
            rendering.message(row, added.get(row.index, ()))
            if row.refs or row.index in added
            else row.sent
            for row in self._rows
            if row.is_sent
        ]

    def _overflow(self, tokens: int) -> ContextOverflowError:
        needed = round((self._fixed + tokens) * self._correction)
        return ContextOverflowError(
            f"The latest message, with the instructions and tools, takes about {needed:,} tokens, and "
            f"the budget for {self._target.model} is {self._target.budget:,}. Shorten it, attach long "
            "text as a document, raise ContextPolicy.max_input_tokens or use a larger model."
        )
