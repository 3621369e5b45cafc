"""The entries of a session's append-only log.

This is a stored format: a name or a field that has been released stays as it is. `history.py`
folds the entries into the state of the conversation.
"""

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from multimodal_kit._value import Value
from multimodal_kit.messages import (
    AnyMediaPart,
    Citation,
    Degradation,
    FinishReason,
    Kind,
    Message,
    Size,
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
    finish_reason: FinishReason | None = None
    internal: bool | None = None
    """It is a prompt of the library's own, and not the user's words."""
    aliases: dict[str, str] | None = None
    """The key that each alias in the user's words stood for."""
    library_stamps: dict[str, str] | None = None
    """For each key of a library in it, which file that was; see `registry.stamp_of`."""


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
    library_stamps: dict[str, str] | None = None


class UnpinEntry(Value):
    type: Literal["unpin"] = "unpin"
    key: str


class RefusalEntry(Value):
    """What a provider would not take, so that it is not sent for a while. See `corrections.py`."""

    type: Literal["refusal"] = "refusal"
    model: str
    keys: tuple[str, ...] = ()
    max_input_tokens: int | None = None
    max_request_bytes: int | None = None
    turns: int | None = None
    """For how many more turns it holds even if no answer bears it out."""
    suspected: bool | None = None
    """The provider did not say that media was the cause."""
    cleared: tuple[str, ...] | None = None
    """Keys that an earlier entry blamed, and that turned out not to be the cause."""


class ApprovalEntry(Value):
    """The calls that wait for approval or for a deferred result; none once the turn goes on."""

    type: Literal["approval"] = "approval"
    call_ids: tuple[str, ...] = ()
    idempotency_key: str | None = None
    """Of the run that takes the turn up again."""
    deferred: dict[str, str] | None = None
    """By call id, the token that its tool gave."""


class WithdrawalEntry(Value):
    """Messages that are no longer sent, because they were refused; and those that are sent again."""

    type: Literal["withdrawal"] = "withdrawal"
    rows: tuple[int, ...] = ()
    restored: tuple[int, ...] = ()
    recalled: bool = False
    """What was recalled is withdrawn, and this turn recalls nothing more."""
    keys: tuple[str, ...] | None = None
    """Of assets that no message holds, which were refused in a sub-agent's conversation."""


class RewindEntry(Value):
    """The entries from the number `start` up to this one have left the conversation."""

    type: Literal["rewind"] = "rewind"
    start: int
    usage: Usage
    """Of the responses among them, which were paid for all the same."""
    idempotency_keys: tuple[str, ...] = ()


class ForkEntry(Value):
    """All before it was copied from another session, which keeps the usage and any pause."""

    type: Literal["fork"] = "fork"


class HeardEntry(Value):
    """The user heard only so many characters of a turn's spoken text."""

    type: Literal["heard"] = "heard"
    trace_id: str
    characters: int


class UsageEntry(Value):
    """What was used outside responses: tools, conversions, summaries and failed calls."""

    type: Literal["usage"] = "usage"
    usage: Usage


class Excerpt(Value):
    """The parts of a long document or recording that recall chose for one message."""

    pages: tuple[int, ...] = ()
    drawn: tuple[int, ...] = ()
    """Those of the pages whose pictures go too. A picture costs as much as two pages of text."""
    seconds: tuple[tuple[float, float], ...] = ()
    spread: bool = False
    """They are spread evenly over the whole, and were not chosen by their words."""


RecallReason = Literal["named", "matched", "spread", "kept"]


class RecalledMedia(Value):
    part: Annotated[AnyMediaPart, Field(discriminator="type")]
    excerpt: Excerpt | None = None
    why: RecallReason
    words: tuple[str, ...] = Field(default=(), exclude=True)
    """Those of the message that it matched. They tell of its content, so only traces keep them."""


class RecalledMessage(Value):
    row: int
    text: str
    words: tuple[str, ...] = Field(default=(), exclude=True)


class RecallEntry(Value):
    """What the message at `row` needs. Each request shows those parts that it otherwise lacks.

    It takes the place of what earlier turns recalled.
    """

    type: Literal["recall"] = "recall"
    row: int
    media: tuple[RecalledMedia, ...] = ()
    messages: tuple[RecalledMessage, ...] = ()
    tokens: int = 0
    """By estimate."""


class StateEntry(Value):
    """A small value that a tool keeps with the session. `None` removes it."""

    type: Literal["state"] = "state"
    name: str
    value: str | None = None


class Outcome(Value):
    """How a turn ended."""

    finish_reason: FinishReason
    text: str
    shown_sizes: dict[str, Size]
    current_keys: tuple[str, ...]
    """With `shown_sizes`, what it takes to read a typed output from the text again."""
    keys: tuple[str, ...] = ()
    citations: tuple[Citation, ...] = ()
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
    | StateEntry
    | RecallEntry
    | ReceiptEntry
    | WithdrawalEntry
    | RewindEntry
    | ForkEntry
)


@cache
def _codec() -> TypeAdapter[Entry]:
    return TypeAdapter(Annotated[Entry, Field(discriminator="type")])


def load_entry(data: bytes) -> Entry:
    return _codec().validate_json(data)
