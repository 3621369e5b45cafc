"""A model for tests, which gives the answers that it is told to.

It checks each request as a provider would, so a test fails on a history that a real model would
refuse, and it completes its answers as an adapter would.
"""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, Self

from multimodal_kit._tasks import maybe_await
from multimodal_kit.events import ReasoningDelta, ResponseEnd, StreamEvent, TextDelta
from multimodal_kit.messages import (
    Capabilities,
    GenerateRequest,
    GenerateResponse,
    Message,
    ToolCallPart,
)
from multimodal_kit.testing.checks import check_request, count_tokens
from multimodal_kit.usage import Usage

Answer = str | Message | GenerateResponse | BaseException | ToolCallPart | Sequence[ToolCallPart]
Step = Answer | Callable[[GenerateRequest], Answer | Awaitable[Answer]]


def call(tool: str, /, **arguments: Any) -> ToolCallPart:
    """A tool call for a script."""
    return ToolCallPart(id=_new_call_id(), name=tool, arguments=arguments)


class ScriptedModel:
    """Answers each request with the script's next step, after `check_request` has passed it.

    A step is text, a `call(...)` or a list of them, a `Message`, a `GenerateResponse`, an exception
    to raise, or a function of the request that gives one of these. With `repeat`, the last step
    answers every later request. `requests` holds all that it was sent. It costs nothing, and counts
    four characters as a token, unless a `GenerateResponse` brings its own usage.
    """

    def __init__(
        self,
        *script: Step,
        capabilities: Capabilities | None = None,
        id: str = "scripted:model",
        repeat: bool = False,
    ) -> None:
        self.id = id
        self.capabilities = capabilities or Capabilities()
        self.requests: list[GenerateRequest] = []
        self._script, self._repeat, self._played = script, repeat, 0

    def cost(self, usage: Usage) -> Decimal | None:
        return Decimal(0)

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        self.requests.append(request)
        check_request(request, self.capabilities)
        step = self._next_step()
        await asyncio.sleep(0)  # a real call lets other tasks run
        answer: Answer = await maybe_await(step(request)) if callable(step) else step
        if isinstance(answer, BaseException):
            raise answer
        if not isinstance(answer, GenerateResponse):
            message = _message(answer)
            usage = Usage(
                input_tokens=count_tokens(request, self.capabilities),
                output_tokens=len(message.text) // 4 + 1 + 10 * len(message.tool_calls),
                cost=Decimal(0),
                input_images=sum(m.mime_type.startswith("image/") for m in request.media.values()),
            )
            answer = GenerateResponse(message, usage=usage)
        return self._as_an_adapter_would(answer, request)

    async def stream(self, request: GenerateRequest) -> AsyncGenerator[StreamEvent, None]:
        """Yield the answer word by word."""
        response = await self.generate(request)
        for part in response.message.parts:
            if part.type == "text" or part.type == "reasoning":
                for word in re.findall(r"\s*\S+|\s+", part.text):
                    yield TextDelta(text=word) if part.type == "text" else ReasoningDelta(text=word)
                    await asyncio.sleep(0)
        yield ResponseEnd(response)

    async def aclose(self) -> None:
        """There is nothing to close; this lets it stand in for an adapter that has."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _next_step(self) -> Step:
        self._played += 1
        if self._played > len(self._script) and not (self._repeat and self._script):
            raise AssertionError(
                f"{self.id} was asked for answer {self._played}, but its script has "
                f"{len(self._script)}. Add a step, or pass repeat=True."
            )
        return self._script[min(self._played, len(self._script)) - 1]

    def _as_an_adapter_would(
        self, response: GenerateResponse, request: GenerateRequest
    ) -> GenerateResponse:
        """Name the model, give each tool call an id of its own, and set the finish reason for calls."""
        response = replace(response, model=response.model or self.id)
        if not response.message.tool_calls:
            return response
        reason = response.finish_reason
        taken = {"", *(made.id for message in request.messages for made in message.tool_calls)}
        parts = []
        for part in response.message.parts:
            if part.type == "tool_call":
                part = part.model_copy(update={"id": _new_call_id()}) if part.id in taken else part
                taken.add(part.id)
            parts.append(part)
        return replace(
            response,
            message=response.message.model_copy(update={"parts": tuple(parts)}),
            finish_reason="tool_calls" if reason == "stop" else reason,
        )


def _message(answer: str | Message | ToolCallPart | Sequence[ToolCallPart]) -> Message:
    if isinstance(answer, Message):
        return answer
    if isinstance(answer, str | ToolCallPart):
        return Message.assistant(answer)
    return Message.assistant(*answer)


def _new_call_id() -> str:
    return f"call_{os.urandom(8).hex()}"
