"""Lining a posted history up with a session.

Many clients keep the conversation themselves, and post all of it on every turn. `line_up` makes a
session say the same: what the session has is skipped, what is new is appended, and where the two
differ the session is rewound. A known file is recognised by a hash, and is not stored, downloaded
or decoded again.

The session holds more than the client saw, such as the calls of the server's own tools, so one
posted answer can stand for several stored messages. It may also hold a message in another form,
because a hook changed it or its file has since been deleted. So the hash of what was posted is kept
in the session's state, straight after the message, where rewinds and forks treat the two alike.
"""

import asyncio
import logging
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from typing import NamedTuple

from multimodal_kit.assets import Asset, Media
from multimodal_kit.assets.source import Url
from multimodal_kit.context.rows import HistoryMessage
from multimodal_kit.errors import (
    AssetNotFoundError,
    HistoryError,
    MediaError,
    MissingExtraError,
    RefusedError,
    redact,
)
from multimodal_kit.messages import (
    AnyMediaPart,
    Message,
    Role,
    TextPart,
    ToolCallPart,
    View,
    media_part,
)
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.turn import Turn

_LINK = re.compile(
    r"!?\[[^\[\]\n]{0,300}\]\((?:asset:[^\s()]{1,200}|[^\s()]{0,500}/media/[^\s()#]{1,2000}#turn=(\w+))\)"
)
_EMPTY = "(empty)"
_MAX_STARTS = 32  # places at which a list that lost its oldest messages is tried
_HASHED_ON_LOOP = 2**18  # bytes
_log = logging.getLogger("multimodal_kit.sessions")


class PostedKey(NamedTuple):
    """A file that the session has already, named by its key."""

    key: str
    view: View | None = None


Content = str | Media | PostedKey


@dataclass(eq=False)
class PostedMessage:
    """One message of a client's list, in any format. Its media has a URL or bytes as its source."""

    role: Role
    content: Sequence[Content]
    calls: Sequence[ToolCallPart] = ()
    call_id: str | None = None
    """Of the call that a tool message answers."""
    is_error: bool = False

    @cached_property
    def text(self) -> str:
        return "\n".join(item for item in self.content if isinstance(item, str))

    @cached_property
    def files(self) -> list[Media | PostedKey]:
        return [item for item in self.content if not isinstance(item, str)]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the message as it was posted. Base64 is hashed as it is, which is quicker."""
        whole = sha256(self.text.encode(errors="replace"))
        for file in self.files:
            whole.update(sha256(_as_bytes(file)).digest())
        return whole.hexdigest()[:32]

    @cached_property
    def digests(self) -> list[str | None]:
        """Each file's key or SHA-256; `None` for a link, which would have to be downloaded."""
        return [file.key if isinstance(file, PostedKey) else _digest(file) for file in self.files]

    @cached_property
    def words(self) -> str:
        return _words(self.text)


@dataclass
class Match:
    """How far a posted list and a session agree."""

    known: int = 0
    """How many of the posted messages, counted from the first, the session has."""
    cut: str | None = None
    """The id of the first stored message that must go, if there is one."""
    stored: dict[PostedMessage, Message] = field(default_factory=dict)
    """The stored form of each known message. Of an answer in several rounds, it is the last."""
    answers: int = 0
    """How many of the known messages are answers."""
    has_withdrawn: bool = False
    """Whether one of them was refused, which only this session knows."""
    lost_oldest: bool = False
    rows: int = 0
    """From `line_up`: how many messages the session had when it was let go."""


Screen = Callable[[Turn, PostedMessage], Awaitable[PostedMessage]]


async def line_up(
    session: Session,
    posted: Sequence[PostedMessage],
    *,
    may_rewind: bool = True,
    leave: Callable[[Sequence[PostedMessage]], int] | None = None,
    screen: Screen | None = None,
) -> Match:
    """Make the session hold the posted conversation, and return the match as it then stands.

    `leave` is given the new messages, and says how many at their end the caller will add itself.
    `screen` may change each other new message, or raise `RefusedError` to keep it out for good.
    """
    check_posted(posted)
    async with session._some_turn() as turn:
        found = await match(session, posted)
        check_results(posted, found.known)
        if found.cut:
            if not may_rewind:
                raise HistoryError("Another request has just changed this conversation. Try again.")
            await session.rewind(found.cut)
        new = posted[found.known :]
        end = len(posted) - (leave(new) if leave else 0)
        check = partial(screen, turn) if screen else None
        found.stored |= await append_posted(session, posted, found.known, end, screen=check)
        return replace(found, known=end, cut=None, rows=len(turn.history.rows))


def check_posted(posted: Sequence[PostedMessage]) -> None:
    """Refuse a list that could not be stored, before anything is changed."""
    for number, message in enumerate(posted):
        if message.role == "system" and message.files:
            fault = "is a system message with media. Move the media to a user message."
        elif message.role in ("user", "system") and not (message.files or message.text.strip()):
            fault = "is empty. Give it text or media."
        elif len({call.id for call in message.calls}) < len(message.calls):
            fault = "has two tool calls with one id. Give each its own."
        else:
            continue
        raise HistoryError(f"Message {number} of the list {fault}")


def check_results(posted: Sequence[PostedMessage], known: int) -> None:
    """Refuse a list in which a result, after the `known` messages, answers no call."""
    waiting = set[str | None]()
    for number, message in enumerate(posted):
        if message.role != "tool":
            waiting = {call.id for call in message.calls}
        elif message.call_id not in waiting and number >= known:
            raise HistoryError(
                f"Message {number} of the list is a result for which no call is waiting. Put each "
                "result once, straight after the message with its call."
            )
        waiting.discard(message.call_id)


# Comparing.


async def match(session: Session, posted: Sequence[PostedMessage]) -> Match:
    """Compare a list with a session, and change nothing."""
    history = await session.history()
    if not (rows := list(history.rows)):
        return Match()
    marks = dict((await session._log.refresh()).state)
    assets = await session.assets.find(ref.key for row in rows for ref in row.refs)
    comparison = _Comparison(posted, rows, marks, assets)
    size = sum(len(_source(file)) for message in posted for file in message.files)
    return comparison.best() if size < _HASHED_ON_LOOP else await asyncio.to_thread(comparison.best)


@dataclass
class _Comparison:
    posted: Sequence[PostedMessage]
    rows: Sequence[HistoryMessage]
    marks: Mapping[str, str | None]
    assets: Mapping[str, Asset]

    def best(self) -> Match:
        """The match from the session's start, or a longer one from a later message."""
        best = self._follow(0, 0, Match())
        if best.known == len(self.posted) or (best.cut is None and best.answers):
            return best
        # A client that drops its oldest messages keeps its system message, and may keep results
        # whose call it has dropped.
        head = next((n for n, m in enumerate(self.posted) if m.role != "system"), len(self.posted))
        first = next((n for n, m in enumerate(self.posted) if m.role in ("user", "assistant")), 0)
        if best.known < head:
            return best
        system = {m: best.stored[m] for m in self.posted[:head]}
        tries = 0
        for start in range(head + 1, len(self.rows)):
            if self.rows[start].message.role != self.posted[first].role:
                continue
            found = self._follow(first, start, Match(stored=dict(system), lost_oldest=True))
            if not found.answers:  # a "yes" alone could be any of the user's
                continue
            # Of equal matches, one that goes on from the session's end loses nothing.
            if (found.known, found.cut is None) > (best.known, best.cut is None):
                best = found
            if (tries := tries + 1) == _MAX_STARTS:
                break
        return best

    def _follow(self, at: int, row: int, found: Match) -> Match:
        """Walk both lists from these places for as long as they agree."""
        posted, rows = self.posted, self.rows
        while at < len(posted) and row < len(rows):
            message, stored = posted[at], rows[row]
            if message.role == "assistant" and (ends := self._answer(at, row, found)):
                at, row = ends
            elif message.role != "assistant" and self._same(message, stored):
                found.stored[message] = stored.message
                found.has_withdrawn |= stored.withdrawn
                at, row = at + 1, row + 1
            elif _is_blank(message) or self._was_refused(at):
                at += 1
            elif stored.withdrawn or stored.message.role == "system" != message.role:
                row += 1
            elif message.role == "user" and (end := self._unseen_answer_end(row)):
                row = end
            else:
                break
        while at < len(posted) and (_is_blank(posted[at]) or self._was_refused(at)):
            at += 1
        found.known, found.cut = at, rows[row].message.id if row < len(rows) else None
        return found

    def _was_refused(self, at: int) -> bool:
        """The last message is not skipped: to post it again is to ask again."""
        return at < len(self.posted) - 1 and _refusal_name(self.posted[at]) in self.marks

    def _same(self, message: PostedMessage, row: HistoryMessage) -> bool:
        stored = row.message
        if stored.role != message.role or (
            message.role == "tool" and not self._answers(message, row)
        ):
            return False
        if (mark := self.marks.get(_mark_name(stored))) and mark == message.fingerprint:
            return True
        if (message.text.strip() or _EMPTY) != (stored.text.strip() or _EMPTY):
            return False
        keys = [part.key for part in stored.media]
        members = {m for key in keys if key in self.assets for m in self.assets[key].info.members}
        if len(keys) != len(message.files):
            keys = [key for key in keys if key not in members]
        return len(keys) == len(message.files) and all(
            digest == key or (key in self.assets and digest == self.assets[key].info.digest)
            for key, digest in zip(keys, message.digests, strict=True)
        )

    def _answers(self, message: PostedMessage, row: HistoryMessage) -> bool:
        return [result.call_id for result in row.message.tool_results] == [message.call_id]

    def _rounds(self, row: int, seen: Sequence[ToolCallPart]) -> tuple[list[HistoryMessage], int]:
        """The model's messages that a client got as one answer, and the row after their results.

        They go up to one that has no calls, or that has a call which the client has `seen`.
        """
        rows, rounds, ids = self.rows, list[HistoryMessage](), {call.id for call in seen}
        while row < len(rows) and rows[row].message.role == "assistant":
            rounds.append(last := rows[row])
            row += 1
            while row < len(rows) and rows[row].message.role == "tool":
                row += 1
            calls = last.message.tool_calls
            if (
                row < len(rows) and rows[row].is_internal
            ):  # the output was invalid, and was not shown
                rounds.pop()
                row += 1
            elif not calls or any(call.id in ids for call in calls):
                break
        return rounds, row

    def _unseen_answer_end(self, row: int) -> int | None:
        """Where an answer ends that a client may lack, since it broke off or has no words."""
        rounds, end = self._rounds(row, ())
        is_unseen = rounds and (_broke_off(rounds) or not any(r.message.text for r in rounds))
        return end if is_unseen else None

    def _answer(self, at: int, row: int, found: Match) -> tuple[int, int] | None:
        """Match an answer and its calls' results, and return the places after them."""
        message = self.posted[at]
        rounds, end = self._rounds(row, message.calls)
        if not rounds or not self._says_the_same(message, rounds):
            return None
        last, after = rounds[-1], at + 1
        waiting = {
            result.call_id: stored
            for stored in self.rows[last.index + 1 : end]
            for result in stored.message.tool_results
        }
        results = {}
        while after < len(self.posted) and (result := self.posted[after]).role == "tool":
            stored = waiting.pop(result.call_id or "", None)
            if stored is None and end == len(self.rows):
                break  # the call is still open, and this is its result
            # A call cannot be opened again, so it is replaced together with a result that changed.
            if stored is None or not self._same(result, stored):
                return None
            results[result], after = stored.message, after + 1
        is_last = after == len(self.posted) or self.posted[after].role == "tool"
        if is_last and any(call.id in waiting for call in message.calls):
            return None
        found.stored |= {message: last.message, **results}
        found.answers += 1
        return after, end

    def _says_the_same(self, message: PostedMessage, rounds: Sequence[HistoryMessage]) -> bool:
        last = rounds[-1]
        made = {(call.id, call.name) for call in last.message.tool_calls}
        if not made >= {(call.id, call.name) for call in message.calls}:
            return False
        if message.files:
            return self._same(message, last)
        # Two answers may have the same words and different pictures. Their links tell them apart.
        turns = {row.trace_id for row in rounds}
        if None not in turns and not turns >= set(filter(None, _LINK.findall(message.text))):
            return False
        words = [_words(row.message.text) for row in rounds]
        if message.words in (whole := "".join(words), words[-1]):
            return True
        # A client that stops reading has less than was stored. What tools did must not be lost.
        was_stopped = len(rounds) > 1 or _broke_off(rounds)
        return was_stopped and not message.calls and whole.startswith(message.words)


def _broke_off(rounds: Sequence[HistoryMessage]) -> bool:
    return rounds[-1].message.interrupted or bool(rounds[-1].message.tool_calls)


def _is_blank(message: PostedMessage) -> bool:
    """Clients keep such an answer after an error."""
    has_content = message.text.strip() or message.files or message.calls
    return message.role == "assistant" and not has_content


def _words(answer: str) -> str:
    """An answer without its links to assets and its spacing, both of which change on the way."""
    return "".join((_LINK.sub("", answer) if "](" in answer else answer).split())


def _source(file: Media | PostedKey) -> str | bytes:
    if isinstance(file, PostedKey):
        return file.key
    assert isinstance(file.source, Url | bytes)
    return file.source.address if isinstance(file.source, Url) else file.source


def _as_bytes(file: Media | PostedKey) -> bytes:
    source = _source(file)
    return source.encode(errors="replace") if isinstance(source, str) else source


def _digest(file: Media) -> str | None:
    if isinstance(source := _source(file), bytes):
        return sha256(source).hexdigest()
    header, _, data = source.partition(",")
    if header.startswith("data:") and header.endswith(";base64"):
        with suppress(ValueError):
            return sha256(b64decode(data)).hexdigest()
    return None


def _mark_name(stored: Message) -> str:
    return f"posted {stored.id}"


def _refusal_name(message: PostedMessage) -> str:
    return f"refused {message.role} {message.fingerprint}"


# Storing.


async def append_posted(
    session: Session,
    posted: Sequence[PostedMessage],
    start: int,
    end: int,
    *,
    screen: Callable[[PostedMessage], Awaitable[PostedMessage]] | None = None,
    assets: Mapping[Media, Asset] | None = None,
) -> dict[PostedMessage, Message]:
    """Append `posted[start:end]`, and return each message as it was stored.

    `assets` has those of their files that the caller has stored already.
    """
    last_turn = max((n for n, message in enumerate(posted) if message.role == "user"), default=0)
    calls = {call.id: call for message in posted[:start] for call in message.calls}
    stored, batch = dict[PostedMessage, Message](), dict[PostedMessage, Message]()

    async def flush() -> None:
        if batch:
            stored.update(zip(batch, await session.append(*batch.values()), strict=True))
            batch.clear()

    for number, message in enumerate(posted[start:end], start):
        calls |= {call.id: call for call in message.calls}
        try:
            kept = await screen(message) if screen else message
        except RefusedError:
            await session.set_state(_refusal_name(message), "")
            continue
        if _is_blank(message):
            continue
        if kept.files:  # a rewind takes a file to belong to the message that is stored next
            await flush()
        parts = await _parts(session, kept, assets or {}, is_old=number < last_turn)
        if kept.role == "tool":
            call = calls[kept.call_id or ""]
            batch[message] = Message.tool(
                call, *parts or [TextPart(text=_EMPTY)], is_error=kept.is_error
            )
        else:
            batch[message] = Message(role=kept.role, parts=(*parts, *kept.calls))
        if message.files or kept is not message:
            await flush()
            await remember(session, message, stored[message])
    await flush()
    return stored


async def remember(session: Session, message: PostedMessage, stored: Message) -> None:
    """Note what a message that has just been stored was when it was posted, if the two differ."""
    if message.files or message.text != stored.text:
        fingerprint = await asyncio.to_thread(getattr, message, "fingerprint")
        await session.set_state(_mark_name(stored), fingerprint)


async def inputs_of(session: Session, message: PostedMessage) -> list[str | Media]:
    """A message's content as an agent takes it."""
    return [await _input(session, item) for item in message.content]


async def _input(session: Session, item: Content) -> str | Media:
    return Media(await session.assets.get(item.key)) if isinstance(item, PostedKey) else item


async def _parts(
    session: Session, message: PostedMessage, assets: Mapping[Media, Asset], is_old: bool
) -> list[TextPart | AnyMediaPart]:
    """Store a message's files.

    A client goes on posting a file that was refused. If that still failed the request, the
    conversation could never go on, so in an old message a note takes the file's place.
    """
    parts: list[TextPart | AnyMediaPart] = []
    for item in message.content:
        if isinstance(item, str):
            text = _LINK.sub(_without_url, item) if message.role == "assistant" else item
            parts += [TextPart(text=text)] if text else []
            continue
        try:
            if isinstance(item, PostedKey):
                asset = await session.assets.get(item.key)
            else:
                tool = {"tool": "tool", "assistant": "model"}.get(message.role)
                asset = assets.get(item) or await session.assets.add(item, tool=tool)
            parts.append(media_part(asset.kind, asset.key, item.view))
        except (MediaError, MissingExtraError, AssetNotFoundError) as error:
            if not is_old:
                raise
            note = redact(f"[A file of this message could not be read. {error}]")
            _log.warning("In the session %r: %s", session.id, note)
            parts.append(TextPart(text=note))
    return parts


def _without_url(link: re.Match[str]) -> str:
    """History holds no signed URL."""
    return "" if link[1] else link[0]
