"""A history that a client has posted, and how far a session agrees with it.

Many clients keep the conversation themselves, and post all of it on every turn. `match` compares
such a list with a session, and `lining_up.py` acts on the result. A known file is recognised by a
hash, and is not stored, downloaded or decoded again.

The session holds more than the client saw, such as the calls of the server's own tools, so one
posted answer can stand for several stored messages. It may also hold a message in another form,
because a hook changed it or its file has since been deleted. So the hash of what was posted is kept
in the session's state, straight after the message, where rewinds and forks treat the two alike.
"""

import asyncio
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from multimodal_kit.assets import Asset, Media
from multimodal_kit.assets.source import Url
from multimodal_kit.context.rows import HistoryMessage
from multimodal_kit.messages import (
    Message,
    Role,
    ToolCallPart,
    View,
)
from multimodal_kit.sessions.session import Session

LINK = re.compile(
    r"!?\[[^\[\]\n]{0,300}\]\((?:asset:[^\s()]{1,200}"
    r"|[^\s()]{0,500}/media/(?P<token>[^\s()#]{1,2000})#turn=(?P<turn>\w+))\)"
)
"""A Markdown link to an asset: as a model writes it, or with the URL that the gateway gave it."""
_WRAPPING = re.compile(r"\A\s*<think>.*?</think>|```(?:json)?", re.DOTALL)
EMPTY = "(empty)"
_MAX_STARTS = 32  # places at which a list that lost its oldest messages is tried
_HASHED_ON_LOOP = 2**18  # bytes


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
    relays: bool = False
    """It is a user message that may carry the files of the results before it, in a format whose
    tool messages cannot."""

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

    @cached_property
    def links(self) -> list[re.Match[str]]:
        """An answer's links to the gateway's media."""
        has_any = self.role == "assistant" and "#turn=" in self.text
        return [link for link in LINK.finditer(self.text) if link["turn"]] if has_any else []

    @property
    def is_blank(self) -> bool:
        """Clients keep such a message after an error."""
        return self.role != "tool" and not (self.text.strip() or self.files or self.calls)


@dataclass
class Alignment:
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


async def match(session: Session, posted: Sequence[PostedMessage]) -> Alignment:
    """Compare a list with a session, and change nothing."""
    history = await session.history()
    if not (rows := list(history.rows)):
        return Alignment()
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

    def best(self) -> Alignment:
        """The match from the session's start, or a longer one from a later message."""
        best = self._follow(0, 0, Alignment())
        if best.known == len(self.posted) or (best.cut is None and best.answers):
            return best
        # A client that drops its oldest messages keeps its system message, and may keep results
        # whose call it has dropped.
        head = next((n for n, m in enumerate(self.posted) if m.role != "system"), len(self.posted))
        first = next((n for n, m in enumerate(self.posted) if m.role in ("user", "assistant")), 0)
        if best.known < head:
            return best
        system = {m: best.stored[m] for m in self.posted[:head] if m in best.stored}
        tries = 0
        for start in range(len(system) + 1, len(self.rows)):
            if self.rows[start].message.role != self.posted[first].role:
                continue
            found = self._follow(first, start, Alignment(stored=dict(system), lost_oldest=True))
            if not found.answers:  # a "yes" alone could be any of the user's
                continue
            # Of equal matches, one that goes on from the session's end loses nothing.
            if (found.known, found.cut is None) > (best.known, best.cut is None):
                best = found
            if (tries := tries + 1) == _MAX_STARTS:
                break
        return best

    def _follow(self, at: int, row: int, found: Alignment) -> Alignment:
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
            elif message.is_blank or self._was_refused(at):
                at += 1
            elif stored.withdrawn or stored.message.role == "system" != message.role:
                row += 1
            elif message.role == "user" and (end := self._unseen_answer_end(row)):
                row = end
            else:
                break
        while at < len(posted) and (posted[at].is_blank or self._was_refused(at)):
            at += 1
        found.known, found.cut = at, rows[row].message.id if row < len(rows) else None
        return found

    def _was_refused(self, at: int) -> bool:
        """The last message is not skipped: to post it again is to ask again."""
        return at < len(self.posted) - 1 and refusal_name(self.posted[at]) in self.marks

    def _same(self, message: PostedMessage, row: HistoryMessage) -> bool:
        stored = row.message
        call_id = next((result.call_id for result in stored.tool_results), None)
        if (stored.role, call_id) != (message.role, message.call_id):
            return False
        if (mark := self.marks.get(mark_name(stored))) and mark == message.fingerprint:
            return True
        if (message.text.strip() or EMPTY) != (stored.text.strip() or EMPTY):
            return False
        keys = [part.key for part in stored.media]
        members = {m for key in keys if key in self.assets for m in self.assets[key].info.members}
        if len(keys) != len(message.files):
            keys = [key for key in keys if key not in members]
        return len(keys) == len(message.files) and all(
            digest == key or (key in self.assets and digest == self.assets[key].info.digest)
            for key, digest in zip(keys, message.digests, strict=True)
        )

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
            if row < len(rows) and rows[row].is_internal:  # an invalid output, never shown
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

    def _answer(self, at: int, row: int, found: Alignment) -> tuple[int, int] | None:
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
        if None not in turns and not turns >= {link["turn"] for link in message.links}:
            return False
        words = [_words(row.message.text) for row in rounds]
        if message.words in (whole := "".join(words), words[-1]):
            return True
        # A client that stops reading has less than was stored. What tools did must not be lost.
        was_stopped = len(rounds) > 1 or _broke_off(rounds)
        return was_stopped and not message.calls and whole.startswith(message.words)


def _broke_off(rounds: Sequence[HistoryMessage]) -> bool:
    return rounds[-1].message.interrupted or bool(rounds[-1].message.tool_calls)


def _words(answer: str) -> str:
    """An answer without what changes on its way to a client and back: its links to assets, its
    spacing, the fence around JSON, and reasoning that the client has put before it.
    """
    bare = _WRAPPING.sub("", answer) if "```" in answer or "<think>" in answer else answer
    return "".join((LINK.sub("", bare) if "](" in bare else bare).split())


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


def mark_name(stored: Message) -> str:
    return f"posted {stored.id}"


def refusal_name(message: PostedMessage) -> str:
    return f"refused {message.role} {message.fingerprint}"
