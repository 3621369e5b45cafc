"""`Agent.map(batch=True)`: the same rows, through a provider's batch API.

Each input is still an ordinary turn, so tools, typed output and hooks work as they always do. Only
the model differs. Its stand-in queues the request and raises `Deferred`, which pauses the turn.
When every turn has paused or ended, the queue is submitted, and once the results are there the
paused turns are run again. They go on from their stored history, and this time the stand-in has
the answer. A tool round or an invalid answer simply puts a turn in the next batch.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, replace
from decimal import Decimal
from hashlib import sha256
from typing import Any

from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.adapters.batches import Batches, Result, batches_of
from multimodal_kit.agent._batch import KEY, MapJob, MapOptions, Row, progress_bar
from multimodal_kit.agent._batch_ledger import BatchLedger, RequestQueue
from multimodal_kit.agent._parts import Prompt
from multimodal_kit.agent._run import AgentConfig
from multimodal_kit.assets import Media
from multimodal_kit.errors import (
    ConfigurationError,
    Deferred,
    LimitError,
    MultimodalKitError,
    ProviderError,
)
from multimodal_kit.events import Reply, StreamEvent
from multimodal_kit.messages import GenerateRequest, GenerateResponse
from multimodal_kit.messages.provider_tools import lacking
from multimodal_kit.net import Call, Response
from multimodal_kit.routing import ModalityRouter
from multimodal_kit.sessions import Session, Store
from multimodal_kit.usage import Usage

_ASSUMED_OUTPUT = 1000  # tokens, in the estimate for a request with no max_output_tokens
_MAX_SUBMISSIONS = 15  # of one request, with all its mends, retries and continuations
_MAX_SHRINKS = 3  # how often a turn may answer an error with a smaller request


@dataclass
class _Input:
    """An input whose turn is being run."""

    session: Session | None = None
    waits_for: str | None = None
    """The id of the request at which its turn paused."""


_current: ContextVar[_Input] = ContextVar("batch_input")


class _StandIn:
    """The job's model, as its turns see it."""

    def __init__(
        self, client: Batches, generate: Callable[[GenerateRequest], Awaitable[GenerateResponse]]
    ) -> None:
        self._adapter, self._generate = client.adapter, generate
        self.id, self.capabilities = self._adapter.id, self._adapter.capabilities

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        return await self._generate(request)

    def stream(self, request: GenerateRequest) -> AsyncIterator[StreamEvent]:
        raise ConfigurationError("A batch cannot stream.")

    def cost(self, usage: Usage) -> Decimal | None:
        return self._adapter.cost(usage, in_batch=True)


class ProviderBatchJob(MapJob):
    _ledger: BatchLedger
    _queue: RequestQueue

    def __init__(
        self,
        config: AgentConfig,
        store: Store | None,
        run_under: Callable[[AgentConfig], Callable[..., Awaitable[Reply[Any]]]],
        prompt: Prompt,
        options: MapOptions,
    ) -> None:
        router = config.router
        able = [m for m in router.models if not lacking(m.capabilities, config.provider_tools)]
        self._client = batches_of((able or router.models)[0])
        self._model = _StandIn(self._client, self._generate)
        alone = ModalityRouter(
            self._model,
            transcriber=router.transcriber,
            ocr=router.ocr,
            speaker=router.speaker,
            parallel=router.parallel,
        )
        super().__init__(
            config, store, lambda c: run_under(replace(c, router=alone)), prompt, options
        )
        if options.get("batch") not in (True, "cancel"):
            raise ConfigurationError('batch is True, False or "cancel".')
        if self._store is None or self._store.backend.in_memory:
            raise ConfigurationError(
                "A batch may take a day, and must not be lost with this process. Give map a lasting "
                'store, such as store=Store("./job").'
            )
        self._cancelling = options.get("batch") == "cancel"
        self._progress: dict[str, int] = {}
        """By `_name` of a session, its `_place` when its turn last ran."""
        self._paused_in: dict[int, Session | None] = {}
        """By an input's index, the session in which its turn has paused."""
        self._errors = defaultdict[str, list[ProviderError]](list)
        """By request id, those that its adapter has raised."""

    async def _rows(self, inputs: Iterable[object], total: int | None) -> dict[int, Row]:
        self._ledger = ledger = BatchLedger(self._batch_records(), self._client)
        await ledger.open(forget_unknown=self._cancelling)
        if self._cancelling:
            await ledger.cancel()
        waiting, done = dict(enumerate(inputs)), dict[int, Row]()
        async with progress_bar(self._options.get("progress"), len(waiting)) as advance:
            while waiting:
                with closing(RequestQueue(self._client)) as self._queue:
                    paused = await self._run_turns(waiting, done, advance)
                    if refusal := self._over_the_ceiling():
                        self._misuse = refusal  # which is raised if no input has succeeded
                        paused = self._refuse_queued(paused, done, refusal)
                    elif self._queue.requests:
                        await ledger.submit(self._queue)
                await ledger.wait_for(paused.values())
                waiting = {index: waiting[index] for index in sorted(paused)}
        await ledger.close(self._is_used)
        return done

    async def _run_turns(
        self, inputs: dict[int, object], rows: dict[int, Row], advance: Callable[[], object]
    ) -> dict[int, str]:
        """Run each input as far as it can go. Returns the requests at which some paused."""
        paused, remaining = dict[int, str](), iter(inputs.items())

        async def work() -> None:
            for index, item in remaining:
                token = _current.set(current := _Input(self._paused_in.pop(index, None)))
                try:
                    rows[index] = await self._row(item)
                finally:
                    _current.reset(token)
                if current.waits_for:
                    paused[index], self._paused_in[index] = current.waits_for, current.session
                else:
                    advance()

        await gather_or_cancel(work() for _ in range(self._workers))
        return paused

    async def _answer(self, own: Sequence[str | Media]) -> Reply[Any]:
        """A paused input goes on in its session, and is not looked up again.

        Its file may have changed during the wait, or the instructions may tell the time. It would
        then count as a new input after every batch, and be submitted without end.
        """
        if session := _current.get().session:
            return await self._answer_in(session, own, await session.has_finished(KEY))
        if any(isinstance(item, Media) and item.this_turn_only for item in (*self._prompt, *own)):
            raise ConfigurationError(
                "Media with this_turn_only cannot go in a batch, which the provider keeps for up to "
                "a day. Leave out this_turn_only or batch=True."
            )
        return await super()._answer(own)

    async def _answer_in(
        self, session: Session, own: Sequence[str | Media], is_stored: bool
    ) -> Reply[Any]:
        """The reply has the usage of the whole turn, and not only of its part since the pause."""
        if not is_stored:
            self._check_not_stopped()
        _current.get().session = session
        try:
            reply = await self._run_turn(
                [*self._prompt, *own],
                session=session,
                idempotency_key=KEY,
                deps=self._options.get("deps"),
                also_spent=[await session.usage()],
            )
        except MultimodalKitError as error:
            error.usage = await self._note_progress(session)
            raise
        return replace(reply, usage=await self._note_progress(session))

    async def _note_progress(self, session: Session) -> Usage:
        usage = await session.usage()
        self._progress[_name(session)] = await _place(session)
        self._counted[session.id] = usage.cost or Decimal(0)
        return usage

    # The stand-in's side.

    async def _generate(self, request: GenerateRequest) -> GenerateResponse:
        """Play the adapter what has come back for this call so far, and queue what it sends next.

        So the adapter mends a rejected request, and continues a paused answer, as it always does.
        """
        current = _current.get()
        assert current.session is not None
        # A call is known by its place in the conversation, which is the same in any process.
        id = f"{_name(current.session)}-{await _place(current.session)}"
        results, retries = self._ledger.results[id], self._client.adapter.service.max_retries
        if len(self._errors[id]) > max(_MAX_SHRINKS, retries):
            raise self._errors[id][-1]
        unplayed = _worth_playing(results, retries)

        async def exchange(call: Call) -> Response:
            if isinstance(result := next(unplayed, None), Response):
                return result
            if result is not None:
                raise result
            if self._cancelling or len(results) >= _MAX_SUBMISSIONS:
                why = "the job was cancelled" if self._cancelling else "it kept failing"
                raise ProviderError(f"{self._model.id} has not answered: {why}.")
            if id not in self._ledger.in_flight and id not in self._queue.requests:
                self._queue.add(id, call, await self._estimate(request))
            current.waits_for = id
            raise Deferred(id)

        while True:
            try:
                return await self._client.adapter.generate_in_batch(request, exchange)
            except ProviderError as error:
                # What is sent next, perhaps a smaller request, is not answered by those played.
                self._ledger.results[id] = rest = list(unplayed)
                self._errors[id].append(error)
                # An answer that came but is no good, such as a malformed call, is asked for again.
                was_answered = not any(error is result for result in results)
                if not (was_answered and error.retryable and len(self._errors[id]) <= retries):
                    raise
                await current.session.charge(error.usage or Usage.zero())
                unplayed = iter(rest)

    def _is_used(self, id: str) -> bool:
        """Whether nothing is lost if the provider's copy of this request's results goes."""
        name, _, place = id.partition("-")
        has_answer = any(isinstance(result, Response) for result in self._ledger.results[id])
        return not has_answer or self._progress.get(name, 0) > int(place)

    # The ceiling.

    async def _estimate(self, request: GenerateRequest) -> Decimal:
        if self._options.get("max_cost") is None:
            return Decimal(0)
        output = request.settings.max_output_tokens or _ASSUMED_OUTPUT
        searches = sum(tool.name == "web_search" for tool in request.provider_tools)
        usage = Usage(
            input_tokens=request.estimated_tokens, output_tokens=output, web_searches=searches
        )
        # `priced` reads the price list off the event loop.
        if (cost := self._model.cost(await self._client.adapter.priced(usage))) is None:
            raise ConfigurationError(
                f"max_cost cannot be kept, because the price of {self._model.id} is unknown. Install "
                "the 'prices' extra, or give the adapter a price."
            )
        return cost

    def _over_the_ceiling(self) -> LimitError | None:
        if (ceiling := self._options.get("max_cost")) is None or not self._queue.requests:
            return None
        spent = sum(self._counted.values(), self._ledger.estimate_in_flight)
        if spent + self._queue.estimate <= Decimal(str(ceiling)):
            return None
        return LimitError(
            f"The next {len(self._queue.requests):,} requests would cost about "
            f"{self._queue.estimate:.4f}, and the job has spent {spent:.4f} of max_cost={ceiling}, so "
            "they were not submitted. Raise that, or set max_output_tokens, and run the job again."
        )

    def _refuse_queued(
        self, paused: dict[int, str], rows: dict[int, Row], refusal: LimitError
    ) -> dict[int, str]:
        """Give the inputs whose requests are in the queue an error. Returns those that still wait."""
        for index, id in paused.items():
            if id in self._queue.requests:
                rows[index] |= {"output": None, "error": f"LimitError: {refusal}"}
        return {index: id for index, id in paused.items() if id not in self._queue.requests}


def _name(session: Session) -> str:
    """A name for an input that every provider takes in a request's id."""
    return sha256(session.id.encode()).hexdigest()[:32]


async def _place(session: Session) -> int:
    """How far a turn has come.

    The input's own message does not count, since it is stored again if its media has expired.
    """
    rows = (await session.history()).rows
    return sum(row.message.role != "user" or row.is_internal for row in rows)


def _worth_playing(results: Sequence[Result], retries: int) -> Iterator[Result]:
    """The results without the failures that sending the request again may cure, or has cured."""
    for number, result in enumerate(results, start=1):
        if isinstance(result, ProviderError) and result.retryable:
            retries -= 1
            if retries >= 0 or number < len(results):
                continue
        yield result
