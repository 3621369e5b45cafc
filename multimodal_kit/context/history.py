"""The state of a conversation, which is its log's entries applied in order.

A process keeps one `History` for each open session and applies only the entries that are new, so a
turn's cost does not grow with the session. Code outside `context` and `sessions` gets it as a
`HistoryView`, which cannot change it.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

from multimodal_kit.context.entries import (
    Entry,
    HeardEntry,
    MediaRefId,
    MessageEntry,
    Outcome,
    RecalledMedia,
    RecallEntry,
    SummaryEntry,
    WindowEntry,
)
from multimodal_kit.context.tokens import message_tokens
from multimodal_kit.messages import (
    AnyMediaPart,
    ContentPart,
    Message,
    Size,
    TextPart,
    ToolCallPart,
)
from multimodal_kit.usage import Usage

_FIRST_RECALLED = 1_000_000  # numbers recalled media apart from a message's own
_MAX_NAMED = 8
_MAX_PROMPT = 500
_INTERRUPTED = TextPart(text=" [interrupted]")


@dataclass(frozen=True, slots=True, eq=False)
class MediaRef:
    """One place where an asset appears: the `number`th media part of the message at `row`.

    A pinned asset that is in no message has the row -1.
    """

    row: int
    number: int
    part: AnyMediaPart
    role: str = "user"
    looked_at: bool = False
    """It is here because the model asked to see it."""
    spoken: bool = False
    """It is a recording that the user sent in place of words."""
    prompt: str = ""
    """For a tool's result, the words that its call was given."""
    recalled: RecalledMedia | None = None
    """Set if it is in no message, and recall shows it after the one at `row`."""

    @property
    def id(self) -> MediaRefId:
        return self.row, self.number

    @property
    def key(self) -> str:
        return self.part.key

    @property
    def is_label_only(self) -> bool:
        """It was attached not to be shown: on request, or as the model's own speech."""
        is_own_speech = self.role == "assistant" and self.part.type == "audio"
        return is_own_speech or (self.part.view is not None and self.part.view.label_only)

    @property
    def is_whole(self) -> bool:
        """Whether it stands for all of its asset, and not for a region, pages or a stretch."""
        view = self.part.view
        is_part = view is not None and bool(view.region or view.pages or view.seconds)
        return not (is_part or (self.recalled and self.recalled.excerpt))


@dataclass(frozen=True)
class Recalls:
    """What recall has brought back and still shows."""

    turn: int = -1
    """The first row of the latest turn that recalled anything."""
    entries: tuple[RecallEntry, ...] = ()
    refs: tuple[MediaRef, ...] = ()
    """That turn's entries, and their media."""
    last_named: tuple[MediaRef, ...] = ()
    """What the user named in the turn that recalled before it."""
    earlier_named: tuple[MediaRef, ...] = ()
    """What they named before that. Named media is the current work, so it joins the window."""

    def after(self, entry: RecallEntry, turn: int) -> "Recalls":
        kept = self
        if turn != self.turn:
            named = (
                r for r in self.refs if r.is_whole and r.recalled and r.recalled.why == "named"
            )
            earlier = (*self.earlier_named, *self.last_named)[-_MAX_NAMED:]
            kept = Recalls(turn, last_named=tuple(named), earlier_named=earlier)
        refs = (
            MediaRef(entry.row, number, item.part, "recall", recalled=item)
            for number, item in enumerate(entry.media, _FIRST_RECALLED + len(kept.refs))
        )
        return replace(kept, entries=(*kept.entries, entry), refs=(*kept.refs, *refs))

    def entries_of(self, turn: int) -> tuple[RecallEntry, ...]:
        return self.entries if turn == self.turn else ()


def prompt_of(call: ToolCallPart) -> str:
    """The words among a call's arguments. Keys and other identifiers are not words."""
    texts = (value for value in call.arguments.values() if isinstance(value, str))
    return " ".join(text[:_MAX_PROMPT] for text in texts if " " in text or "_" not in text)


VIEW_TOOL = "view_asset"


class HistoryMessage:
    """A stored message and its place in the conversation.

    `index` is its position, `trace_id` names the turn that wrote it, and `refs` has one item for
    each media part. The rest is worked out once here, since every request needs it.
    """

    __slots__ = ("index", "message", "refs", "sent", "tokens", "trace_id", "turn")

    def __init__(
        self, index: int, message: Message, turn: int, trace_id: str | None, prompt: str = ""
    ) -> None:
        self.index, self.message, self.trace_id = index, message, trace_id
        self.turn = turn
        """The index of its turn's first message."""
        self.sent = message
        """As a model gets it: an empty or interrupted message says that it is."""
        if message.interrupted or all(
            p.type == "text" and not p.text.strip() for p in message.parts
        ):
            marker = _INTERRUPTED if message.interrupted else TextPart(text="[no answer]")
            self.sent = message.model_copy(update={"parts": (*message.parts, marker)})
        self.tokens = message_tokens(self.sent)
        self.refs = tuple(self._ref(n, part, prompt) for n, part in enumerate(message.media))

    def _ref(self, number: int, part: AnyMediaPart, prompt: str) -> MediaRef:
        message = self.message
        looked_at = any(result.name == VIEW_TOOL for result in message.tool_results)
        spoken = message.role == "user" and part.type == "audio" and not message.text.strip()
        return MediaRef(self.index, number, part, message.role, looked_at, spoken, prompt)


_EVICTION_BATCH = 1000


class EvictedRowsError(Exception):
    """Rows that were evicted from memory are needed, so the log must be read again."""


class HistoryView(Protocol):
    """A conversation as it stands, read-only. It follows the session as messages are added."""

    @property
    def rows(self) -> Sequence[HistoryMessage]:
        """One for each message, oldest first."""

    @property
    def turn_start(self) -> int:
        """The index of the latest turn's first message."""

    @property
    def last_answer_index(self) -> int:
        """Of the model's last message that was not interrupted, or -1."""

    @property
    def open_calls(self) -> Mapping[str, ToolCallPart]:
        """The tool calls that have no result yet, by id."""

    @property
    def awaiting_approval(self) -> Sequence[str]:
        """The ids of the calls that wait for a decision."""

    @property
    def shown_sizes(self) -> Mapping[str, Size]:
        """For each image, the size that the coordinates in the last response refer to."""

    @property
    def kinds(self) -> Set[str]:
        """The kinds of all the media that has appeared."""

    @property
    def summary(self) -> SummaryEntry | None:
        """The latest summary of the messages that were trimmed."""

    @property
    def windows(self) -> Mapping[str, WindowEntry]:
        """By model id, where the window stands. There is none until something is left out."""

    @property
    def refused(self) -> Mapping[str, Set[str]]:
        """By model id, the keys of the media that its provider would not take."""


class History:
    """Built by applying entries in order. `HistoryView` explains the attributes that it has too."""

    def __init__(self) -> None:
        self.rows: list[HistoryMessage] = []
        self.evicted_until = 0
        """Rows before this one may be blanks, to save memory. `SessionLog.whole` reloads them."""
        self.system_rows: list[int] = []
        self.turn_start = 0
        self.last_answer_index = -1
        self.open_calls: dict[str, ToolCallPart] = {}
        self.awaiting_approval: tuple[str, ...] = ()
        self.shown_sizes: dict[str, Size] = {}
        self.kinds: set[str] = set()
        self.pins: dict[str, None] = {}
        self.summary: SummaryEntry | None = None
        self.receipts: dict[str, Outcome | int | None] = {}
        """By idempotency key: where its turn starts, then how it ended, and `None` once evicted."""
        self.paused_by: str | None = None
        """The idempotency key of the run whose calls wait for approval."""
        self.recalls = Recalls()
        self._edited_rows: list[int] = []
        self.state: dict[str, str | None] = {}
        self.usages: list[Usage] = []
        # By model:
        self.windows: dict[str, WindowEntry] = {}
        self.refused: dict[str, set[str]] = {}
        self.learned_input_limits: dict[str, int] = {}
        self.bills: dict[str, tuple[int, int]] = {}
        """The last request's estimated and billed input tokens."""

    def apply(self, entry: Entry) -> None:
        match entry.type:
            case "message":
                self._add(entry)
            case "window":
                self.windows[entry.model] = entry
            case "summary":
                self.summary = entry
            case "pin":
                self.pins[entry.key] = None
                self.kinds.add(entry.kind)
            case "unpin":
                self.pins.pop(entry.key, None)
            case "refusal":
                self.refused.setdefault(entry.model, set()).update(entry.keys)
                if entry.max_input_tokens:
                    self.learned_input_limits[entry.model] = entry.max_input_tokens
            case "approval":
                self.awaiting_approval, self.paused_by = entry.call_ids, None
                if entry.idempotency_key:
                    self.receipts[entry.idempotency_key] = self.turn_start
            case "heard":
                self._keep_heard(entry)
            case "usage":
                self._count(entry.usage)
            case "recall":
                self.recalls = self.recalls.after(entry, self.turn_start)
            case "state":
                self.state[entry.name] = entry.value
            case "receipt":
                self.receipts[entry.key] = entry.outcome
                if entry.outcome.finish_reason == "approval":
                    self.paused_by = entry.key

    def evict_old_rows(self) -> None:
        """Blank the rows that every model's window has passed, so that memory stays flat."""
        end = min((window.start for window in self.windows.values()), default=0)
        end = min(end, self.summary.end if self.summary else end, len(self.rows) - 1)
        if end - self.evicted_until < _EVICTION_BATCH:
            return
        end, blank = (
            self.rows[end].turn,
            HistoryMessage(-1, Message(role="user", parts=()), 0, None),
        )
        kept = {*self.system_rows, *(row for w in self.windows.values() for row, _ in w.carried)}
        self.rows[:end] = [row if row.index in kept else blank for row in self.rows[:end]]
        self.evicted_until = end
        self.receipts |= {key: None for key, it in self.receipts.items() if isinstance(it, Outcome)}

    def ref(self, at: MediaRefId) -> MediaRef:
        return self.rows[at[0]].refs[at[1]]

    @property
    def edits(self) -> int:
        """How many times a stored message was cut to what the user heard of it."""
        return len(self._edited_rows)

    def first_edited_row(self, since: int) -> int:
        """The earliest row that an edit after the first `since` has changed."""
        return min(self._edited_rows[since:], default=0)

    def is_current_upload(self, ref: MediaRef) -> bool:
        """Whether the user sent it in this turn, and so expects an answer about it."""
        return ref.role == "user" and ref.row >= self.turn_start

    def estimate_correction(self, model: str, budget: int) -> float:
        """What to multiply token estimates by, judging from this model's last bill.

        The error in a small request is mostly fixed overhead, so it is given less weight. A bill far
        below the estimate is ignored, because such a provider leaves cached tokens out of it.
        """
        estimated, billed = self.bills.get(model, (0, 0))
        if billed < estimated / 2:
            return 1
        error = (billed - estimated) / max(estimated, budget / 4)
        return 1 + (error if error > 0 else error / 2)  # the next text may not be so cheap

    def _add(self, entry: MessageEntry) -> None:
        message, index = entry.message, len(self.rows)
        if entry.starts_turn:
            self.turn_start = index
        if entry.idempotency_key:
            self.receipts[entry.idempotency_key] = index
        prompt = ""
        if message.role == "tool" and message.media:
            calls = (self.open_calls.get(result.call_id) for result in message.tool_results)
            prompt = " ".join(map(prompt_of, filter(None, calls)))
        row = HistoryMessage(index, message, self.turn_start, entry.trace_id, prompt)
        self.rows.append(row)
        self.kinds.update(ref.part.type for ref in row.refs)
        if message.role == "system":
            self.system_rows.append(index)
        elif message.role == "assistant":
            self.open_calls = {call.id: call for call in message.tool_calls}
            self.shown_sizes = entry.shown_sizes or {}
            self.last_answer_index = self.last_answer_index if message.interrupted else index
        for result in message.tool_results:
            self.open_calls.pop(result.call_id, None)
        if not self.open_calls:
            self.awaiting_approval = ()
        if usage := entry.usage:
            self._count(usage)
            if entry.model and entry.estimated_tokens and usage.input_tokens:
                self.bills[entry.model] = entry.estimated_tokens, usage.input_tokens

    def _count(self, usage: Usage) -> None:
        self.usages.append(usage)
        if len(self.usages) > 100:  # summed in batches, since few callers ever ask
            self.usages = [Usage.sum(self.usages)]

    def _keep_heard(self, entry: HeardEntry) -> None:
        left = entry.characters
        for row in [row for row in self.rows if row.trace_id == entry.trace_id]:
            if row.message.role == "assistant":
                length = len(row.message.text)
                if length > left:
                    self._edited_rows.append(row.index)
                    heard = _cut(row.message, left)
                    self.rows[row.index] = HistoryMessage(row.index, heard, row.turn, row.trace_id)
                left = max(left - length, 0)


def _cut(message: Message, characters: int) -> Message:
    parts: list[ContentPart] = []
    for part in message.parts:
        if part.type != "text" or len(part.text) <= characters:
            parts.append(part)
        elif characters > 0:
            parts.append(TextPart(text=part.text[:characters]))
        characters -= len(part.text) if part.type == "text" else 0
    return message.model_copy(update={"parts": tuple(parts), "interrupted": True})
