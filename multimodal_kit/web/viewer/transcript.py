"""Messages, with their media in place."""

import json
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from multimodal_kit.agent import find_references
from multimodal_kit.assets import AssetRegistry
from multimodal_kit.messages import ContentPart, Message
from multimodal_kit.web.viewer.figures import badge
from multimodal_kit.web.viewer.markup import Child, Html, tag


@dataclass(frozen=True)
class Transcript:
    show: Callable[[str], Awaitable[Html]]
    """Gives the markup for a key."""
    assets: AssetRegistry | None
    """Where references in text are looked up."""
    max_characters: int | None = None

    async def messages(self, messages: Iterable[Message]) -> list[Html]:
        return [await self.message(message) for message in messages]

    async def message(self, message: Message) -> Html:
        marks = badge("interrupted", "cancelled") if message.interrupted else None
        return tag(
            "article.message",
            tag("header", message.role, " ", marks),
            tag("div.parts", [await self.part(part) for part in message.parts]),
            data_role=message.role,
        )

    async def part(self, part: ContentPart) -> Child:
        if part.type == "text":
            return await self.text(part.text)
        if part.type == "reasoning":
            words = self._prose(part.text or "The provider keeps it private.")
            return tag("details", tag("summary", "Reasoning"), words)
        if part.type == "tool_call":
            arguments = part.malformed or json.dumps(part.arguments, ensure_ascii=False)
            return tag("pre.call", tag("b", part.name), " ", self._clipped(arguments))
        if part.type == "tool_result":
            failed = badge("error", "error") if part.is_error else None
            title = tag("p.result", tag("code", part.name), " returned ", failed)
            return [title, *[await self.part(inner) for inner in part.content]]
        return await self.show(part.key)

    async def text(self, text: str) -> list[Child]:
        pieces, done = list[Child](), 0
        for found in await find_references(text, self.assets) if self.assets else ():
            pieces += [self._prose(text[done : found.start]), await self.show(found.asset.key)]
            done = found.end
        return [*pieces, self._prose(text[done:])]

    def _prose(self, text: str) -> Html | None:
        return tag("p.prose", self._clipped(text.strip()), dir="auto") if text.strip() else None

    def _clipped(self, text: str) -> str:
        shown = text[: self.max_characters]
        return text if shown == text else f"{shown}… ({len(text) - len(shown):,} more characters)"
