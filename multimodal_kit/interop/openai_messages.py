"""Importing a list of OpenAI Chat Completions messages into a session.

It is for an application that moves here with histories of its own. Inline files become assets, and
the whole list is checked first, so a list that is refused stores nothing.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import from_json

from multimodal_kit.assets import Media
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import AnyMediaPart, ImagePart, Message, ToolCallPart
from multimodal_kit.sessions import Session

_Read = tuple[str, list[str | Media], list[ToolCallPart], str | None]
"""A message's role, content and calls, and the call that it answers."""


async def import_openai_messages(
    session: Session, messages: Iterable[Mapping[str, Any]]
) -> list[Message]:
    """Append Chat Completions messages, with their images, audio and files stored under keys."""
    try:
        read = [
            (message["role"], _content(message), _calls(message), message.get("tool_call_id"))
            for message in messages
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise HistoryError(
            f"These are not Chat Completions messages ({error!r}). Pass dicts; for an SDK's object, "
            "its model_dump()."
        ) from error
    _converted(read, lambda _: ImagePart(key="pending"))  # refuse the list before storing its files
    files = [item for _, content, _, _ in read for item in content if isinstance(item, Media)]
    assets = dict(zip(files, await session.assets.add_all(files), strict=True))
    return await session.append(*_converted(read, lambda file: assets[file].part))


def _converted(read: list[_Read], stored: Callable[[Media], AnyMediaPart]) -> list[Message]:
    made: dict[str, ToolCallPart] = {}
    converted = []
    for role, content, calls, call_id in read:
        made |= {call.id: call for call in calls}
        parts = [stored(item) if isinstance(item, Media) else item for item in content]
        converted.append(_message(role, parts, calls, made.get(call_id or "")))
    return converted


def _message(
    role: str,
    parts: list[str | AnyMediaPart],
    calls: list[ToolCallPart],
    answers: ToolCallPart | None,
) -> Message:
    if role in ("system", "developer"):
        if not all(isinstance(part, str) for part in parts):
            raise HistoryError(f"A {role} message cannot hold media. Move it to a user message.")
        return Message.system("\n".join(map(str, parts)))
    if role == "user":
        return Message.user(*parts)
    if role == "assistant":
        return Message.assistant(*parts, *calls)
    if role == "tool" and answers:
        return Message.tool(answers, *parts or ["(empty)"])
    raise HistoryError(
        f"A {role!r} message cannot be imported: its role is unknown, or no call came before it."
    )


def _content(message: Mapping[str, Any]) -> list[str | Media]:
    content = message.get("content") or message.get("refusal") or []
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: Mapping[str, Any]) -> str | Media:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": url}}:
            return Media.from_url(url)
        case {"type": "input_audio", "input_audio": {"data": data}}:
            return Media.from_url(f"data:;base64,{data}")
        case {"type": "file", "file": {"file_data": url} as file}:
            return Media.from_url(url, filename=file.get("filename"))
    raise HistoryError(
        f"A {part.get('type')!r} part cannot be imported. Put a provider's file in as a data: URL."
    )


def _calls(message: Mapping[str, Any]) -> list[ToolCallPart]:
    return [_call(call["id"], **call["function"]) for call in message.get("tool_calls") or ()]


def _call(id: str, name: str, arguments: str, **_: object) -> ToolCallPart:
    try:
        return ToolCallPart(id=id, name=name, arguments=from_json(arguments or "{}"))
    except ValueError:
        return ToolCallPart(id=id, name=name, malformed=arguments)
