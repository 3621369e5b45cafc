"""The I/O of every hosted chat model: sending, retrying, mending and counting the cost.

`generate` and `stream` run the same loop, `_ChatCall.events`. Each pass through it encodes the
request afresh, because a rejection may have taught it to write the request differently. An
answer that the provider pauses goes round the same loop again, and so does one from a batch.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, ClassVar, Unpack
from urllib.parse import urlsplit

from multimodal_kit.adapters.catalog import look_up
from multimodal_kit.adapters.chat.adjustments import (
    Adjustment,
    Traits,
    Workaround,
    has_memories,
    remember,
    remembered,
)
from multimodal_kit.adapters.chat.decoder import LARGE, Decoder, ResponseDraft
from multimodal_kit.adapters.chat.encoder import Encoder, EncodingTarget, Pause
from multimodal_kit.adapters.chat.text_filter import TextFilter
from multimodal_kit.adapters.hosted import FileHostAdapter, HostedOptions
from multimodal_kit.errors import (
    ConfigurationError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
)
from multimodal_kit.messages import (
    Attachment,
    Capabilities,
    Degradation,
    GenerateRequest,
    GenerateResponse,
    Message,
)
from multimodal_kit.messages.deltas import (
    Delta,
    ReasoningDelta,
    ResponseEnd,
    StreamEvent,
    TextDelta,
)
from multimodal_kit.net import retrying
from multimodal_kit.net.calls import Call, Response, RetryAttempt
from multimodal_kit.net.failures import provider_request_id
from multimodal_kit.net.service import HttpAttempt
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.adapters.chat.provider_tools import RunSpans
    from multimodal_kit.adapters.chat.uploads import Uploads

Exchange = Callable[[Call], Awaitable[Response]]
"""Gets the whole response to a call in some other way than by sending it."""

_MAX_MENDS = 5
_MAX_PAUSES = 10
_SLOW_MODEL = 128_000 / 3600  # tokens a second: the rate by which Anthropic's SDK judges a call
_SMALLEST_CONTEXT, _MOST_CHARACTERS_PER_TOKEN = 1024, 6
_OTHER_API = Workaround("other_api")


class ChatAdapter(FileHostAdapter):
    """A chat model. A subclass names its API's codec.

    `capabilities` replaces what is known of the model. `upload=True` sends all media that it can
    through the provider's Files API, and not only what is too big. `cache=False` stops asking
    for prompt caching, and `cite=False` for citations of documents, where they must be asked for.
    """

    api: ClassVar[str]
    encoder: ClassVar[type[Encoder]]
    decoder: ClassVar[type[Decoder]]
    runs_tools: ClassVar[bool] = True
    """Whether the API has tools that the provider runs."""

    def __init__(
        self,
        model: str,
        *,
        capabilities: Capabilities | None = None,
        upload: bool = False,
        cache: bool = True,
        cite: bool = True,
        **options: Unpack[HostedOptions],
    ) -> None:
        super().__init__(model, **options)
        self.upload, self.cache, self.cite = upload, cache, cite
        known, self._profile = look_up(self.preset.name, model)
        self.capabilities = capabilities or self._through_this_api(known)
        self._address = f"{model}@{urlsplit(self.endpoint.base_url).hostname}"

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        """The whole answer. One that could outlast `timeout` is streamed underneath."""
        return await _ChatCall(self, request, live=False).whole()

    async def generate_in_batch(
        self, request: GenerateRequest, exchange: Exchange
    ) -> GenerateResponse:
        """`generate` at the batch price, with each response taken from `exchange` and no retries."""
        return await _ChatCall(self, request, live=False, exchange=exchange).whole()

    def stream(self, request: GenerateRequest) -> AsyncGenerator[StreamEvent, None]:
        """Yield deltas and then one `ResponseEnd`. Nothing is retried after the first delta."""
        return _ChatCall(self, request, live=True).events()

    def encoding_target(self, api: str) -> EncodingTarget:
        """What an encoder must know of this model, when it is reached through `api`."""
        preset = self.preset
        if api != self.api == "openai-responses":  # where every request says so
            preset = replace(preset, body={"store": False, **preset.body})
        # Only the same model, at the same host and through the same API, takes its signatures back.
        provider_id = f"{api}:{self._address}"
        return EncodingTarget(
            api,
            self.model,
            provider_id,
            preset,
            self.capabilities,
            self._profile,
            self.cache,
            self.cite,
            self.extra_headers,
        )

    def other_api(self, request: GenerateRequest) -> "type[ChatAdapter] | None":
        """The class for another API of the provider, if it has one that can carry this request."""
        return None

    def needs_other_api(self, request: GenerateRequest) -> bool:
        """Whether the request has a provider's tool that only the other API offers."""
        return False

    def cost(self, usage: Usage, *, in_batch: bool = False) -> Decimal | None:
        """US dollars, or `None` when the price is unknown. A batch halves the price of tokens."""
        if (cost := super().cost(usage)) is not None and in_batch:
            cost /= 2
        if cost is None or not (usage.web_searches or usage.sandboxes):
            return cost
        from multimodal_kit.adapters.pricing import tools_cost

        added = tools_cost(usage, self._price, self._profile)
        return None if added is None else cost + added

    def carries(self, mime_type: str) -> bool:
        """Whether the API has a way to send this type."""
        return True

    def _through_this_api(self, known: Capabilities) -> Capabilities:
        """The model's capabilities, less what this provider and this API cannot carry."""
        fields = dict(self.preset.capabilities)
        types = known.input_types & fields.get("input_types", known.input_types)
        fields["input_types"] = frozenset(filter(self.carries, types))
        offered = self.preset.provider_tools if self.runs_tools else ()
        fields["provider_tools"] = tuple(name for name in known.provider_tools if name in offered)
        if not self.preset.files:
            fields["max_upload_bytes"] = 0
        return replace(known, **fields)


class _ChatCall:
    """One call of `generate` or, if `live`, of `stream`, through all its attempts."""

    response: GenerateResponse

    def __init__(
        self,
        adapter: ChatAdapter,
        request: GenerateRequest,
        *,
        live: bool,
        exchange: Exchange | None = None,
    ) -> None:
        self._adapter, self._request, self._live = adapter, request, live
        self._exchange = exchange
        self._uploads: Uploads | None = None
        self._remembered = remembered(self._memory_key, self._traits) if has_memories() else []
        self._mends: list[Adjustment] = []
        self._conditions: list[Traits] = []
        """For each mend, what a later request must have in common with this one to get it too."""
        self._abandoned: list[Adjustment] = []
        self._reminded = self._delivered = False
        self._wasted: Usage | None = None
        """What the earlier attempts have used, those that failed and those that were paused."""
        self._unseen_characters = 0
        """How much the present attempt has written that was not passed on."""
        self._pause: Pause | None = None
        self._pauses = 0
        self._paused_draft: ResponseDraft | None = None
        self._spans: RunSpans | None = None

    async def whole(self) -> GenerateResponse:
        async for _ in self.events():
            pass
        return self.response

    async def events(self) -> AsyncGenerator[StreamEvent, None]:
        adapter, service = self._adapter, self._adapter.service
        if self._request.media or self._request.provider_tools:
            await self._prepare()
        # A caller who waits for the whole answer has `timeout` as their patience.
        patience = None if self._live else service.timeout
        async for retry in retrying(0 if self._exchange else service.max_retries):
            with retry:
                encoder, decoder = self._codec()
                streamed = self._should_stream(encoder)
                call, text_filter = encoder.call(stream=streamed), TextFilter(encoder.local_stop)
                if streamed and adapter.preset.messages_route == "bedrock":
                    from multimodal_kit.adapters.clouds import AwsEventParser

                    decoder.parser = AwsEventParser(service.max_event_bytes)
                # An answer that may have to be asked for again is not passed on as it comes.
                passing_on = self._live and streamed and not encoder.choice_in_words
                try:
                    if self._exchange:
                        await decoder.read(whole := await self._exchange(call))
                        await self._finish(encoder, decoder, whole.headers)
                    else:
                        async with service.open(
                            call, streamed=streamed, stall_timeout=patience
                        ) as http:
                            while passing_on and not decoder.ended:
                                for delta in text_filter.apply(await _next_deltas(http, decoder)):
                                    self._delivered = True
                                    yield delta
                                if decoder.draft.runs:
                                    self._trace_runs(decoder.draft)
                            await self._read_to_end(http, decoder, streamed=streamed)
                        await self._finish(encoder, decoder, http.headers)
                except ProviderError as error:
                    if not await self._recover(error, retry, encoder, decoder, call):
                        raise
                    retry.repeat_now()
                    continue
                for delta in text_filter.flush() if passing_on else ():
                    yield delta
                if self._pause:  # none of the next piece is delivered, so it can be retried
                    self._delivered, self._unseen_characters = False, 0
                if self._pause or self._must_ask_again(encoder.choice_in_words):
                    retry.repeat_now()
        if self._spans:
            self._spans.end()
        if self._live:
            for delta in () if passing_on else _as_deltas(self.response.message):
                yield delta
            yield ResponseEnd(self.response)

    async def _prepare(self) -> None:
        """Check the provider's tools, and upload what the request is to name."""
        adapter, request = self._adapter, self._request
        if request.provider_tools:
            from multimodal_kit.messages.provider_tools import check_offered

            check_offered(adapter.id, adapter.capabilities, request.provider_tools)
        for_code = request.sandbox_files and adapter.uploads_for_code
        if for_code or (request.media and adapter.has_files_api):
            from multimodal_kit.adapters.chat.uploads import Uploads

            self._uploads = Uploads(adapter, request)
            await self._uploads.prepare()

    async def _recover(
        self,
        error: ProviderError,
        retry: RetryAttempt,
        encoder: Encoder,
        decoder: Decoder,
        call: Call,
    ) -> bool:
        """Account for a failed attempt, and say whether its cause has been removed."""
        await self._count_failed(error, decoder)
        if self._spans:
            self._spans.end(error)
        # What timed out may still be running, and would most likely time out again.
        too_slow = isinstance(error, ProviderTimeoutError) and error.sent
        if self._delivered or (too_slow and not self._live):
            retry.commit()
            return False
        return await self._mend(error, encoder, call)

    @property
    def _memory_key(self) -> str:
        return f"{self._adapter.account} {self._adapter.api} {self._adapter.model}"

    @property
    def _traits(self) -> Traits:
        settings = self._request.settings
        options = (name for fields in settings.provider_options.values() for name in fields)
        reasons = settings.reasoning_effort not in (None, "none") or any(
            name.startswith(("thinking", "reasoning")) for name in options
        )
        return frozenset(["tools"] * bool(self._request.tools) + ["reasoning"] * reasons)

    def _codec(self) -> tuple[Encoder, Decoder]:
        """The encoder and the decoder for the next attempt."""
        adapter, request = self._adapter, self._request
        adjustments = self._remembered + self._mends
        needed = adapter.needs_other_api(request)
        other = adapter.other_api(request) if needed or _OTHER_API in adjustments else None
        if needed and other is None:
            raise ConfigurationError(
                f"The provider's tools need the Responses API, which cannot carry this request to "
                f"{adapter.id}. Name the model as {adapter.preset.name}-responses:{adapter.model}."
            )
        kind, files = other or type(adapter), self._uploads.files if self._uploads else {}
        encoder = kind.encoder(
            adapter.encoding_target(kind.api), request, files, adjustments, self._pause
        )
        if other and not needed:
            encoder.changes.append(f"The call used {other.api}, because {adapter.api} refused it.")
        decoder = kind.decoder(adapter.service)
        decoder.documents = encoder.documents
        if earlier := self._paused_draft:  # a run may begin before a pause and end after it
            decoder.draft.runs, decoder.draft.inputs = dict(earlier.runs), dict(earlier.inputs)
        return encoder, decoder

    def _should_stream(self, encoder: Encoder) -> bool:
        """A long answer is streamed for any caller, since gateways drop a silent connection."""
        adapter = self._adapter
        # Bedrock waits an hour for a whole answer, and its streams need an extra.
        if self._exchange or (adapter.preset.messages_route == "bedrock" and not self._live):
            return False
        cap = encoder.settings.max_output_tokens or adapter.capabilities.max_output_tokens
        wanted = self._live or cap / _SLOW_MODEL > adapter.service.timeout
        if wanted and encoder.works_around("no_streaming"):
            encoder.changes.append("The provider refused to stream, so the answer came whole.")
            return False
        if not wanted and encoder.works_around("only_streaming"):
            encoder.changes.append("The answer was streamed underneath, as the provider insists.")
            return True
        return wanted

    async def _read_to_end(self, http: HttpAttempt, decoder: Decoder, *, streamed: bool) -> None:
        if not streamed:
            await decoder.read(await http.whole())
            return
        while not decoder.ended:
            for delta in await _next_deltas(http, decoder):
                self._unseen_characters += len(getattr(delta, "text", ""))
            if decoder.draft.runs:
                self._trace_runs(decoder.draft)
        await http.drain()

    async def _finish(self, encoder: Encoder, decoder: Decoder, headers: Mapping[str, str]) -> None:
        adapter, request, draft = self._adapter, self._request, decoder.draft
        draft.filter_text(encoder.local_stop)
        if draft.runs or draft.remote_files:
            from multimodal_kit.adapters.chat.provider_tools import fetch_files

            self._trace_runs(draft)
            await fetch_files(adapter.service, adapter, draft)
        (message, media, reason), usage = await decoder.finish(request, encoder.target.provider_id)
        if request.media or media:
            ran_code = any(run.name == "code_execution" for run in draft.runs.values())
            drawn = {} if ran_code else media  # a plot is not billed as a picture
            counts = _media_counts("input", request.media) | _media_counts("output", drawn)
            counts["output_images"] += usage.output_images if ran_code else 0
            usage = usage.model_copy(update=counts)
        usage = await self._priced(usage)
        used_image_tool = usage.output_images and encoder.target.api == "openai-responses"
        if used_image_tool and not adapter.has_own_price:
            usage = usage.model_copy(update={"cost": None})  # an unnamed model drew them
        degradations = [
            *(Degradation(kind="adjusted", reason=r, model=adapter.id) for r in encoder.changes),
            *(Degradation(kind="omitted", reason=r, model=adapter.id) for r in draft.losses),
        ]
        if adapter.preset.cuts_prompts and (cut := _prompt_was_cut(request, usage.input_tokens)):
            degradations.append(Degradation(kind="trimmed", reason=cut, model=adapter.id))
        response = GenerateResponse(
            message,
            media,
            reason,
            usage + self._wasted if self._wasted else usage,
            adapter.id,
            provider_request_id(headers),
            provider_response_id=draft.response_id,
            degradations=tuple(degradations),
            measures_request=not (self._wasted or draft.runs),
        )
        if draft.runs or self._pause or draft.pause_token is not None:
            response = self._with_earlier_pieces(response, draft)
        self.response = response
        if self._mends:
            remember(self._memory_key, zip(self._mends, self._conditions, strict=True))

    def _with_earlier_pieces(
        self, response: GenerateResponse, draft: ResponseDraft
    ) -> GenerateResponse:
        """The answer so far. `_pause` is left set if it is to be continued."""
        from multimodal_kit.adapters.chat.provider_tools import joined, settled

        response = joined(self.response, response) if self._pause else response
        self._pause, affords = None, self._request.within_limits
        if draft.pause_token is None or draft.cut_at_stop:
            return settled(response, self._request)
        if self._pauses < _MAX_PAUSES and (affords is None or affords(response.usage)):
            self._pause, self._paused_draft = Pause(response.message, draft.pause_token), draft
            self._pauses, self._wasted = self._pauses + 1, response.usage
            return response
        why = "the turn's limit is reached" if self._pauses < _MAX_PAUSES else "it kept pausing"
        reason = f"The provider paused its answer, which was not continued: {why}."
        unfinished = Degradation(kind="omitted", reason=reason, model=response.model)
        response = replace(response, degradations=(*response.degradations, unfinished))
        return settled(response, self._request)

    async def _priced(self, usage: Usage) -> Usage:
        usage = await self._adapter.priced(usage)
        if self._exchange is None:
            return usage
        return usage.model_copy(update={"cost": self._adapter.cost(usage, in_batch=True)})

    def _trace_runs(self, draft: ResponseDraft) -> None:
        from multimodal_kit.adapters.chat.provider_tools import RunSpans

        self._spans = self._spans or RunSpans(self._adapter.id)
        self._spans.follow(draft)

    async def _mend(self, error: ProviderError, encoder: Encoder, call: Call) -> bool:
        """Remove the cause of an error if that can be done, and say whether it was."""
        if self._uploads and await self._uploads.replace_missing(error):
            return True
        if error.retryable or len(self._mends) + len(self._abandoned) >= _MAX_MENDS:
            return False
        if self._mends[-1:] == [_OTHER_API] and error.status in (404, 405, 501):
            self._abandoned.append(self._mends.pop())  # a proxy may serve only one of the two
            self._conditions.pop()
            return True
        from multimodal_kit.adapters.chat.rejections import adjustment_for, conditions_for

        tried = self._remembered + self._mends + self._abandoned
        adapter, request = self._adapter, self._request
        if adapter.other_api(request) is None or adapter.needs_other_api(request):
            tried.append(_OTHER_API)
        if adjustment := adjustment_for(error, encoder, call.json, tried):
            self._mends.append(adjustment)
            self._conditions.append(conditions_for(adjustment, error, self._traits))
        return adjustment is not None

    def _must_ask_again(self, choice: str | None) -> bool:
        """Check a tool choice that was only asked for in words. The model gets one reminder."""
        if choice is None or self.response.finish_reason not in ("stop", "tool_calls"):
            return False
        response, request = self.response, self._request
        called = {call.name for call in response.message.tool_calls}
        if {"none": not called, "required": bool(called)}.get(choice, called == {choice}):
            return False
        if self._reminded:
            error = ProviderError(
                f"{response.model} refuses tool_choice={choice!r}, and did not follow it when "
                "asked twice in words. Say more in the prompt, or use another model."
            )
            error.usage = response.usage
            raise error
        self._reminded, self._wasted, self._unseen_characters = True, response.usage, 0
        said = Message.assistant(response.message.text)
        reminder = Message.user("That is not what is needed yet.")
        self._request = replace(request, messages=[*request.messages, said, reminder])
        return True

    async def _count_failed(self, error: ProviderError, decoder: Decoder) -> None:
        """Add what a failed attempt used to the error, and to the usage of any later answer.

        An attempt that timed out or broke off is billed but may never say for how much, so it is
        estimated. The caller does that for a stream's only attempt, as it knows what it was given.
        """
        usage = decoder.credible_usage()
        characters, self._unseen_characters = self._unseen_characters, 0
        cut_off = isinstance(error, ProviderConnectionError) and error.sent
        ran = characters or self._delivered or isinstance(error, ProviderTimeoutError)
        sent = usage.input_tokens or self._request.estimated_tokens
        if cut_off and ran and sent and (self._wasted or not self._delivered):
            written = max(usage.output_tokens or 0, characters // 4)
            estimate = {"input_tokens": sent, "output_tokens": written, "estimated_calls": 1}
            usage = usage.model_copy(update=estimate)
        if usage.input_tokens is not None:
            usage = await self._priced(usage)
            self._wasted = usage + self._wasted if self._wasted else usage
        error.usage = self._wasted


async def _next_deltas(http: HttpAttempt, decoder: Decoder) -> Iterable[Delta]:
    chunk = await http.read()
    small = len(chunk) + decoder.parser.held < LARGE
    return decoder.feed(chunk) if small else await decoder.feed_large(chunk)


def _prompt_was_cut(request: GenerateRequest, read: int | None) -> str | None:
    """What to tell the caller, if the server read fewer tokens than the text alone must have."""
    characters = sum(len(message.text) for message in request.messages)
    if not read or characters <= max(read, _SMALLEST_CONTEXT) * _MOST_CHARACTERS_PER_TOKEN:
        return None
    return (
        f"The server read only {read:,} tokens of a request of {characters:,} characters, so it "
        "seems to have cut the rest. Start it with a longer context, or give the adapter's "
        "capabilities the context_tokens that it has."
    )


def _as_deltas(message: Message) -> Iterator[Delta]:
    steps = ResponseDraft()
    for part in message.parts:
        if part.type == "reasoning" and part.text:
            yield ReasoningDelta(text=part.text)
        elif part.type == "text" and part.text:
            yield TextDelta(text=part.text)
        elif part.type == "provider_tool":
            yield from steps.step(part.id, part, {})


def _media_counts(side: str, media: Mapping[str, Attachment]) -> dict[str, float]:
    sounds = [item for item in media.values() if item.mime_type.startswith("audio/")]
    return {
        f"{side}_images": sum(item.mime_type.startswith("image/") for item in media.values()),
        f"{side}_audio_seconds": float(sum(item.duration or 0 for item in sounds)),
    }
