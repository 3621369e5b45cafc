"""Making a session hold a history that a client has posted.

What the session has is skipped, what is new is appended, and where the two differ the session is
rewound. `posted.py` does the comparing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.assets.keys import KEY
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
    MediaPart,
    Message,
    TextPart,
    ToolCallPart,
    media_part,
)
from multimodal_kit.sessions.posted import (
    EMPTY,
    LINK,
    Alignment,
    PostedKey,
    PostedMessage,
    mark_name,
    match,
    refusal_name,
)
from multimodal_kit.sessions.session import Session
from multimodal_kit.sessions.turn import Turn

_Screen = Callable[[PostedMessage], Awaitable[PostedMessage]]
_log = logging.getLogger("multimodal_kit.sessions")


class _Origin(NamedTuple):
    """What made a message's files. An upload has no tool."""

    tool: str | None = None
    parents: Sequence[Asset] = ()


async def line_up(
    session: Session,
    posted: Sequence[PostedMessage],
    *,
    may_rewind: bool = True,
    leave: Callable[[Sequence[PostedMessage]], int] | None = None,
    screen: Callable[[Turn, PostedMessage], Awaitable[PostedMessage]] | None = None,
) -> Alignment:
    """Make the session hold the posted conversation, and return the match as it then stands.

    `leave` is given the new messages, and says how many at their end the caller will add itself.
    `screen` may change each other new message, or raise `RefusedError` to keep it out for good.
    """
    check_posted(posted)
    async with session._some_turn() as turn:
        found = await match(session, posted)
        check_results(posted, found.known)
        new = posted[found.known :]
        check: _Screen | None = partial(screen, turn) if screen else None
        if found.cut:
            if not may_rewind:
                raise HistoryError("Another request has just changed this conversation. Try again.")
            check = check or await _reusing_files(session, posted[found.known : _last_turn(posted)])
            await session.rewind(found.cut)
        end = len(posted) - (leave(new) if leave else 0)
        found.stored |= await append_posted(session, posted, found.known, end, screen=check)
        return replace(found, known=end, cut=None, rows=len(turn.history.rows))


def _last_turn(posted: Sequence[PostedMessage]) -> int:
    """The index of the last user message."""
    return max((n for n, message in enumerate(posted) if message.role == "user"), default=0)


def check_posted(posted: Sequence[PostedMessage]) -> None:
    """Refuse a list that could not be stored, before anything is changed."""
    for number, message in enumerate(posted):
        if message.role == "system" and message.files:
            fault = "is a system message with media. Move the media to a user message."
        elif message.role == "user" and message.is_blank and message is posted[-1]:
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


async def _reusing_files(session: Session, earlier: Sequence[PostedMessage]) -> _Screen:
    """Gives those of these messages that a rewind is about to remove the keys that they have now.

    A change near the start, such as the time in a system message, then stores no file again.
    """
    state, by_mark = (await session._log.refresh()).state, dict[object, list[Message]]()
    for each in await session.messages():
        by_mark.setdefault((each.role, state.get(mark_name(each))), []).append(each)
    marks = await asyncio.to_thread(lambda: {m: m.fingerprint for m in earlier if m.files})
    known = {
        message: same.pop(0)
        for message, mark in marks.items()
        if (same := by_mark.get((message.role, mark)))
    }

    async def as_stored(message: PostedMessage) -> PostedMessage:
        if (stored := known.get(message)) is None:
            return message
        parts = stored.tool_results[0].content if stored.tool_results else stored.parts
        content = [
            part.text if isinstance(part, TextPart) else PostedKey(part.key, part.view)
            for part in parts
            if isinstance(part, TextPart | MediaPart)
        ]
        return replace(message, content=content)

    return as_stored


async def append_posted(
    session: Session,
    posted: Sequence[PostedMessage],
    start: int,
    end: int,
    *,
    screen: _Screen | None = None,
    assets: Mapping[Media, Asset] | None = None,
) -> dict[PostedMessage, Message]:
    """Append `posted[start:end]`, and return each message as it was stored.

    `assets` has those of their files that the caller has stored already.
    """
    latest = _last_turn(posted)
    calls = {call.id: call for message in posted[:start] for call in message.calls}
    stored, batch = dict[PostedMessage, Message](), dict[PostedMessage, Message]()

    async def flush(continues_turn: bool = False) -> None:
        if batch:
            added = await session.append(*batch.values(), continues_turn=continues_turn)
            stored.update(zip(batch, added, strict=True))
            batch.clear()

    for number, message in enumerate(posted[start:end], start):
        calls |= {call.id: call for call in message.calls}
        if message.is_blank:
            continue
        if message.links:  # `screen` may store their files
            await flush()
        try:
            kept = await screen(message) if screen else message
        except RefusedError:
            await session.set_state(refusal_name(message), "")
            if message is posted[-1]:  # it is what the client wants answered
                await flush()
                raise
            continue
        if kept.files:  # a rewind takes a file to belong to the message that is stored next
            await flush()
        origin = await _origin(session, kept, calls, posted[start:number] if kept.relays else ())
        parts = await _parts(session, kept, origin, assets or {}, is_old=number < latest)
        if kept.role == "tool":
            call = calls[kept.call_id or ""]
            batch[message] = Message.tool(
                call, *parts or [TextPart(text=EMPTY)], is_error=kept.is_error
            )
        else:
            batch[message] = Message(role=kept.role, parts=(*parts, *kept.calls))
        if message.files or kept is not message:
            await flush(continues_turn=kept.relays and origin.tool is not None)
            await remember(session, message, stored[message])
    await flush()
    return stored


async def remember(session: Session, message: PostedMessage, stored: Message) -> None:
    """Note what a message that has just been stored was when it was posted, if the two differ."""
    if message.files or message.text != stored.text:
        fingerprint = await asyncio.to_thread(getattr, message, "fingerprint")
        await session.set_state(mark_name(stored), fingerprint)


async def _origin(
    session: Session,
    message: PostedMessage,
    calls: Mapping[str, ToolCallPart],
    earlier: Sequence[PostedMessage],
) -> _Origin:
    """Where a message's files came from, by which an edit takes its source's place in the window.

    `earlier` has the messages that arrived with this one. Files that a user message relays count
    as a result only if just one of the calls before it named an asset and has returned no file.
    """
    if not message.files:
        return _Origin()
    if message.role == "assistant":
        return _Origin("model")
    results = [message] if message.role == "tool" else []
    for each in reversed(earlier):
        if each.role != "tool":
            break
        results += [] if each.files else [each]
    made = [calls[each.call_id or ""] for each in results]
    sources = [(call, await named_assets(session.assets, call.arguments)) for call in made]
    sources = [source for source in sources if source[1] or message.role == "tool"]
    if len(sources) != 1:
        return _Origin()
    call, parents = sources[0]
    fits_a_key = KEY.fullmatch(f"gen_v1000_{call.name}")
    return _Origin(call.name if fits_a_key else "tool", parents)


async def named_assets(assets: AssetRegistry, arguments: Mapping[str, object]) -> list[Asset]:
    """The assets whose keys are among the arguments of a call that ran elsewhere, in their order."""
    names = _strings(arguments)
    found = await assets.find(names)
    return [found[name] for name in names if name in found]


def _strings(value: object) -> list[str]:
    if isinstance(value, str):
        return [value.removeprefix("asset:")]
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for each in inside for text in _strings(each)]


async def _parts(
    session: Session,
    message: PostedMessage,
    origin: _Origin,
    assets: Mapping[Media, Asset],
    is_old: bool,
) -> list[TextPart | AnyMediaPart]:
    """Store a message's files.

    A client goes on posting a file that was refused. If that still failed the request, the
    conversation could never go on, so in an old message a note takes the file's place.
    """
    parts: list[TextPart | AnyMediaPart] = []
    for item in message.content:
        if isinstance(item, str):
            if message.role == "assistant":  # history holds no signed URL
                item = LINK.sub(lambda link: "" if link["turn"] else link[0], item)
            parts += [TextPart(text=item)] if item else []
            continue
        try:
            if isinstance(item, PostedKey):
                asset = await session.assets.get(item.key)
            else:
                asset = assets.get(item) or await session.assets.add(
                    item, tool=origin.tool, parents=origin.parents
                )
            parts.append(media_part(asset.kind, asset.key, item.view))
        except (MediaError, MissingExtraError, AssetNotFoundError) as error:
            if not is_old:
                raise
            _log.warning("In the session %r: %s", session.id, note := unread_note(error))
            parts.append(TextPart(text=note))
    return parts


def unread_note(error: Exception) -> str:
    return redact(f"[A file of this message could not be read. {error}]")
