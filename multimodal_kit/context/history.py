"""The state that a session's log adds up to."""

from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from multimodal_kit._value import Value
from multimodal_kit.context.tokens import message_tokens
from multimodal_kit.messages import (
    AnyMediaPart,
    ContentPart,
    Degradation,
    FinishReason,
    Kind,
    Message,
    Size,
    TextPart,
    ToolCallPart,
)
from multimodal_kit.usage import Usage

MediaRefId = tuple[int, int]
"""A message's index in the history, and a media part's among that message's media."""


class MessageEntry(Value):
    type: Literal["message"] = "message"
    message: Message
    starts_turn: bool = False
    idempotency_key: str | None = None
    trace_id: str | None = None
    model: str | None = None
    usage: Usage | None = None
    estimated_tokens: int | None = None
    """What the request for this response was thought to hold, to compare with its bill."""
    shown_sizes: dict[str, Size] | None = None
    """The sizes that the coordinates in this response refer to."""


class WindowEntry(Value):
    """Where one model's window stands after a step. Under other budgets it starts afresh."""

    type: Literal["window"] = "window"
    model: str
    budgets: tuple[int, int]
    start: int = 0
    """The first message that is sent."""
    carried: tuple[MediaRefId, ...] = ()
    """Media of earlier messages that the model is still told of."""
    dropped: frozenset[MediaRefId] = frozenset()
    """Media that is only a label from now on."""


class SummaryEntry(Value):
    type: Literal["summary"] = "summary"
    text: str
    end: int
    """It covers the messages before this one."""
    keys: tuple[str, ...] = ()
    """The assets among the messages that it added to the last summary."""


class PinEntry(Value):
    type: Literal["pin"] = "pin"
    key: str
    kind: Kind


class UnpinEntry(Value):
    type: Literal["unpin"] = "unpin"
    key: str


class RefusalEntry(Value):
    """What a provider would not take, so that it is not sent again."""

    type: Literal["refusal"] = "refusal"
    model: str
    keys: tuple[str, ...] = ()
    max_input_tokens: int | None = None


class ApprovalEntry(Value):
    """The calls that wait for approval; none once they are decided."""

    type: Literal["approval"] = "approval"
    call_ids: tuple[str, ...] = ()
    idempotency_key: str | None = None
    """Of the run that decided them."""


class HeardEntry(Value):
    """The user heard only so many characters of a turn's spoken text."""

    type: Literal["heard"] = "heard"
    trace_id: str
    characters: int


class UsageEntry(Value):
    """What was used outside responses: tools, conversions, summaries and failed calls."""

    type: Literal["usage"] = "usage"
    usage: Usage


class Outcome(Value):
    """How a turn ended."""

    finish_reason: FinishReason
    text: str
    shown_sizes: dict[str, Size]
    current_keys: tuple[str, ...]
    """With `shown_sizes`, what it takes to read a typed output from the text again."""
    keys: tuple[str, ...] = ()
    model: str
    usage: Usage
    degradations: tuple[Degradation, ...] = ()
    trace_id: str


class ReceiptEntry(Value):
    """A turn with an idempotency key has ended."""

    type: Literal["receipt"] = "receipt"
    key: str
    outcome: Outcome


Entry = (
    MessageEntry
    | WindowEntry
    | SummaryEntry
    | PinEntry
    | UnpinEntry
    | RefusalEntry
    | ApprovalEntry
    | HeardEntry
    | UsageEntry
    | ReceiptEntry
)


@cache
def _codec() -> TypeAdapter[Entry]:
    return TypeAdapter(Annotated[Entry, Field(discriminator="type")])


def load_entry(data: bytes) -> Entry:
    return _codec().validate_json(data)


_INTERRUPTED = TextPart(text=" [interrupted]")


@dataclass(frozen=True, slots=True, eq=False)
class MediaRef:
    """One place where an asset appears. A pinned asset that is in no message has the row -1."""

    row: int
    number: int
    part: AnyMediaPart
    role: str = "user"
    looked_at: bool = False
    """It is here because the model asked to see it."""
    spoken: bool = False
    """It is a recording that the user sent in place of words."""

    @property
    def id(self) -> MediaRefId:
        return self.row, self.number

    @property
    def key(self) -> str:
        return self.part.key


VIEW_TOOL = "view_asset"


class HistoryMessage:
    """A message, with what each request would otherwise work out again."""

    __slots__ = ("index", "message", "refs", "sent", "tokens", "trace_id", "turn")

    def __init__(self, index: int, message: Message, turn: int, trace_id: str | None) -> None:
        self.index, self.message, self.trace_id = index, message, trace_id
        self.turn = turn
        """The index of its turn's first message."""
        self.sent = message
        if message.interrupted or all(
            p.type == "text" and not p.text.strip() for p in message.parts
        ):
            marker = _INTERRUPTED if message.interrupted else TextPart(text="[no answer]")
            self.sent = message.model_copy(update={"parts": (*message.parts, marker)})
        self.tokens = message_tokens(self.sent)
        self.refs = tuple(starmap(self._ref, enumerate(message.media)))

    def _ref(self, number: int, part: AnyMediaPart) -> MediaRef:
        message = self.message
        looked_at = any(result.name == VIEW_TOOL for result in message.tool_results)
        spoken = message.role == "user" and part.type == "audio" and not message.text.strip()
        return MediaRef(self.index, number, part, message.role, looked_at, spoken)


_RELEASE_BATCH = 1000


class ReleasedError(Exception):
    """Rows that were let go are needed. The log must be read again."""


class History:
    """Built by applying entries in order."""

    def __init__(self) -> None:
        self.rows: list[HistoryMessage] = []
        self.released = 0
        """Rows before this one may be blanks. `Log.whole` gives them all."""
        self.system_rows: list[int] = []
        self.turn = 0
        """The index of the latest turn's first message."""
        self.answered = -1
        """The index of the last whole answer. The model has had its chance to see all before it."""
        self.open_calls: dict[str, ToolCallPart] = {}
        self.awaiting_approval: tuple[str, ...] = ()
        self.shown_sizes: dict[str, Size] = {}
        """The sizes that the coordinates in the last response refer to."""
        self.kinds: set[str] = set()
        """Of all the media that has appeared."""
        self.pins: dict[str, None] = {}
        self.summary: SummaryEntry | None = None
        self.receipts: dict[str, Outcome | int | None] = {}
        """By idempotency key: where its turn starts, then how it ended, and `None` once let go."""
        self.paused_by: str | None = None
        """The idempotency key of the run whose calls wait for approval."""
        self.usages: list[Usage] = []
        # By model:
        self.windows: dict[str, WindowEntry] = {}
        self.refused: dict[str, set[str]] = {}
        self.ceilings: dict[str, int] = {}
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
                    self.ceilings[entry.model] = entry.max_input_tokens
            case "approval":
                self.awaiting_approval, self.paused_by = entry.call_ids, None
                if entry.idempotency_key:
                    self.receipts[entry.idempotency_key] = self.turn
            case "heard":
                self._keep_heard(entry)
            case "usage":
                self._count(entry.usage)
            case "receipt":
                self.receipts[entry.key] = entry.outcome
                if entry.outcome.finish_reason == "approval":
                    self.paused_by = entry.key

    def release(self) -> None:
        """Let go of the rows that every model's window has passed, so that memory stays flat."""
        end = min((window.start for window in self.windows.values()), default=0)
        end = min(end, self.summary.end if self.summary else end, len(self.rows) - 1)
        if end - self.released < _RELEASE_BATCH:
            return
        end, blank = (
            self.rows[end].turn,
            HistoryMessage(-1, Message(role="user", parts=()), 0, None),
        )
        kept = {*self.system_rows, *(row for w in self.windows.values() for row, _ in w.carried)}
        self.rows[:end] = [row if row.index in kept else blank for row in self.rows[:end]]
        self.released = end
        self.receipts |= {key: None for key, it in self.receipts.items() if isinstance(it, Outcome)}

    def ref(self, at: MediaRefId) -> MediaRef:
        return self.rows[at[0]].refs[at[1]]

    def is_current_upload(self, ref: MediaRef) -> bool:
        """Whether the user sent it in this turn, and so expects an answer about it."""
        return ref.role == "user" and ref.row >= self.turn

    def correction(self, model: str, budget: int) -> float:
        """What to multiply estimates by. A small request's error is mostly fixed overhead, so it
        counts for less; a bill far below the estimate has left out cached tokens."""
        estimated, billed = self.bills.get(model, (0, 0))
        if billed < estimated / 2:
            return 1
        error = (billed - estimated) / max(estimated, budget / 4)
        return 1 + (error if error > 0 else error / 2)  # the next text may not be so cheap

    def _add(self, entry: MessageEntry) -> None:
        message, index = entry.message, len(self.rows)
        if entry.starts_turn:
            self.turn = index
        if entry.idempotency_key:
            self.receipts[entry.idempotency_key] = index
        row = HistoryMessage(index, message, self.turn, entry.trace_id)
        self.rows.append(row)
        self.kinds.update(ref.part.type for ref in row.refs)
        if message.role == "system":
            self.system_rows.append(index)
        elif message.role == "assistant":
            self.open_calls = {call.id: call for call in message.tool_calls}
            self.shown_sizes = entry.shown_sizes or {}
            self.answered = self.answered if message.interrupted else index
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
