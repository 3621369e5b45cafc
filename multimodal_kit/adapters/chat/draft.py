"""An answer as it is put together."""

import os
import re
from collections.abc import Hashable
from typing import Any

from pydantic_core import from_json

from multimodal_kit import media, net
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

Answer = tuple[Message, dict[str, Attachment], FinishReason]
SPEECH = "speech"
"""The key of the block that an answer's audio goes in."""


class Block:
    """One part in the making. `kind` is text, reasoning, call, file or pcm."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.pieces: list[str] = []
        """Its text, or a call's arguments as JSON."""
        self.echo: dict[str, Any] = {}
        self.id = self.name = self.mime_type = ""
        self.arguments: Any = None
        """A call's arguments, where they come already parsed."""
        self.data: list[bytes] = []
        self.sample_rate = 0


class Draft:
    """Blocks in order of arrival, under any keys that suit the API."""

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Block] = {}
        self.finish_reason: FinishReason | None = None
        self._half_sample = b""

    def block(self, key: Hashable, kind: str) -> Block:
        return self.blocks.get(key) or self.blocks.setdefault(key, Block(kind))

    def text(self, key: Hashable, text: str) -> Delta:
        self.block(key, "text").pieces.append(text)
        return TextDelta(text=text)

    def reasoning(self, key: Hashable, text: str) -> Delta:
        self.block(key, "reasoning").pieces.append(text)
        return ReasoningDelta(text=text)

    def file(self, key: Hashable, mime_type: str, encoded: str, start: int = 0) -> Block:
        """Add a whole file, whose base64 is `encoded[start:]`."""
        block = self.block(key, "file")
        block.mime_type, block.data = mime_type, [net.from_base64(encoded, start)]
        return block

    def pcm(self, encoded: str, sample_rate: int) -> list[Delta]:
        """Add the base64 of 16-bit mono audio. Half a sample waits for its other half."""
        data = self._half_sample + net.from_base64(encoded)
        whole = len(data) & ~1
        samples, self._half_sample = data[:whole], data[whole:]
        block = self.block(SPEECH, "pcm")
        block.sample_rate = sample_rate
        block.data.append(samples)
        return [AudioDelta(data=samples, sample_rate=sample_rate)] if samples else []

    def finish(self, request: GenerateRequest, maker: str) -> Answer:
        parts: list[ContentPart] = []
        made: dict[str, Attachment] = {}
        taken: set[str] | None = None
        for block in self.blocks.values():
            text = "".join(block.pieces)
            echo = Echo(provider=maker, data=block.echo) if block.echo else None
            if block.kind == "call":
                taken = taken or {call.id for old in request.messages for call in old.tool_calls}
                parts.append(_call(block, text, echo, taken))
            elif block.kind in ("file", "pcm"):
                key = f"output_{len(made) + 1}"
                made[key] = _attachment(block)
                kind = made[key].mime_type.partition("/")[0]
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
        return Message(role="assistant", parts=tuple(parts)), made, reason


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
    data = b"".join(block.data)
    if block.kind == "file":
        return Attachment(data, block.mime_type)
    rate = block.sample_rate
    return Attachment(media.wav(data, rate), "audio/wav", duration=len(data) / 2 / rate)


def _unfenced(text: str) -> str:
    """A model that is asked for JSON in words tends to put it in a Markdown fence."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.S)
    return fenced[1].strip() if fenced else text
