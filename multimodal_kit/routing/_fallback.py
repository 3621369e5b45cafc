"""One model call, through as many attempts as it takes.

Each attempt builds its request again from the history, so a backup gets media in the form that it
can take. If part of an answer has already reached the caller, the next attempt is asked for the rest.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from multimodal_kit.context.tokens import text_tokens
from multimodal_kit.errors import (
    ContentFilterError,
    ContextOverflowError,
    Deferred,
    MediaRejectedError,
    MultimodalKitError,
    ProviderConnectionError,
    ProviderError,
    ProviderTimeoutError,
    RefusedError,
    UnsupportedMediaError,
)
from multimodal_kit.events import AudioDelta, Degraded, Delta, ResponseEnd, TextDelta
from multimodal_kit.messages import (
    Capabilities,
    Degradation,
    GenerateRequest,
    GenerateResponse,
    Message,
    TextPart,
)
from multimodal_kit.protocols import ModelAdapter, with_price
from multimodal_kit.routing.router import ModalityRouter
from multimodal_kit.sessions import Turn
from multimodal_kit.sessions._calls import end_model_span, is_blocked
from multimodal_kit.usage import Usage

# Without an overlap, a cut between words could not be told from one inside a word.
_ASK = "Your answer was cut off there. Write only the rest of it, starting with these last words:\n"
_SAME = 12  # characters in common that are not chance
_REPEATED = 2 * _SAME


def asking_for_the_rest(request: GenerateRequest, delivered: str) -> GenerateRequest:
    if request.output_schema or not delivered.strip():
        return request
    ask = Message.user(_ASK + _last_words(delivered))
    return replace(request, messages=[*request.messages, Message.assistant(delivered), ask])


def _last_words(text: str) -> str:
    """At least `_REPEATED` characters, from the start of a word if one is near."""
    start = len(text) - _REPEATED
    if start < _REPEATED:
        return text
    space = text.rfind(" ", start - _REPEATED, start)
    return text[start if space < 0 else space + 1 :]


def the_rest(delivered: str, text: str, *, restarted: bool) -> str:
    """What `text` adds to `delivered`, whether the model went on, backed up or began again."""
    if text.startswith(delivered):
        return text[len(delivered) :]
    if restarted or (len(delivered) > _SAME and text.startswith(delivered[:_SAME])):
        raise ProviderConnectionError(
            "The answer broke off, and the second attempt began a different one. Run the turn again.",
            retryable=True,
        )
    overlaps = range(min(len(delivered), len(text), 2000), _SAME - 1, -1)
    return text[next((n for n in overlaps if delivered.endswith(text[:n])), 0) :]


def with_text(response: GenerateResponse, text: str) -> GenerateResponse:
    """The response, with all that the user was given as its text."""
    others = [part for part in response.message.parts if part.type != "text"]
    reasoning = [part for part in others if part.type == "reasoning"]
    shift = len(text) - len(response.message.text)  # the response's own text is the end of it
    citations = tuple(c.shifted(shift) for c in response.message.citations if c.start + shift >= 0)
    parts = (
        *reasoning,
        TextPart(text=text, citations=citations or None),
        *(part for part in others if part.type != "reasoning"),
    )
    return replace(response, message=response.message.model_copy(update={"parts": parts}))


_MAX_ADJUSTMENTS = 3
Prepare = Callable[[ModelAdapter, Capabilities | None], Awaitable[GenerateRequest]]


@dataclass(frozen=True)
class _Attempt:
    model: ModelAdapter
    streamed: bool
    as_text: bool = False
    adjustments: int = 0
    withholds: bool = False


class FallbackChain:
    """Iterate `events()`; then `request` and `response` are those of the attempt that worked."""

    model: ModelAdapter
    request: GenerateRequest
    response: GenerateResponse

    def __init__(
        self,
        router: ModalityRouter,
        models: Sequence[ModelAdapter],
        turn: Turn,
        prepare: Prepare,
        streamed: bool,
    ) -> None:
        self._router, self._turn, self._prepare, self._streamed = router, turn, prepare, streamed
        self._first = models[0]
        self._backups = sorted(models, key=router.in_cooldown)
        self._pieces: list[str] = []
        self._has_spoken = False
        self._sent: GenerateRequest | None = None
        self._outage: ProviderError | None = None

    @property
    def delivered(self) -> str:
        """The text that has reached the caller."""
        return "".join(self._pieces)

    @property
    def has_response(self) -> bool:
        return hasattr(self, "response")

    async def events(self) -> AsyncGenerator[Delta | Degraded, None]:
        attempt = _Attempt(self._backups.pop(0), self._streamed)
        if attempt.model is not self._first:
            yield self._fall_back(attempt, f"{self._first.id} is resting after a failure")
        while True:
            self._sent = None
            calling = self._call(attempt)
            try:
                async for event in calling:
                    yield event
                return
            except (
                ProviderError,
                UnsupportedMediaError,
                ContextOverflowError,
                RefusedError,
            ) as error:
                following = await self._after(attempt, error)
                if following is None:
                    if self._outage and not isinstance(error, ProviderError | RefusedError):
                        raise self._outage from error  # no backup could stand in; it may pass
                    raise
                reason = f"{attempt.model.id} failed: {error}"
            finally:
                await calling.aclose()
            attempt = following
            yield self._fall_back(attempt, reason)

    async def _call(self, attempt: _Attempt) -> AsyncGenerator[Delta | Degraded, None]:
        model = self.model = attempt.model
        blind = replace(model.capabilities, input_types=frozenset()) if attempt.as_text else None
        request = self.request = await self._prepare(model, blind)
        for degradation in request.degradations:
            yield Degraded(degradation=degradation)
        begun, self._sent = self.delivered, request
        with self._turn.model_span(model.id, request) as span:
            try:
                if attempt.streamed and not begun:
                    stream, response = model.stream(request), None
                    try:
                        async for event in stream:
                            if isinstance(event, ResponseEnd):
                                response = event.response
                                continue
                            self._note(event)
                            yield event
                    finally:
                        if close := getattr(stream, "aclose", None):
                            await close()
                    if response is None:
                        raise ProviderConnectionError(
                            f"The stream of {model.id} ended with no response."
                        )
                else:
                    response = await model.generate(asking_for_the_rest(request, begun))
            except Deferred:  # the answer will come from a provider's batch
                span.attributes["finish_reason"] = "deferred"
                span.end()
                raise
            except BaseException as error:
                self._charge_unfinished(error, self.delivered[len(begun) :])
                raise
            self.response = (
                response if response.model == model.id else replace(response, model=model.id)
            )
            end_model_span(span, response)
        if request.recalled and not self._pieces and is_blocked(response):
            del self.response  # it may be what was recalled, and not the user's message
            self._turn.charge(response.usage)
            raise ContentFilterError(f"Moderation blocked the request. {response.message.text}")
        for degradation in response.degradations:
            yield Degraded(degradation=degradation)
        if self._streamed and (begun or not attempt.streamed) and (rest := self._rest(begun)):
            self._pieces.append(rest)
            yield TextDelta(text=rest)

    def _note(self, event: Delta) -> None:
        if isinstance(event, TextDelta):
            self._pieces.append(event.text)
        elif isinstance(event, AudioDelta):
            self._has_spoken = True

    def _rest(self, begun: str) -> str:
        text = self.response.message.text
        if not begun:
            return text
        try:
            rest = the_rest(begun, text, restarted=self.request.output_schema is not None)
        except ProviderError:
            self._turn.charge(self.response.usage)
            del self.response
            raise
        self.response = with_text(self.response, begun + rest)
        return rest

    def _charge_unfinished(self, error: BaseException, text: str) -> None:
        """A call that was abandoned, or broke off while answering, is billed but never says so."""
        abandoned = not isinstance(error, Exception) or isinstance(error, ProviderTimeoutError)
        if (text or abandoned) and not (isinstance(error, MultimodalKitError) and error.usage):
            used = Usage(
                input_tokens=self.request.estimated_tokens,
                output_tokens=text_tokens(text) if text else 0,
                estimated_calls=1,
            )
            self._turn.charge(with_price(self.model, used))

    async def _after(self, attempt: _Attempt, error: MultimodalKitError) -> _Attempt | None:
        """What to try next, if anything."""
        model = attempt.model
        if isinstance(error, RefusedError) or (
            self._sent and isinstance(error, ContentFilterError)
        ):
            return await self._after_refusal(attempt, error)
        if self._sent and isinstance(error, ProviderError):
            adjusted = await self._turn.report_failure(model.id, error)
            if self._has_spoken:
                return None
            if retry := self._same_model_again(attempt, error, adjusted):
                return retry
            if error.is_outage:
                self._router.start_cooldown(model, error.retry_after)
                self._outage = error
            elif not isinstance(error, MediaRejectedError | ContextOverflowError):
                return None
        return _Attempt(self._backups.pop(0), self._streamed) if self._backups else None

    async def _after_refusal(
        self, attempt: _Attempt, error: ContentFilterError | RefusedError
    ) -> _Attempt | None:
        """No backup is asked for what moderation has refused."""
        if self._pieces or self._has_spoken:  # the request was accepted, and the answer was not
            if error.usage:
                self._turn.charge(error.usage)
            return None
        if not await self._turn.report_failure(attempt.model.id, error):
            return None
        return replace(attempt, withholds=True)

    def _same_model_again(
        self, attempt: _Attempt, error: ProviderError, adjusted: bool
    ) -> _Attempt | None:
        if isinstance(error, ProviderTimeoutError) and attempt.streamed:
            return replace(attempt, streamed=False)
        if isinstance(error, MediaRejectedError) and self._refused_this_turn(attempt.model):
            readers = self._router.ocr_for(attempt.model) or self._router.transcriber_for(
                attempt.model
            )
            return (
                replace(attempt, as_text=True)
                if readers and not attempt.as_text and not self._backups
                else None
            )
        if adjusted and attempt.adjustments < _MAX_ADJUSTMENTS:
            return replace(attempt, adjustments=attempt.adjustments + 1)
        return None

    def _refused_this_turn(self, model: ModelAdapter) -> bool:
        """Whether the blame fell on media that the next request would have to carry again."""
        history = self._turn.history
        refused = history.refused.get(model.id, ())
        return any(
            ref.key in refused for row in history.rows[history.turn_start :] for ref in row.refs
        )

    def _fall_back(self, attempt: _Attempt, reason: str) -> Degraded:
        how = " with media as text" if attempt.as_text else ""
        how += " without streaming" if self._streamed and not attempt.streamed else ""
        how += " without what was recalled or never answered" if attempt.withholds else ""
        reason = f"{reason.rstrip('.')}. Trying {attempt.model.id}{how}."
        self._turn.span.child("fallback", "route", chosen=attempt.model.id, reason=reason).end()
        return Degraded(
            degradation=Degradation(kind="fallback", reason=reason, model=attempt.model.id)
        )
