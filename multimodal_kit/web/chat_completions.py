"""Reading the messages of OpenAI's Chat Completions format.

The gateway's `/v1` route and `interop` both take such lists. This module needs no web framework.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic_core import from_json

from multimodal_kit.assets import Media, is_url
from multimodal_kit.errors import HistoryError
from multimodal_kit.messages import Role, ToolCallPart
from multimodal_kit.sessions.lining_up import unread_note
from multimodal_kit.sessions.posted import Content, PostedKey, PostedMessage

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


def read_messages(messages: Iterable[Any], *, strict: bool = False) -> list[PostedMessage]:
    """Each may be a dict or an object of the `openai` package. No file is decoded.

    Unless `strict` is set, a note stands for a part that cannot be read in an earlier turn.
    """
    listed = [each.model_dump() if hasattr(each, "model_dump") else each for each in messages]
    roles = [each.get("role") if isinstance(each, Mapping) else None for each in listed]
    latest = max((n for n, role in enumerate(roles) if role == "user" and not strict), default=0)
    posted = []
    for number, message in enumerate(listed):
        try:
            posted.append(read := _message(message, is_old=number < latest))
        except HistoryError as error:
            raise HistoryError(f"Message {number} of the list cannot be read. {error}") from None
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise HistoryError(
                f"Message {number} is not in the Chat Completions format. It needs a role of "
                f"{', '.join(_ROLES)}, and content that is text or a list of parts."
            ) from error
        # OpenAI takes no picture in a tool message, so clients send a user message after it.
        follows_result = number > 0 and roles[number - 1] == "tool"
        read.relays = follows_result and read.role == "user" and bool(read.files)
    return posted


def _message(message: Mapping[str, Any], is_old: bool) -> PostedMessage:
    role, content = _ROLES[message["role"]], message.get("content") or message.get("refusal") or []
    calls = message.get("tool_calls") or () if role == "assistant" else ()
    return PostedMessage(
        role,
        [content] if isinstance(content, str) else read_parts(_part, content, is_old),
        [_call(call["id"], **call["function"]) for call in calls],
        str(message["tool_call_id"]) if role == "tool" else None,
    )


def read_parts(read: Callable[[Any], Content], parts: Iterable[Any], is_old: bool) -> list[Content]:
    """A client goes on posting a part that was refused, which must not fail its later turns too."""
    content: list[Content] = []
    for part in parts:
        try:
            content.append(read(part))
        except HistoryError as error:
            if not is_old:
                raise
            content.append(unread_note(error))
    return content


def _part(part: Mapping[str, Any]) -> Content:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case (
            {"type": "image_url", "image_url": {"url": str(url)} | str(url)}
            | {"type": "video_url", "video_url": {"url": str(url)}}
            | {"type": "audio_url", "audio_url": {"url": str(url)}}
        ):
            return posted_file(url)
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            return posted_file(_with_header(data))
        case {"type": "file", "file": {"file_data": str(data)} as file}:
            return posted_file(_with_header(data), file.get("filename"))
    raise HistoryError(
        f"Its {str(part.get('type'))[:40]!r} part has no text, data or URL. Send a file's content "
        "as a data: URL, not a provider's id for it."
    )


def _with_header(data: str) -> str:
    return data if is_url(data) else f"data:;base64,{data}"


def posted_file(url: str, filename: str | None = None) -> Media | PostedKey:
    """The file that a client names. It can never be a path on this machine."""
    if url.startswith("asset:"):
        return PostedKey(url.removeprefix("asset:").removeprefix("//"))
    if not is_url(url):
        raise HistoryError("A file's URL must start with data:, http://, https:// or asset:.")
    return Media.from_url(url, filename=filename)


def _call(id: str, name: str, arguments: str, **_: object) -> ToolCallPart:
    try:
        return ToolCallPart(id=id, name=name, arguments=from_json(arguments or "{}"))
    except ValueError:
        return ToolCallPart(id=id, name=name, malformed=arguments)
