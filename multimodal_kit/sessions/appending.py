"""What may enter history, so that it stays valid for every provider."""

from collections.abc import Mapping, Sequence

from multimodal_kit.assets import AssetRegistry, Media
from multimodal_kit.context import History
from multimodal_kit.errors import AssetNotFoundError, HistoryError
from multimodal_kit.messages import ContentPart, GenerateResponse, MediaPart, Message, ToolCallPart

INTERRUPTED = "interrupted: it is not known whether this call took effect"
UNAPPROVED = "denied: the user went on without approving this call"

_MEDIA = {"image", "audio", "video", "document", "file"}
_ALLOWED = {
    "system": {"text"},
    "user": {"text", *_MEDIA},
    "assistant": {"text", "reasoning", "tool_call", *_MEDIA},
    "tool": {"tool_result"},
}


def closing_results(history: History) -> list[Message]:
    """A result for each call that has none."""
    return _closings(history.open_calls, history)


def _closings(calls: Mapping[str, ToolCallPart], history: History) -> list[Message]:
    paused = not calls.keys().isdisjoint(history.awaiting_approval)
    return [
        Message.tool(call, UNAPPROVED if paused else INTERRUPTED, is_error=True)
        for call in calls.values()
    ]


def with_closings(history: History, messages: Sequence[Message]) -> list[Message]:
    """The messages, with a result put in for each call that they would leave unanswered."""
    waiting, valid = dict(history.open_calls), list[Message]()
    for message in messages:
        if message.role != "tool":
            valid += _closings(waiting, history) if waiting else ()
            waiting = {call.id: call for call in message.tool_calls}
        for result in message.tool_results:
            if waiting.pop(result.call_id, None) is None:
                raise HistoryError(
                    f"No call {result.call_id!r} is waiting for a result. Append each result once, "
                    "straight after the message with its call."
                )
        valid.append(message)
    return valid


async def check(message: Message, assets: AssetRegistry) -> None:
    if not isinstance(message, Message):
        raise TypeError(f"Append a Message or a GenerateResponse, not {type(message).__name__}.")
    if stray := {part.type for part in message.parts} - _ALLOWED[message.role]:
        raise HistoryError(
            f"A {message.role} message cannot hold {', '.join(sorted(stray))}. "
            "Media belongs in a user message; to keep it in view, use session.pin(key)."
        )
    media = message.media
    if message.role in ("user", "system") and not media and not message.text.strip():
        raise HistoryError(f"The {message.role} message is empty. Give it text or media.")
    if len({call.id for call in message.tool_calls}) < len(message.tool_calls):
        raise HistoryError("Two tool calls of one message share an id. Give each its own.")
    found = await assets.find(part.key for part in media) if media else {}
    for part in media:
        if part.key not in found or found[part.key].kind != part.type:
            raise AssetNotFoundError(await assets.explain_missing(part.key, part.type))


async def with_stored_media(response: GenerateResponse, assets: AssetRegistry) -> Message:
    """The response's message, with the model's own media stored under real keys."""
    if not response.media:
        return response.message
    parts: list[ContentPart] = []
    for part in response.message.parts:
        if isinstance(part, MediaPart) and (made := response.media.get(part.key)):
            asset = await assets.add(Media(made.data, mime_type=made.mime_type), tool="model")
            part = asset.part.model_copy(update={"echo": part.echo})
        parts.append(part)
    return response.message.model_copy(update={"parts": tuple(parts)})
