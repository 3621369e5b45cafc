"""Estimates of text tokens. Billed usage corrects them; media is counted by its own formulas."""

from collections.abc import Iterable

from pydantic_core import to_json

from multimodal_kit.messages import ContentPart, Message, ProviderToolPart, ToolSpec

MESSAGE_TOKENS = 4
_CALL_TOKENS = 8


def text_tokens(text: str) -> int:
    """About four characters of English to a token, and one Chinese character."""
    wide = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return int(len(text) / 4 + wide * 0.4) + 1


def clip(text: str, tokens: int) -> str:
    """The start of the text that fits in so many tokens."""
    text = text[: max(tokens, 0) * 4]
    while text and (cost := text_tokens(text)) > tokens:
        text = text[: len(text) * tokens // cost]
    return text


def message_tokens(message: Message) -> int:
    return MESSAGE_TOKENS + sum(map(_part_tokens, message.parts))


def tool_tokens(tools: Iterable[ToolSpec]) -> int:
    return sum(json_tokens([tool.name, tool.description, tool.parameters]) for tool in tools)


def json_tokens(value: object) -> int:
    return _CALL_TOKENS + len(to_json(value)) // 3


def _part_tokens(part: ContentPart) -> int:
    if part.type == "text" or part.type == "reasoning":
        return text_tokens(part.text)
    if part.type == "tool_call":
        return json_tokens([part.name, part.arguments])
    if part.type == "tool_result":
        return _CALL_TOKENS + sum(map(_part_tokens, part.content))
    if isinstance(part, ProviderToolPart):  # its provider reads the pages that the echo encrypts
        return max(text_tokens(part.text), len(to_json(part.echo)) // 5)
    return 0
