"""The rows of a history: each stored message with its place, and each place where media appears."""

from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from multimodal_kit.context import labels
from multimodal_kit.context.entries import MediaRefId, MessageEntry, RecalledMedia
from multimodal_kit.context.tokens import message_tokens
from multimodal_kit.messages import (
    AnyMediaPart,
    FinishReason,
    Message,
    SentMedia,
    TextPart,
    ToolCallPart,
)

_REFUSED = TextPart(
    text="[The call ran, but its result was refused by moderation and is withheld.]"
)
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


def prompt_of(call: ToolCallPart) -> str:
    """The words among a call's arguments. Keys and other identifiers are not words."""
    texts = (value for value in call.arguments.values() if isinstance(value, str))
    return " ".join(text[:_MAX_PROMPT] for text in texts if " " in text or "_" not in text)


VIEW_TOOL = "view_asset"


class Labelled(NamedTuple):
    """A message as it was last sent with a label for each of its files."""

    basis: list[tuple[str, str]]
    """Each label, and why the file was not shown."""
    message: Message
    sightings: list[SentMedia]


class HistoryMessage:
    """A stored message and its place in the conversation.

    `index` is its position, `trace_id` names the turn that wrote it, and `refs` has one item for
    each media part. The rest is worked out once here, since every request needs it.
    """

    __slots__ = (
        "aliases", "finish_reason", "index", "is_internal", "is_sent", "labelled", "message",
        "prompt", "refs", "sent", "seq", "tokens", "trace_id", "turn", "withdrawn",
    )  # fmt: skip

    def __init__(
        self, index: int, entry: MessageEntry, turn: int, seq: int, prompt: str = ""
    ) -> None:
        self.index, self.trace_id, self.prompt = index, entry.trace_id, prompt
        self.turn = turn
        """The index of its turn's first message."""
        self.seq = seq
        """The number of its entry in the log."""
        self.finish_reason: FinishReason | None = entry.finish_reason
        """Why the model stopped, if this is its response."""
        self.is_internal = bool(entry.internal)
        """It is a prompt of the library's own, which `Session.messages` leaves out."""
        self.aliases = entry.aliases
        self.withdrawn = False
        """It was refused, or is a broken answer that was tried again, and no model gets it."""
        self._derive(entry.message)

    def changed(
        self, message: Message | None = None, withdrawn: bool | None = None
    ) -> "HistoryMessage":
        """A row in the same place."""
        row = copy(self)
        row.withdrawn = self.withdrawn if withdrawn is None else withdrawn
        row._derive(message or self.message)
        return row

    def _derive(self, message: Message) -> None:
        self.message = self.sent = message
        """`sent` is as a model gets it: an empty or interrupted message says that it is."""
        self.is_sent = not self.withdrawn or message.role == "tool"
        """A withdrawn result is still sent, as a placeholder, because its call needs one."""
        if self.withdrawn:
            withheld = {"content": (_REFUSED,), "is_error": True}
            parts = tuple(result.model_copy(update=withheld) for result in message.tool_results)
            self.sent = message.model_copy(update={"parts": parts})
        elif marker := self._marker():
            self.sent = message.model_copy(update={"parts": (*message.parts, marker)})
        self.tokens = message_tokens(self.sent) if self.sent.parts else 0
        self.labelled: Labelled | None = None
        media = self.sent.media
        self.refs = tuple(self._ref(n, part) for n, part in enumerate(media)) if media else ()

    def _marker(self) -> TextPart | None:
        if self.message.interrupted:
            return _INTERRUPTED
        if self.aliases:
            return TextPart(text=labels.aliases_note(self.aliases))
        for part in self.message.parts:
            if part.type != "text" or part.text.strip():
                return None
        return TextPart(text="[no answer]")

    def _ref(self, number: int, part: AnyMediaPart) -> MediaRef:
        message = self.message
        looked_at = any(result.name == VIEW_TOOL for result in message.tool_results)
        spoken = message.role == "user" and part.type == "audio" and not message.text.strip()
        return MediaRef(self.index, number, part, message.role, looked_at, spoken, self.prompt)
