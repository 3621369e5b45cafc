"""`Agent.map`: one prompt over many inputs.

Each input is one turn in a session of its own, under an idempotency key. The session's name is a
hash of the task and the input, so running a job again repeats finished rows for nothing. A stored
row is not repeated if the instructions now give another text, or if it no longer validates.
"""

import asyncio
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
    Sized,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypedDict

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit._value import check_options
from multimodal_kit.agent._batch_identity import hashed, input_id, name_of, task_id
from multimodal_kit.agent._batch_ledger import has_uncollected
from multimodal_kit.agent._parts import Prompt, gather_inputs
from multimodal_kit.agent._run import AgentConfig
from multimodal_kit.agent.run_context import RunContext
from multimodal_kit.agent.tools import call_off_loop
from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.assets.source import Url, is_picture
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    HistoryError,
    LimitError,
    MissingExtraError,
    MultimodalKitError,
    OutputError,
    ProviderError,
    RateLimitError,
    redact,
)
from multimodal_kit.events import Reply, plain
from multimodal_kit.limits import MAX_RETRY_WAIT
from multimodal_kit.sessions import Session, Store
from multimodal_kit.sessions._shared import helper_prefix
from multimodal_kit.sessions.store import helper_owner
from multimodal_kit.storage.namespaces import job_owner
from multimodal_kit.usage import Usage

Row = dict[str, Any]


def _answered_row(name: str | None, reply: Reply[Any]) -> Row:
    row = _columns(name, reply.usage) | {
        "output": reply.output,
        "model": reply.model,
        "degradations": [degradation.reason for degradation in reply.degradations],
    }
    if reply.finish_reason != "stop":
        row["error"] = f"The turn ended with: {reply.finish_reason}"
    fields = plain(reply.output)
    for field, value in fields.items() if isinstance(fields, dict) else ():
        row[f"output_{field}" if field in row else field] = value
    return row


def _failed_row(name: str | None, error: Exception) -> Row:
    usage = getattr(error, "usage", None) or Usage.zero()
    return _columns(name, usage) | {"error": redact(f"{type(error).__name__}: {error}")}


def _columns(name: str | None, usage: Usage) -> Row:
    return {
        "input": name,
        "output": None,
        "error": None,
        "model": None,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost": None if usage.cost is None else float(usage.cost),
        "degradations": [],
    }


_FIRST_PAUSE = 0.5


class Throttle:
    def __init__(self, most: int, max_cost: Decimal | float | None) -> None:
        self._most, self._allowed, self._running = most, float(most), 0
        self._max_cost = None if max_cost is None else Decimal(str(max_cost))
        self._spent, self._dearest = Decimal(0), Decimal("Infinity")
        self._paused_until = 0.0
        self._changed = asyncio.Condition()

    @property
    def money_left(self) -> Decimal | None:
        return None if self._max_cost is None else self._max_cost - self._spent

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._changed:
            await self._changed.wait_for(self._has_room)
            if self._dearest.is_finite() and not self._affords(1):
                self._changed.notify_all()
                raise LimitError(
                    f"The job has spent {self._spent}, and this input could take it past "
                    f"max_cost={self._max_cost}. Raise that and run the job again."
                )
            self._running += 1
        try:
            while (pause := self._paused_until - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(pause)
            yield
        finally:
            self._running -= 1
            async with self._changed:
                self._changed.notify_all()

    def paid(self, cost: Decimal | None) -> None:
        if cost is None and self._max_cost is not None:
            cost = self._max_cost  # unknown, so the ceiling cannot be kept any longer
        self._spent += cost or 0

    def succeeded(self, cost: Decimal | None) -> None:
        known = self._dearest if self._dearest.is_finite() else Decimal(0)
        self._dearest = max(known, cost or Decimal(0))
        self._allowed = min(self._most, self._allowed + 1 / self._allowed)

    def rate_limited(self, retry_after: float | None, attempt: int) -> None:
        now = time.monotonic()
        if now >= self._paused_until:  # calls that were refused together count once
            self._allowed = max(1, self._allowed / 2)
        pause = (
            min(_FIRST_PAUSE * 2**attempt, MAX_RETRY_WAIT) if retry_after is None else retry_after
        )
        self._paused_until = max(self._paused_until, now + pause)

    def _has_room(self) -> bool:
        return not self._running or (
            self._running < int(self._allowed) and self._affords(self._running + 1)
        )

    def _affords(self, inputs: int) -> bool:
        """Each running input may cost as much as the dearest yet. Until one has ended, it runs alone."""
        return self._max_cost is None or self._spent + inputs * self._dearest <= self._max_cost


KEY = "map"
_INSTRUCTIONS = "map/instructions"
_FAILURES_IN_A_ROW = 50
_MAX_ATTEMPTS = 10
_PAGE = 500


class MapOptions(TypedDict, total=False):
    concurrency: int
    """The most inputs at once; 8 by default."""
    store: Store | None
    """With a lasting store (by default the agent's), running the job again resumes it."""
    job: str
    """The name under which the store keeps the job, for `Store.delete_job`; `"map"` by default."""
    max_cost: Decimal | float | None
    """US dollars for the whole job, earlier runs of it included."""
    batch: bool | Literal["cancel"]
    """Use the provider's batch API, at half the price. `"cancel"` stops the job's batches there."""
    deps: Any
    progress: bool
    """By default there is a bar in a terminal or notebook, if the `progress` extra is installed."""


class MapJob:
    def __init__(
        self,
        config: AgentConfig,
        store: Store | None,
        run_under: Callable[[AgentConfig], Callable[..., Awaitable[Reply[Any]]]],
        prompt: Prompt,
        options: MapOptions,
    ) -> None:
        check_options("map", options, MapOptions)
        self._config, self._options = config, options
        self._prompt: list[str | Media] = []
        with suppress(HistoryError):  # the prompt may be empty, since each input adds to it
            self._prompt = gather_inputs(prompt, ())
        self._workers = options.get("concurrency", 8)
        if self._workers < 1:
            raise ConfigurationError("concurrency must be 1 or more.")
        self._store, self._job = options.get("store", store), job_owner(options.get("job", "map"))
        self._user = helper_owner() or self._job
        if self._store and callable(config.instructions):
            config = replace(config, instructions=partial(_recorded, config.instructions))
        self._run_turn = run_under(config)
        self._throttle = Throttle(self._workers, options.get("max_cost"))
        self._fatal: Exception | None = None
        self._misuse: Exception | None = None
        """An error of set-up, which is raised if no input succeeds."""
        self._failures_in_a_row = 0
        self._task = ""
        self._counted: dict[str, Decimal] = {}
        """By session, what earlier runs spent on the inputs that this one has not come to."""

    async def run(self, inputs: Iterable[Prompt]) -> list[Row]:
        if isinstance(inputs, str | bytes):
            raise TypeError("map takes many inputs, such as Path(folder).glob('*.jpg').")
        await self._begin()
        total = len(inputs) if isinstance(inputs, Sized) else None
        done = await self._rows(_until_it_fails(inputs), total)
        if (cause := self._fatal or self._misuse) and all(row["error"] for row in done.values()):
            raise cause
        return [done[index] for index in range(len(done))]

    async def _rows(self, inputs: Iterable[object], total: int | None) -> dict[int, Row]:
        if self._store and await has_uncollected(self._batch_records()):
            raise ConfigurationError(
                "This job has batches at its provider, so its inputs would be paid for twice. Run "
                'it with batch=True to collect them, or once with batch="cancel" to stop them.'
            )
        done: dict[int, Row] = {}
        waiting, starting = enumerate(inputs), asyncio.Lock()

        async def work(advance: Callable[[], object]) -> None:
            for index, item in waiting:
                async with starting:  # one start at a time, with the loop's other work in between
                    await asyncio.sleep(0)
                done[index] = await self._row(item)
                advance()

        async with progress_bar(self._options.get("progress"), total) as advance:
            await gather_or_cancel(work(advance) for _ in range(self._workers))
        return done

    def _batch_records(self) -> Session:
        """The session in which runs with `batch=True` keep track of this task's batches."""
        assert self._store is not None
        return self._store.session(f"{self._task}-batches", user=self._user)

    async def _begin(self) -> None:
        self._prompt = [await _read_once(item) for item in self._prompt]
        if self._store is None:
            return
        deps = self._options.get("deps")
        self._task = await asyncio.to_thread(task_id, self._config, self._prompt, deps)
        if self._user != self._job:  # jobs that a user's tools start all have one owner
            self._task = helper_prefix(outlasts_turn=True) + hashed([self._job, self._task])[:12]
        if self._throttle.money_left is not None:
            # Now, because new inputs may come before those that have been paid for.
            self._counted = await _costs(self._store, self._user, self._task)
            self._throttle.paid(sum(self._counted.values(), Decimal(0)))

    async def _row(self, item: Any) -> Row:
        name = None
        try:
            if isinstance(item, Exception):
                raise item
            is_list = isinstance(item, list | tuple)
            own = gather_inputs(item, ()) if is_list else gather_inputs([], [item])
            name = name_of(own)
            row = _answered_row(name, await self._answer(own))
        except Exception as error:  # one input's failure must not lose the others' rows
            self._note_failure(error)
            return _failed_row(name, error)
        self._failures_in_a_row = 0
        return row

    def _note_failure(self, error: Exception) -> None:
        """Stop the job once it is clear that every other input would fail in the same way.

        A bad key or an empty quota is clear at once. Any other refusal may be about one input, as
        when a firewall dislikes its text, so it takes many in a row.
        """
        set_up = isinstance(error, AuthenticationError | ConfigurationError)
        if set_up or isinstance(error, TypeError):
            self._misuse = self._misuse or error
        self._failures_in_a_row += set_up and not isinstance(error, MissingExtraError)
        bad_key = isinstance(error, AuthenticationError) and error.status in (None, 401)
        is_capped = isinstance(error, RateLimitError) and not error.retryable
        no_quota = is_capped or (isinstance(error, ProviderError) and error.out_of_credit)
        if bad_key or no_quota or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            self._fatal = self._fatal or error

    async def _answer(self, own: Sequence[str | Media]) -> Reply[Any]:
        store = self._store or Store()
        name = f"{self._task}-{await asyncio.to_thread(input_id, own)}" if self._store else KEY
        if changed := await self._changed_instructions(store.session(name, user=self._user)):
            name = f"{name}-{changed}"
        version = 1
        while True:  # a row that no longer validates stays, so that its cost is still counted
            session = store.session(name if version == 1 else f"{name}-{version}", user=self._user)
            is_stored = await session.has_finished(KEY)
            try:
                return await self._answer_in(session, own, is_stored)
            except OutputError:
                if not is_stored:
                    raise
            version += 1

    async def _changed_instructions(self, session: Session) -> str | None:
        """The hash of what the instructions now say for this input, if it was run under others."""
        instructions = self._config.instructions
        if not callable(instructions) or not (then := await session.get_state(_INSTRUCTIONS)):
            return None
        async with session.turn() as turn:
            context = RunContext(session, self._options.get("deps"), turn)
            now = hashed(await call_off_loop(instructions, context))[:12]
        return None if now == then else now

    async def _answer_in(
        self, session: Session, own: Sequence[str | Media], is_stored: bool
    ) -> Reply[Any]:
        spent, inputs = (await session.usage()).cost, [*self._prompt, *own]
        self._throttle.paid(None if spent is None else spent - self._counted.pop(session.id, 0))
        if is_stored:
            self._throttle.succeeded(spent)
            return await self._turn(inputs, session)
        for attempt in range(1, _MAX_ATTEMPTS):
            try:
                return await self._attempt(inputs, session)
            except RateLimitError as error:
                if not error.retryable:
                    raise
                self._throttle.rate_limited(error.retry_after, attempt)
        return await self._attempt(inputs, session)

    def _check_not_stopped(self) -> None:
        if self._fatal:
            raise MultimodalKitError(f"Not run, because of an earlier input's error: {self._fatal}")

    async def _attempt(self, inputs: Sequence[str | Media], session: Session) -> Reply[Any]:
        async with self._throttle.slot():
            self._check_not_stopped()
            try:
                reply = await self._turn(inputs, session)
            except MultimodalKitError as error:
                self._throttle.paid((error.usage or Usage.zero()).cost)
                raise
            self._throttle.paid(reply.usage.cost)
            self._throttle.succeeded(reply.usage.cost)
            return reply

    async def _turn(self, inputs: Sequence[str | Media], session: Session) -> Reply[Any]:
        ceilings = [
            Decimal(str(c))
            for c in (self._throttle.money_left, self._config.max_cost)
            if c is not None
        ]
        return await self._run_turn(
            inputs,
            session=session,
            idempotency_key=KEY,
            deps=self._options.get("deps"),
            max_cost=min(ceilings, default=None),
        )


@asynccontextmanager
async def progress_bar(
    asked: bool | None, total: int | None
) -> AsyncIterator[Callable[[], object]]:
    if asked is False or (asked is None and find_spec("tqdm") is None):
        yield lambda: None
        return
    with needs_extra("progress", "A progress bar"):
        tqdm = (await asyncio.to_thread(import_module, "tqdm.auto")).tqdm
    with tqdm(total=total, unit="input", disable=False if asked else None) as bar:
        yield bar.update


async def _recorded(
    instructions: Callable[[RunContext], str | Awaitable[str]], run: RunContext
) -> str:
    """Call the instructions, and keep the hash of the first text that they gave in this session."""
    text: str = await call_off_loop(instructions, run)
    if not await run.session.get_state(_INSTRUCTIONS):
        await run.session.set_state(_INSTRUCTIONS, hashed(text)[:12])
    return text


async def _costs(store: Store, user: str, task: str) -> dict[str, Decimal]:
    """What the finished turns of each of this task's sessions cost."""
    costs, after = dict[str, Decimal](), None
    while True:
        page = await store.maintenance.sessions(user=user, after=after, limit=_PAGE)
        costs |= {s.id: s.cost for s in page.items if s.cost and s.id.startswith(task)}
        if (after := page.next) is None:
            return costs


async def _read_once(media: str | Media) -> str | Media:
    """Turns cannot share an open file or a PIL image, and a link may expire while the job runs."""
    if isinstance(media, str):
        return media
    source = media.source
    is_file = hasattr(source, "read") and not isinstance(source, Asset)
    if not (is_file or is_picture(source) or isinstance(source, Url)):
        return media
    kept = Media(source, filename=media.filename, mime_type=media.mime_type)
    return replace(media, source=await AssetRegistry().add(kept))


def _until_it_fails(inputs: Iterable[Prompt]) -> Iterator[object]:
    """A failure of the iterator itself is the last row, so that those before it are kept."""
    try:
        yield from inputs
    except Exception as error:
        yield error
