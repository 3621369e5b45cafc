"""The checks that real providers make on a request, so that tests can make them offline.

The rules are written out here, apart from the code that builds requests. A test that shared that
code would share its mistakes.
"""

import re
from collections.abc import Sequence
from io import BytesIO

from multimodal_kit.errors import MediaRejectedError, ProviderError, ProviderOverflowError
from multimodal_kit.messages import Attachment, Capabilities, GenerateRequest, Message
from multimodal_kit.net import base64_length

_MEDIA = {"image", "audio", "video", "document", "file"}
_ALLOWED_PARTS = {
    "system": {"text"},
    "user": {"text", *_MEDIA},
    "assistant": {"text", "reasoning", "tool_call", "provider_tool", *_MEDIA},
    "tool": {"tool_result"},
}
_CHARACTERS_PER_TOKEN = 4


def check_request(request: GenerateRequest, capabilities: Capabilities) -> None:
    """Raise the `ProviderError` that a provider with these capabilities would answer with."""
    if all(message.role == "system" for message in request.messages):
        raise _rejection("there is no message to answer")
    for index, message in enumerate(request.messages):
        _check_message(f"messages[{index}]", message, request)
    _check_tool_results(request.messages)
    _check_options(request, capabilities)
    _check_media(request, capabilities)
    tokens = count_tokens(request, capabilities)
    if tokens > capabilities.context_tokens:
        raise _rejection(
            f"{tokens} tokens exceed the context of {capabilities.context_tokens}",
            ProviderOverflowError,
        )


def count_tokens(request: GenerateRequest, capabilities: Capabilities) -> int:
    """A request's size: four characters to a token, and media by the model's own formulas."""
    characters = sum(len(f"{t.name}{t.description}{t.parameters}") for t in request.tools)
    tokens = 0.0
    for message in request.messages:
        characters += len(message.text)
        characters += sum(len(f"{call.name}{call.arguments}") for call in message.tool_calls)
        tokens += sum(_media_tokens(request.media[p.key], capabilities) for p in message.media)
    return max(1, round(tokens + characters / _CHARACTERS_PER_TOKEN))


def _rejection(cause: str, kind: type[ProviderError] = ProviderError) -> ProviderError:
    return kind(f"A provider would refuse this request: {cause}.", status=400)


def _check_message(place: str, message: Message, request: GenerateRequest) -> None:
    if wrong := {part.type for part in message.parts} - _ALLOWED_PARTS[message.role]:
        raise _rejection(f"{place} is a {message.role} message with a {min(wrong)} part")
    # Adapters leave out an answer that was cut short before it said anything.
    blank = all(part.type == "text" and not part.text.strip() for part in message.parts)
    if blank and not (message.role == "assistant" and message.interrupted):
        raise _rejection(f"{place} is empty")
    for part in message.media:
        if part.key not in request.media or not request.media[part.key].data:
            raise _rejection(f"{place} holds {part.key}, whose bytes are not in request.media")


def _check_tool_results(messages: Sequence[Message]) -> None:
    """Every call needs an id of its own, and one result before the conversation goes on."""
    seen: set[str] = set()
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if unanswered and message.role in ("user", "assistant"):
            raise _rejection(f"messages[{index}] comes before the result of call {min(unanswered)}")
        for result in message.tool_results:
            if result.call_id not in unanswered:
                raise _rejection(
                    f"messages[{index}] answers {result.call_id}, which is no open call"
                )
            unanswered.remove(result.call_id)
        for call in message.tool_calls:
            if not call.id or call.id in seen:
                raise _rejection(f"messages[{index}] has a call whose id is empty or used before")
            seen.add(call.id)
            unanswered.add(call.id)
    if unanswered:
        raise _rejection(f"call {min(unanswered)} has no result")


def _check_options(request: GenerateRequest, capabilities: Capabilities) -> None:
    names = [tool.name for tool in request.tools]
    if names and not capabilities.tools:
        raise _rejection("the model cannot call tools")
    for tool in request.tools:
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool.name) or names.count(tool.name) > 1:
            raise _rejection(f"the tool name {tool.name!r} is malformed or used twice")
        if tool.parameters.get("type") != "object":
            raise _rejection(f"the parameters of {tool.name} are not an object")
    choice = request.settings.tool_choice
    if names and choice not in (None, "auto", "none", "required", *names):
        raise _rejection(f"tool_choice names {choice!r}, which is not among the tools")
    if wanted := set(request.output_modalities) - capabilities.output_modalities:
        raise _rejection(f"the model cannot give {min(wanted)}")


def _check_media(request: GenerateRequest, limits: Capabilities) -> None:
    sent = [(p.key, request.media[p.key]) for message in request.messages for p in message.media]
    images = sum(media.mime_type.startswith("image/") for _, media in sent)
    if images > limits.max_images:
        raise _rejection(f"{images} images are over max_images", MediaRejectedError)
    max_side = limits.max_image_side
    if limits.many_images and images > limits.many_images[0]:
        max_side = min(max_side, limits.many_images[1])
    inline = 0
    for key, media in sent:
        encoded = base64_length(len(media.data))
        if media.mime_type not in limits.input_types:
            raise _rejection(f"the model cannot read {key}, {media.mime_type}", MediaRejectedError)
        if media.mime_type.startswith("image/"):
            if encoded > limits.max_image_bytes:
                raise _rejection(f"{key} is over max_image_bytes", MediaRejectedError)
            if max(_size(media)) > max_side:
                raise _rejection(f"{key} has a side over {max_side} px", MediaRejectedError)
        if len(media.data) > limits.max_upload_bytes:
            inline += encoded
    if inline > limits.max_request_bytes:
        raise _rejection(f"{inline} bytes are over max_request_bytes", ProviderOverflowError)


def _media_tokens(media: Attachment, capabilities: Capabilities) -> float:
    kind = media.mime_type.partition("/")[0]
    if kind == "image":
        return capabilities.image_tokens.count(_size(media))
    if kind == "audio":
        return (media.duration or 0) * capabilities.audio_tokens_per_second
    if kind == "video":
        return (media.duration or 0) * capabilities.video_tokens_per_second
    return capabilities.page_tokens


def _size(image: Attachment) -> tuple[int, int]:
    """An image's size as its bytes give it, whatever the attachment claims."""
    from PIL import Image

    try:
        with Image.open(BytesIO(image.data)) as opened:
            if opened.get_format_mimetype() == image.mime_type:
                return opened.size
    except OSError:
        pass
    raise _rejection(f"an image's bytes are not {image.mime_type}", MediaRejectedError)
