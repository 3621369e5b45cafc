"""One message model for every provider."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, Protocol, Self

from pydantic import Field

from multimodal_kit._value import Value
from multimodal_kit.messages.parts import (
    AnyMediaPart,
    ContentPart,
    MediaPart,
    ResultPart,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)

Role = Literal["system", "user", "assistant", "tool"]


class HasPart(Protocol):
    """An asset, as far as a message cares."""

    @property
    def part(self) -> AnyMediaPart: ...


class Message(Value):
    """A role and its parts. The constructors take text, parts and stored assets."""

    role: Role
    parts: tuple[ContentPart, ...]
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    interrupted: bool = False
    """The message was cut short by a cancel, an error or the user speaking."""

    @classmethod
    def system(cls, text: str) -> Self:
        return cls(role="system", parts=(TextPart(text=text),))

    @classmethod
    def user(cls, *content: str | ContentPart | HasPart) -> Self:
        return cls.model_validate({"role": "user", "parts": _parts(content)})

    @classmethod
    def assistant(cls, *content: str | ContentPart | HasPart) -> Self:
        return cls.model_validate({"role": "assistant", "parts": _parts(content)})

    @classmethod
    def tool(
        cls, call: ToolCallPart, *content: str | ResultPart | HasPart, is_error: bool = False
    ) -> Self:
        """The result of one call."""
        fields = {"call_id": call.id, "name": call.name, "is_error": is_error}
        result = ToolResultPart.model_validate({**fields, "content": _parts(content)})
        return cls(role="tool", parts=(result,))

    @property
    def text(self) -> str:
        """The visible text, of tool results too, without reasoning."""
        glue = "" if self.role == "assistant" else "\n"  # providers split one answer into blocks
        return glue.join([p.text for p in self.parts if isinstance(p, TextPart | ToolResultPart)])

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        return [part for part in self.parts if part.type == "tool_call"]

    @property
    def tool_results(self) -> list[ToolResultPart]:
        return [part for part in self.parts if part.type == "tool_result"]

    @property
    def media(self) -> list[AnyMediaPart]:
        """The media parts in order, those inside tool results among them."""
        return [
            inner
            for part in self.parts
            for inner in (part.content if part.type == "tool_result" else (part,))
            if isinstance(inner, MediaPart)
        ]


def _parts(content: Iterable[object]) -> list[object]:
    parts = [TextPart(text=x) if isinstance(x, str) else getattr(x, "part", x) for x in content]
    for part in parts:
        if not isinstance(part, Value):
            raise TypeError(
                f"A message holds text, parts and stored assets, not {type(part).__name__}. "
                "Store media first: Message.user(text, await session.assets.add(file))."
            )
    return parts
