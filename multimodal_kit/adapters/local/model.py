"""A chat model that runs on this machine.

`LocalModel` starts a llama.cpp server and talks to it through `OpenAIChat`, so it shares the hosted
adapters' streaming and errors. What it adds is help for small models: `prompt.py` rewrites the
history into a form that their templates can show, and `tools.py` gets tool calls from a model
whose template has no tools.
"""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Self

from multimodal_kit.adapters.local.embedder import LocalEmbedder
from multimodal_kit.adapters.local.ocr import LocalOcr, import_rapidocr
from multimodal_kit.adapters.local.prompt import (
    asset_kinds,
    plain_messages,
    question_and_results,
    with_plain_text,
)
from multimodal_kit.adapters.local.server import LlamaServer
from multimodal_kit.adapters.local.speech import LocalSpeaker, LocalTranscriber
from multimodal_kit.adapters.local.tools import (
    GuidedCall,
    ToolMatcher,
    describe_fields,
    forced_tools,
    with_known_keys,
)
from multimodal_kit.adapters.local.weights import Lazy
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.adapters.pricing import Price
from multimodal_kit.errors import ConfigurationError, UnsupportedMediaError
from multimodal_kit.limits import REQUEST_TIMEOUT
from multimodal_kit.messages import (
    Capabilities,
    GenerateRequest,
    GenerateResponse,
    ModelSettings,
    TextPart,
    TileTokens,
)
from multimodal_kit.messages.deltas import ResponseEnd, StreamEvent, TextDelta
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.adapters.openai_chat import OpenAIChat

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
_TINY = 1_000_000_000  # parameters; a smaller model cannot choose a tool for itself
_ABLE = 3_000_000_000  # from here on, a model is trusted with small print and built-in tools
_IMAGE_TYPES = frozenset({"image/jpeg", "image/png"})
_ONE_TILE = TileTokens(base=140, per_tile=0, max_side=512)
_ANY_PROJECTOR = TileTokens(base=1200, per_tile=0, max_side=1024)


@dataclass(frozen=True)
class _Running:
    server: LlamaServer
    chat: "OpenAIChat"


@dataclass(frozen=True)
class _Captioner:
    id: str
    capabilities: Capabilities
    chat: "OpenAIChat"

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        # A small model rambles, and invents more the longer it goes on.
        brief = ModelSettings(temperature=0, max_output_tokens=60)
        return _tidied(await self.chat.generate(replace(request, settings=brief)), Usage.zero())


class LocalModel:
    """A model on llama.cpp: a GGUF file or folder, or a Hugging Face `OWNER/NAME[:VARIANT]`.

    Nothing is read, downloaded or started until `start`, which the first request calls. `mmproj`
    is a vision model's projector file, where it is not found beside the model.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        mmproj: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        context_tokens: int = 8192,
    ) -> None:
        if context_tokens < 256 or (threads is not None and threads < 1):
            raise ConfigurationError("LocalModel needs context_tokens >= 256 and threads >= 1.")
        self.model = os.fspath(model or DEFAULT_MODEL)
        self.id = f"local:{self.model}"
        self.capabilities = Capabilities(input_types=_IMAGE_TYPES, context_tokens=context_tokens)
        """A guess until `start` has returned."""
        self.ocr = LocalOcr(threads=threads)
        self.transcriber = LocalTranscriber(threads=threads)
        self.speaker = LocalSpeaker(threads=threads)
        self._mmproj = os.fspath(mmproj) if mmproj else None
        self._threads, self._context_tokens = threads, context_tokens
        self._matcher = ToolMatcher(LocalEmbedder(threads=1))
        self._running = Lazy(self._launch)

    @property
    def base_url(self) -> str:
        """The running server's OpenAI-compatible address, which ends in `/v1`."""
        return self._server().base_url

    @property
    def api_key(self) -> str:
        return self._server().api_key

    @property
    def captioner(self) -> "_Captioner | None":
        """The running model itself, if it sees. Captions cost nothing here, so recall makes them."""
        running = self._running.loaded
        if running is None or not self.capabilities.vision:
            return None
        return _Captioner(self.id, self.capabilities, running.chat)

    async def start(self) -> None:
        """Download, load and serve the model, unless it is running. One that died is restarted."""
        await self._started()

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        events = [event async for event in self.stream(request) if isinstance(event, ResponseEnd)]
        return events[-1].response

    async def stream(self, request: GenerateRequest) -> AsyncGenerator[StreamEvent, None]:
        running = await self._started()
        self._check_media(request)
        tiny = running.server.parameters < _TINY
        request, spent = self._with_defaults(request, tiny), Usage.zero()
        if running.server.native_tools:
            request = _for_own_template(request)
        else:
            if request.settings.tool_choice != "none":
                call = GuidedCall(running.chat, request, self._matcher if tiny else None)
                if response := await call.run():
                    yield ResponseEnd(response)
                    return
                spent = call.usage
            request = _without_tools(request, tiny)
        begun = False
        async with aclosing(running.chat.stream(request)) as events:
            async for event in events:
                if isinstance(event, ResponseEnd):
                    yield ResponseEnd(_tidied(event.response, spent))
                elif begun or not isinstance(event, TextDelta):
                    yield event
                elif text := event.text.lstrip():  # SmolVLM starts with a space
                    begun = True
                    yield TextDelta(text=text)

    def cost(self, usage: Usage) -> Decimal:
        return Decimal(0)

    async def aclose(self) -> None:
        """Stop the server. A later request starts it again."""
        if running := self._running.loaded:
            self._running.forget(running)
            await asyncio.to_thread(running.server.stop)
            await running.chat.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"LocalModel({self.model!r})"

    async def _started(self) -> _Running:
        running = await self._running.get()
        if running.server.running:
            return running
        self._running.forget(running)
        return await self._running.get()

    def _server(self) -> LlamaServer:
        if running := self._running.loaded:
            return running.server
        raise ConfigurationError(f"{self.id} is not running. First: await model.start()")

    def _launch(self) -> _Running:
        server = LlamaServer(
            self.model,
            mmproj=self._mmproj,
            threads=self._threads,
            context_tokens=self._context_tokens,
        )
        from multimodal_kit.adapters.openai_chat import OpenAIChat

        if server.weights.one_tile and server.weights.projector:
            # Each of its pictures needs OCR, whose import takes as long as the model's loading.
            with suppress(ConfigurationError):
                import_rapidocr()
        server.wait()
        self.capabilities = _capabilities(server)
        chat = OpenAIChat(
            self.model,
            provider=Preset("local"),
            base_url=server.base_url,
            api_key=server.api_key,
            capabilities=self.capabilities,
            price=Price(),
            max_retries=0,
            stall_timeout=REQUEST_TIMEOUT,  # a CPU can take minutes over a long prompt
        )
        return _Running(server, chat)

    def _check_media(self, request: GenerateRequest) -> None:
        for key, item in request.media.items():
            if item.mime_type not in self.capabilities.input_types:
                raise UnsupportedMediaError(
                    f"{key} is {item.mime_type}, which {self.id} cannot read. Session.prepare "
                    "converts media for it; a GGUF vision model needs its mmproj file."
                )

    def _with_defaults(self, request: GenerateRequest, tiny: bool) -> GenerateRequest:
        settings = request.settings
        if settings.max_output_tokens is None:  # a small model may never stop by itself
            settings = replace(settings, max_output_tokens=self.capabilities.max_output_tokens)
        if settings.temperature is None and tiny:
            settings = replace(settings, temperature=0)
        return replace(request, settings=settings)


def _capabilities(server: LlamaServer) -> Capabilities:
    able, one_tile = server.parameters >= _ABLE, server.weights.one_tile
    return Capabilities(
        input_types=_IMAGE_TYPES if server.vision else frozenset(),
        builtin_tools=able and server.native_tools,
        reads_small_print=able and not one_tile,
        context_tokens=server.context_tokens,
        max_output_tokens=server.context_tokens // (8 if server.parameters < _TINY else 4),
        max_frames=4,
        image_tokens=_ONE_TILE if one_tile else _ANY_PROJECTOR,
    )


def _for_own_template(request: GenerateRequest) -> GenerateRequest:
    """The request for a model whose chat template takes tools.

    llama.cpp takes no tool's name as `tool_choice`, so a forced tool becomes the only one. A model
    that has made the same calls three times running is made to answer.
    """
    request = replace(request, messages=[with_plain_text(m) for m in request.messages])
    if forced := forced_tools(request):
        settings = replace(request.settings, tool_choice="required")
        return replace(request, tools=forced, settings=settings, output_schema=None)
    rounds = []
    for message in reversed(request.messages):
        if message.role == "user":
            break
        if message.tool_calls:
            rounds.append([(call.name, call.arguments) for call in message.tool_calls])
    if rounds and rounds[:3] == [rounds[0]] * 3:
        return replace(request, settings=replace(request.settings, tool_choice="none"))
    return request


def _without_tools(request: GenerateRequest, tiny: bool) -> GenerateRequest:
    """The request for an answer, from a model whose chat template knows nothing of tools."""
    schema, note = request.output_schema, ""
    messages = request.messages
    if tiny and schema is None and messages and messages[-1].role == "tool":
        messages = question_and_results(messages)
        if messages[-1].media:  # it would describe the picture at length
            note = 'Answer in a full sentence that starts with "Here is".'
    if schema is not None:
        schema = with_known_keys(schema, asset_kinds(request.messages, ""))
        note = f"Answer in JSON with: {describe_fields(schema)}."
    return replace(request, messages=plain_messages(messages, note), tools=(), output_schema=schema)


def _tidied(response: GenerateResponse, spent: Usage) -> GenerateResponse:
    """The response without its leading space, and with what choosing a tool `spent` added."""
    parts = list(response.message.parts)
    for index, part in enumerate(parts):
        if isinstance(part, TextPart):
            parts[index] = TextPart(text=part.text.lstrip())
            break
    message = response.message.model_copy(update={"parts": tuple(parts)})
    usage, alone = response.usage + spent, not spent.input_tokens
    return replace(response, message=message, usage=usage, measures_request=alone)
