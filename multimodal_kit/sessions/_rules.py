"""What may enter history, so that it stays valid for every provider."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from multimodal_kit._value import new_id
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.assets.keys import KEY, LIBRARY_PREFIX
from multimodal_kit.assets.registry import stamp_of
from multimodal_kit.context import VIEW_TOOL, History
from multimodal_kit.errors import AssetNotFoundError, HistoryError
from multimodal_kit.messages import MediaPart, Message, ToolCallPart, media_part

INTERRUPTED = "interrupted: it is not known whether this call took effect"
DENIED = "denied: "
UNAPPROVED = f"{DENIED}the user went on without approving this call"

_MEDIA = {"image", "audio", "video", "document", "file"}
_ALLOWED = {
    "system": {"text"},
    "user": {"text", *_MEDIA},
    "assistant": {"text", "reasoning", "tool_call", "provider_tool", *_MEDIA},
    "tool": {"tool_result"},
}


def closing_results(history: History) -> list[Message]:
    """A result for each call that has none."""
    return _closings(history.open_calls, history)


def _closings(calls: Mapping[str, ToolCallPart], history: History) -> list[Message]:
    paused = not calls.keys().isdisjoint(history.awaiting_approval)
    return [
        Message.tool(
            call,
            UNAPPROVED if paused and call.id not in history.deferred else INTERRUPTED,
            is_error=True,
        )
        for call in calls.values()
    ]


def with_closings(history: History, messages: Sequence[Message]) -> list[Message]:
    """The messages, with a result put in for each call that they would leave unanswered."""
    waiting, valid = dict(history.open_calls), list[Message]()
    for message in messages:
        if message.role != "tool":
            valid += _closings(waiting, history) if waiting else ()
            waiting = {part.id: part for part in message.parts if part.type == "tool_call"}
        for result in message.tool_results if message.role == "tool" else ():
            if waiting.pop(result.call_id, None) is None:
                raise HistoryError(
                    f"No call {result.call_id!r} is waiting for a result. Append each result once, "
                    "straight after the message with its call."
                )
        valid.append(message)
    return valid


def with_id(message: Message) -> Message:
    """Always a new one, since the same message may be appended again or to another session."""
    return message.model_copy(update={"id": new_id()[:24]})


def is_closing(message: Message) -> bool:
    """Whether it is a result that the library gave to a call that has none of its own."""
    return message.role == "tool" and message.text.startswith((INTERRUPTED, DENIED))


async def admitted(
    message: Message, history: History, assets: AssetRegistry
) -> tuple[Message, dict[str, Any]]:
    """The checked message, and the fields of its entry that say what its names stood for."""
    _check(message)
    facts = dict[str, Any]()
    if message.media:
        message, stamps = await _with_resolved_media(message, assets)
        facts["library_stamps"] = stamps or None
    if message.role == "user" and (history.kinds or assets.library):
        facts["aliases"] = await _aliases_in(message.text, assets) or None
    return message, facts


def _check(message: Message) -> None:
    if not isinstance(message, Message):
        raise TypeError(f"Append a Message or a GenerateResponse, not {type(message).__name__}.")
    if stray := {part.type for part in message.parts} - _ALLOWED[message.role]:
        raise HistoryError(
            f"A {message.role} message cannot hold {', '.join(sorted(stray))}. "
            "Media belongs in a user message; to keep it in view, use session.pin(key)."
        )
    if message.role in ("user", "system") and not (message.text.strip() or message.media):
        raise HistoryError(f"The {message.role} message is empty. Give it text or media.")
    calls = message.tool_calls if len(message.parts) > 1 else ()
    if calls and len({call.id for call in calls}) < len(calls):
        raise HistoryError("Two tool calls of one message share an id. Give each its own.")


async def _with_resolved_media(
    message: Message, assets: AssetRegistry
) -> tuple[Message, dict[str, str]]:
    """The message with keys for its aliases, and each archive or mail followed by its members.

    Also returns the stamps of the library's assets among them.
    """
    found = await assets.find(part.key for part in message.media)
    for part in message.media:
        if part.key not in found or found[part.key].kind != part.type:
            raise AssetNotFoundError(await assets.explain_missing(part.key, part.type))
    placed = {asset.key for asset in found.values()}
    members = [key for asset in found.values() for key in asset.info.members]
    if members or placed != found.keys():
        found |= await assets.find(members)

        def expanded(part: MediaPart, is_look: bool) -> Iterator[MediaPart]:
            asset = found[part.key]
            yield part.model_copy(update={"key": asset.key})
            inside = () if is_look else asset.info.members
            keys = [key for key in inside if key in found and key not in placed]
            placed.update(keys)
            yield from (media_part(found[key].kind, key, part.view) for key in keys)

        message = message.model_copy(update={"parts": _with_each(message.parts, expanded)})
    shared = (asset for asset in found.values() if asset.key.startswith(LIBRARY_PREFIX))
    return message, {asset.key: stamp_of(asset) for asset in shared}


def _with_each(
    parts: Sequence[Any],
    expanded: Callable[[MediaPart, bool], Iterator[MediaPart]],
    is_look: bool = False,
) -> tuple[Any, ...]:
    """The parts with each piece of media expanded, inside tool results too."""
    result: list[Any] = []
    for part in parts:
        if part.type == "tool_result":
            content = _with_each(part.content, expanded, part.name == VIEW_TOOL)
            result.append(part.model_copy(update={"content": content}))
        else:
            result += expanded(part, is_look) if isinstance(part, MediaPart) else [part]
    return tuple(result)


async def _aliases_in(text: str, assets: AssetRegistry) -> dict[str, str]:
    """The aliases that a text names, each with the key that it stands for now."""
    known = await assets.aliases()
    if assets.library and LIBRARY_PREFIX in text:
        known |= await assets.library.aliases()
    named = [word for word in dict.fromkeys(KEY.findall(text)) if word in known] if known else []
    found = await assets.find(named)
    return {name: found[name].key for name in named if name in found}
