"""An answer as it is put together."""

import os
import re
from collections.abc import Hashable
from io import BytesIO
from typing import Any

from pydantic_core import from_json

from multimodal_kit.events import AudioDelta, Delta, ReasoningDelta, TextDelta
from multimodal_kit.messages import (
    Attachment,
    ContentPart,
    Echo,
    FinishReason,
    GenerateRequest,
    Message,
    ReasoningPart,
    TextPart,
    ToolCallPart,
    media_part,
)


class Block:
    """One part in the making. `kind` is text, reasoning, call, media or pcm."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.pieces: list[str] = []
        """Its text, or a call's arguments as JSON."""
        self.echo: dict[str, Any] = {}
        self.id = self.name = self.mime_type = ""
        self.arguments: Any = None
        """A call's arguments, where they come already parsed."""
        self.data = bytearray()
        self.sample_rate = 0


class Draft:
    """Blocks in order of arrival, under any keys that suit the API."""

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Block] = {}
        self.finish_reason: FinishReason | None = None

    def block(self, key: Hashable, kind: str) -> Block:
        return self.blocks.get(key) or self.blocks.setdefault(key, Block(kind))

    def text(self, key: Hashable, text: str) -> Delta:
        self.block(key, "text").pieces.append(text)
        return TextDelta(text=text)

    def reasoning(self, key: Hashable, text: str) -> Delta:
        self.block(key, "reasoning").pieces.append(text)
        return ReasoningDelta(text=text)

    def pcm(self, data: bytes, sample_rate: int) -> list[Delta]:
        """Add 16-bit mono audio. Half a sample waits for its other half."""
        block = self.block("audio", "pcm")
        block.sample_rate, start = sample_rate, len(block.data) & ~1
        block.data += data
        samples = bytes(block.data[start : len(block.data) & ~1])
        return [AudioDelta(data=samples, sample_rate=sample_rate)] if samples else []

    def finish(
        self, request: GenerateRequest, maker: str
    ) -> tuple[Message, dict[str, Attachment], FinishReason]:
        parts: list[ContentPart] = []
        media: dict[str, Attachment] = {}
        taken: set[str] | None = None
        for block in self.blocks.values():
            text = "".join(block.pieces)
            echo = Echo(provider=maker, data=block.echo) if block.echo else None
            if block.kind == "call":
                taken = taken or {call.id for old in request.messages for call in old.tool_calls}
                parts.append(_call(block, text, echo, taken))
            elif block.kind in ("media", "pcm"):
                key = f"output_{len(media) + 1}"
                media[key] = _attachment(block)
                kind = media[key].mime_type.partition("/")[0]
                part = media_part(kind if kind in ("image", "audio", "video") else "file", key)
                parts.append(part.model_copy(update={"echo": echo}))
            elif block.kind == "reasoning" and (text or echo):
                parts.append(ReasoningPart(text=text, echo=echo))
            elif text or echo:
                bare = text if request.output_schema is None else _unfenced(text)
                parts.append(TextPart(text=bare, echo=echo))
        reason = self.finish_reason or "stop"
        if taken and reason != "length":
            reason = "tool_calls"
        return Message(role="assistant", parts=tuple(parts)), media, reason


def _call(block: Block, text: str, echo: Echo | None, taken: set[str]) -> ToolCallPart:
    unique = block.id if block.id and block.id not in taken else f"call_{os.urandom(12).hex()}"
    taken.add(unique)
    arguments = block.arguments or {}
    if text.strip():
        try:
            arguments = from_json(text, allow_inf_nan=False)
        except ValueError:
            arguments = text
    if arguments is None or isinstance(arguments, dict):
        return ToolCallPart(id=unique, name=block.name, arguments=arguments or {}, echo=echo)
    return ToolCallPart(id=unique, name=block.name, malformed=text or str(arguments), echo=echo)


def _attachment(block: Block) -> Attachment:
    if block.kind == "media":
        return Attachment(bytes(block.data), block.mime_type)
    import wave

    file, samples = BytesIO(), len(block.data) // 2
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, block.sample_rate, samples, "NONE", ""))
        writer.writeframes(block.data[: samples * 2])
    return Attachment(file.getvalue(), "audio/wav", duration=samples / block.sample_rate)


def _unfenced(text: str) -> str:
    """A model that is asked for JSON in words tends to put it in a Markdown fence."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.S)
    return fenced[1].strip() if fenced else text
