"""The outline of a model call: enough to show its request again, without a copy of any message.

Messages and summaries stay in the session's log, and the outline says which of them were sent. So
erasing them leaves nothing behind in a trace. Only what is stored nowhere else is written out: the
instructions, the library's notice and each asset's label. An outline is not among its span's
attributes, so it reaches no log and no exporter.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import attrgetter, is_
from typing import Protocol, TypedDict

from multimodal_kit.messages import ContentPart, GenerateRequest, Message, SentMedia

MAX_INSTRUCTIONS = 32_000  # characters; every turn stores them again
NOTICE_ROW = -1
"""The row of a label that is in the notice, and not in a message of the history."""
_sent = attrgetter("sent")


class Outline(TypedDict, total=False):
    entries: int
    """The length of the session's log at the time, or 0 for a sub-agent, which has no log."""
    rows: list[list[int]]
    """The first and the last of each run of history's rows that was sent."""
    shortened: list[tuple[int, int]]
    """Each row that was cut short, with the characters that were left of it."""
    instructions: str | None
    """Missing if they are those of the trace's previous outline, and `None` once erased."""
    instructions_length: int
    notice: str
    """What stands for the trimmed messages, or introduces pinned assets."""
    summary_length: int
    """Of the fenced summary that followed the notice."""
    labels: list[tuple[int, str | None]]
    """For each of the span's `media`, its row and its label. The label is `None` once erased."""
    altered: bool
    """The application changed the messages after they were prepared."""


class Row(Protocol):
    @property
    def sent(self) -> Message: ...


def outline_of(
    request: GenerateRequest, rows: Sequence[Row], system_rows: Sequence[int], entries: int
) -> Outline:
    """`request` was prepared from `rows`. Its messages that have no id are not among them."""
    outline = Outline(entries=entries, instructions="")
    rewritten = list[tuple[int, Message]]()
    # From the end, so that no trimmed row is visited. Most messages there are sent unchanged.
    same = sum(takewhile(bool, map(is_, reversed(request.messages), map(_sent, reversed(rows)))))
    system, at = {rows[index].sent.id: index for index in system_rows}, len(rows) - same - 1
    runs = [[at + 1, at + same]] if same else []
    for message in reversed(request.messages[: len(request.messages) - same]):
        if message.id is None:
            _note_prompt(outline, message)
            rewritten += [(NOTICE_ROW, message)] * (message.role == "user")
            continue
        if (index := system.get(message.id)) is None:
            while at > 0 and rows[at].sent.id != message.id:
                at -= 1
            index, at = at, at - 1
        if runs and runs[-1][0] == index + 1:
            runs[-1][0] = index
        else:
            runs.append([index, index])
        if message is not rows[index].sent:
            rewritten.append((index, message))
    outline["rows"] = runs[::-1]
    if rewritten:
        _note_changes(outline, rewritten[::-1], rows, request.sightings)
    return outline


def _note_prompt(outline: Outline, message: Message) -> None:
    text = next(_texts(message.parts), "")
    if message.role == "system":
        outline["instructions"] = text[:MAX_INSTRUCTIONS].encode(errors="replace").decode()
        outline["instructions_length"] = len(text)
    else:
        outline["notice"], _, summary = text.partition("\n")
        outline["summary_length"] = len(summary)


def _note_changes(
    outline: Outline,
    rewritten: Sequence[tuple[int, Message]],
    rows: Sequence[Row],
    media: Sequence[SentMedia],
) -> None:
    """Find the labels, which come in the order of `media`, and the messages that were cut short."""
    labels, shortened = list[tuple[int, str | None]](), []
    for index, message in rewritten:
        own = [] if index == NOTICE_ROW else list(_texts(rows[index].sent.parts))
        sent = list(_texts(message.parts))
        for text in sent:
            if len(labels) < len(media) and text not in own:
                item = media[len(labels)]
                if text.startswith(f"[{item.kind} {item.key}"):
                    labels.append((index, text))
        if (length := sum(map(len, sent))) < sum(map(len, own)):
            shortened.append((index, length))
    outline["labels"], outline["shortened"] = labels, shortened


def _texts(parts: Sequence[ContentPart]) -> Iterator[str]:
    for part in parts:
        if part.type == "text":
            yield part.text
        elif part.type == "tool_result":
            yield from _texts(part.content)
