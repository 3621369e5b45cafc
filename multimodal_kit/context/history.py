"""The state of a conversation, which is its log's entries applied in order.

A process keeps one `History` for each open session and applies only the entries that are new, so a
turn's cost does not grow with the session. Code outside `context` and `sessions` gets it as a
`HistoryView`, which cannot change it.
"""

from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Protocol

from multimodal_kit.context.corrections import Corrections
from multimodal_kit.context.entries import (
    Entry,
    HeardEntry,
    MediaRefId,
    MessageEntry,
    Outcome,
    RecallEntry,
    RewindEntry,
    SummaryEntry,
    WindowEntry,
    WithdrawalEntry,
)
from multimodal_kit.context.rows import HistoryMessage, MediaRef, prompt_of
from multimodal_kit.errors import AssetNotFoundError
from multimodal_kit.messages import ContentPart, Degradation, Message, Size, TextPart, ToolCallPart
from multimodal_kit.usage import Usage

_FIRST_RECALLED = 1_000_000  # numbers recalled media apart from a message's own
_MAX_NAMED = 8
_EVICTION_BATCH = 1000
_MAX_ESTIMATE_ERROR = 3
_ODD_BILL = 1.5  # times the next one, for each estimated token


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
    def deferred(self) -> Mapping[str, str]:
        """By call id, the token of each call whose result is to come later."""

    @property
    def withdrawn_keys(self) -> Set[str]:
        """Of the assets that only withdrawn messages hold."""

    @property
    def documents(self) -> Sequence[str]:
        """The keys of the documents that have appeared."""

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
        """By model id, the keys of the media that its provider would not take lately."""

    def has_received(self, idempotency_key: str) -> bool:
        """Whether a turn with this key has stored its input, however it went on."""


class History:
    """Built by applying entries in order. `HistoryView` explains the attributes that it has too."""

    def __init__(self) -> None:
        self.rows: list[HistoryMessage] = []
        self.evicted_until = 0
        """Rows before this one may be blanks, to save memory. `SessionLog.whole` reloads them."""
        self.system_rows: list[int] = []
        self.turn_start = self._turns = 0
        self.last_answer_index = -1
        self.open_calls: dict[str, ToolCallPart] = {}
        self.awaiting_approval: tuple[str, ...] = ()
        self.deferred: dict[str, str] = {}
        self.shown_sizes: dict[str, Size] = {}
        self.first_rows: dict[str, int] = {}
        """By key, the index of the first message that holds it."""
        self.documents: list[str] = []
        self.library_stamps: dict[str, str] = {}
        self.withdrawn_keys: set[str] = set()
        self.has_provider_tools = False
        self.title_row: int | None = None
        """The message that gave the default title."""
        self.rewound: list[range] = []
        """The stretches of the log that rewinds have removed, in order."""
        self.rewound_turns: set[str] = set()
        """Their idempotency keys."""
        self.kinds: set[str] = set()
        self.pins: dict[str, None] = {}
        self.summary: SummaryEntry | None = None
        self.receipts: dict[str, Outcome | int | None] = {}
        """By idempotency key: where its turn starts, then how it ended, and `None` once evicted."""
        self.paused_by: str | None = None
        """The idempotency key of the run whose calls are pending."""
        self.recalls = Recalls()
        self.turn_without_recall = -1
        self.withdrawals = 0
        """How many times rows were withdrawn or restored, after which an index is out of date."""
        self._edited_rows: list[int] = []
        self.state: dict[str, str | None] = {}
        self.usages: list[Usage] = []
        # By model:
        self.windows: dict[str, WindowEntry] = {}
        self.corrections: dict[str, Corrections] = {}
        self.bills: dict[str, tuple[int, int]] = {}
        """The last request's estimated and billed input tokens."""

    def has_received(self, idempotency_key: str) -> bool:
        return idempotency_key in self.receipts or idempotency_key in self.rewound_turns

    @property
    def refused(self) -> Mapping[str, Set[str]]:
        return {model: learned.refused.keys() for model, learned in self.corrections.items()}

    @property
    def pending(self) -> list[ToolCallPart]:
        """The calls that wait for approval or for a deferred result."""
        waiting = {*self.awaiting_approval, *self.deferred}
        return [call for call in self.open_calls.values() if call.id in waiting]

    def apply(self, entry: Entry, seq: int) -> None:
        """The caller leaves out the entries that a later rewind removes."""
        match entry.type:
            case "message":
                self._add(entry, seq)
            case "window":
                # A message that was damaged in storage has lost its media.
                kept = tuple(at for at in entry.carried if at[1] < len(self.rows[at[0]].refs))
                is_whole = kept == entry.carried
                window = entry if is_whole else entry.model_copy(update={"carried": kept})
                self.windows[entry.model] = window
            case "summary":
                self.summary = entry
            case "pin":
                self.pins[entry.key] = None
                self.kinds.add(entry.kind)
                self.library_stamps |= entry.library_stamps or {}
            case "unpin":
                self.pins.pop(entry.key, None)
            case "refusal":
                self.corrections.setdefault(entry.model, Corrections()).apply(entry, self._turns)
            case "approval":
                self.awaiting_approval, self.paused_by = entry.call_ids, None
                self.deferred = dict(entry.deferred or {})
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
                if entry.outcome.finish_reason in ("approval", "deferred"):
                    self.paused_by = entry.key
            case "withdrawal":
                self._withdraw(entry)
            case "rewind":
                self._note_rewind(entry, seq)
            case "fork":
                self.usages, self.receipts = [], {}
                self._end_pause()

    def evict_old_rows(self) -> None:
        """Blank the rows that every model's window has passed, so that memory stays flat."""
        end = min((window.start for window in self.windows.values()), default=0)
        end = min(end, self.summary.end if self.summary else end, len(self.rows) - 1)
        if end - self.evicted_until < _EVICTION_BATCH:
            return
        end = self.rows[end].turn
        blank = HistoryMessage(-1, MessageEntry(message=Message(role="user", parts=())), 0, -1)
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
        below the estimate is ignored, because such a provider leaves cached tokens out of it. So is
        one far above it, which counts something other than the request.
        """
        estimated, billed = self.bills.get(model, (0, 0))
        if billed < estimated / 2:
            return 1
        error = (billed - estimated) / max(estimated, budget / 4)
        if error > _MAX_ESTIMATE_ERROR:
            return 1
        return 1 + (error if error > 0 else error / 2)  # the next text may not be so cheap

    def _add(self, entry: MessageEntry, seq: int) -> None:
        index = len(self.rows)
        if entry.message.id is None:
            entry = _from_version_1(entry, index)
        message = entry.message
        if entry.starts_turn:
            self.turn_start, self._turns = index, self._turns + 1
            for model, learned in self.corrections.items():
                if learned.start_turn(self._turns):
                    self.windows.pop(model, None)  # what the limit pushed out comes back
        if entry.idempotency_key:
            self.receipts[entry.idempotency_key] = index
        prompt = ""
        if message.role == "tool" and message.media:
            calls = (self.open_calls.get(result.call_id) for result in message.tool_results)
            prompt = " ".join(map(prompt_of, filter(None, calls)))
        row = HistoryMessage(index, entry, self.turn_start, seq, prompt)
        self.rows.append(row)
        if row.refs:
            self._note_media(row)
            self.library_stamps |= entry.library_stamps or {}
        if self.title_row is None and gives_title(entry):
            self.title_row = index
        if message.role == "system":
            self.system_rows.append(index)
        elif message.role == "assistant":
            self.open_calls = {}
            for part in message.parts:
                if part.type == "tool_call":
                    self.open_calls[part.id] = part
                self.has_provider_tools |= part.type == "provider_tool"
            self.shown_sizes = entry.shown_sizes or {}
            self.last_answer_index = self.last_answer_index if message.interrupted else index
        for result in message.tool_results if message.role == "tool" else ():
            self.open_calls.pop(result.call_id, None)
            self.deferred.pop(result.call_id, None)
        if not self.open_calls:
            self.awaiting_approval = ()
        if usage := entry.usage:
            self._count(usage)
            if entry.model:
                self._note_answer(entry.model, entry.estimated_tokens, usage.input_tokens)

    def _note_answer(self, model: str, estimated: int | None, billed: int | None) -> None:
        if learned := self.corrections.get(model):
            learned.answered(self._turns)
        if not estimated:
            return
        last, billed = self.bills.get(model), billed or estimated
        self.bills[model] = estimated, billed
        was_odd = last and last[1] / last[0] > _ODD_BILL * max(billed / estimated, 1)
        if was_odd and (window := self.windows.get(model)) and window.start:
            del self.windows[model]  # what that bill pushed out comes back

    def _note_media(self, row: HistoryMessage) -> None:
        for ref in row.refs:
            self.kinds.add(ref.part.type)
            self.withdrawn_keys.discard(ref.key)
            if ref.part.type == "document" and ref.key not in self.first_rows:
                self.documents.append(ref.key)
            self.first_rows.setdefault(ref.key, row.index)

    def _withdraw(self, entry: WithdrawalEntry) -> None:
        for index in entry.restored:
            self.rows[index] = self.rows[index].changed(withdrawn=False)
            self._note_media(self.rows[index])
        for index in entry.rows:
            refs, self.rows[index] = self.rows[index].refs, self.rows[index].changed(withdrawn=True)
            self.withdrawn_keys.update(ref.key for ref in refs if not self._is_held(ref.key))
        self.withdrawn_keys.update(entry.keys or ())
        self.withdrawals += 1
        if entry.restored:
            self.turn_without_recall = -1
        if entry.recalled:
            self.turn_without_recall = self.turn_start
        first = min(entry.rows, default=len(self.rows))
        if entry.recalled or any(recall.row >= first for recall in self.recalls.entries):
            self.recalls = Recalls()
        self.windows = {model: w for model, w in self.windows.items() if w.start <= first}
        if self.summary and self.summary.end > first:
            self.summary = None

    def _is_held(self, key: str) -> bool:
        """Whether a message that is not withdrawn has this key."""
        first = self.first_rows[key]
        refs = (ref for row in self.rows[first:] for ref in row.refs)
        return first < self.evicted_until or any(ref.key == key for ref in refs)

    def _note_rewind(self, entry: RewindEntry, seq: int) -> None:
        self.rewound = [
            *(r for r in self.rewound if r.start < entry.start),
            range(entry.start, seq),
        ]
        self.rewound_turns.update(entry.idempotency_keys)
        self._count(entry.usage)
        self._end_pause()

    def _end_pause(self) -> None:
        self.awaiting_approval, self.deferred, self.paused_by = (), {}, None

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
                    self.rows[row.index] = row.changed(_cut(row.message, left))
                left = max(left - length, 0)


def gone_uploads(
    history: History, refs: Sequence[MediaRef], live: Container[str], model: str
) -> list[Degradation]:
    """What the user sent in this turn and is no more. No model answers about it unseen."""
    gone = [s for s in refs if history.is_current_upload(s) and s.key not in live]
    for ref in gone:
        later = history.rows[ref.row + 1 :]
        if ref.row > history.last_answer_index and all(row.message.role != "user" for row in later):
            raise AssetNotFoundError(
                f"{ref.key} was deleted or expired before the model saw it. Send it again."
            )
    reason = "It was deleted or has expired."
    return [Degradation(kind="omitted", reason=reason, key=s.key, model=model) for s in gone]


def gives_title(entry: MessageEntry) -> bool:
    """Whether the message has words of the user's, of which a default title can be made."""
    return entry.message.role == "user" and not entry.internal and bool(entry.message.text.strip())


def _from_version_1(entry: MessageEntry, index: int) -> MessageEntry:
    """That format stored no ids, and did not mark the library's request for a valid output."""
    message = entry.message
    id = f"{int(message.created_at.timestamp() * 1000):x}-{index}"
    asks_again = message.role == "user" and message.text.endswith(" Answer again, with JSON alone.")
    internal = asks_again and not entry.starts_turn
    return entry.model_copy(
        update={"message": message.model_copy(update={"id": id}), "internal": internal}
    )


def _cut(message: Message, characters: int) -> Message:
    parts: list[ContentPart] = []
    for part in message.parts:
        if part.type != "text" or len(part.text) <= characters:
            parts.append(part)
        elif characters > 0:
            parts.append(TextPart(text=part.text[:characters]))
        characters -= len(part.text) if part.type == "text" else 0
    return message.model_copy(update={"parts": tuple(parts), "interrupted": True})
