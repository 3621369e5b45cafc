"""A job: each input is one turn, in a session of its own, under an idempotency key."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence, Sized
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypedDict

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import together
from multimodal_kit._value import check_options
from multimodal_kit.agent.batch import rows
from multimodal_kit.agent.batch.identity import input_id, name_of, task_id
from multimodal_kit.agent.batch.pace import Pace
from multimodal_kit.agent.inputs import Prompt, gather_inputs
from multimodal_kit.agent.reply import Reply
from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.assets.source import Url, is_picture
from multimodal_kit.context.entries import Outcome
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    HistoryError,
    MissingExtraError,
    MultimodalKitError,
    RateLimitError,
)
from multimodal_kit.sessions import Session, Store
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.agent.agent import Agent

_KEY = "map"
_MAX_ATTEMPTS = 10
_PAGE = 500


class MapOptions(TypedDict, total=False):
    concurrency: int
    """The most inputs at once; 8 by default."""
    store: Store | None
    """With a lasting store (by default the agent's), running the job again resumes it."""
    job: str
    """The user under whom the store keeps the job; `"map"` by default."""
    max_cost: Decimal | float | None
    """US dollars for the whole job, earlier runs of it included."""
    deps: Any
    progress: bool
    """By default there is a bar in a terminal or notebook, if the `progress` extra is installed."""


class Job:
    def __init__(self, agent: "Agent[Any]", prompt: Prompt, options: MapOptions) -> None:
        check_options("map", options, MapOptions)
        self._agent, self._options = agent, options
        self._prompt: list[str | Media] = []
        with suppress(HistoryError):  # the prompt may be empty, since each input adds to it
            self._prompt = gather_inputs(prompt, ())
        self._workers = options.get("concurrency", 8)
        if self._workers < 1:
            raise ConfigurationError("concurrency must be 1 or more.")
        self._store, self._user = options.get("store", agent.store), options.get("job", "map")
        self._pace = Pace(self._workers, options.get("max_cost"))
        self._fatal: Exception | None = None
        self._misuse: TypeError | None = None
        self._task = ""
        self._counted: dict[str, Decimal] = {}
        """By session, what earlier runs spent on the inputs that this one has not come to."""

    async def run(self, inputs: Iterable[Prompt]) -> list[rows.Row]:
        if isinstance(inputs, str | bytes):
            raise TypeError("map takes many inputs, such as Path(folder).glob('*.jpg').")
        done: dict[int, rows.Row] = {}
        waiting, door = enumerate(_until_it_fails(inputs)), asyncio.Lock()
        await self._begin()

        async def work(advance: Callable[[], object]) -> None:
            for index, item in waiting:
                async with door:  # one start at a time, with the loop's other work in between
                    await asyncio.sleep(0)
                done[index] = await self._row(item)
                advance()

        total = len(inputs) if isinstance(inputs, Sized) else None
        async with _progress(self._options.get("progress"), total) as advance:
            await together(work(advance) for _ in range(self._workers))
        if (cause := self._fatal or self._misuse) and all(row["error"] for row in done.values()):
            raise cause
        return [done[index] for index in range(len(done))]

    async def _begin(self) -> None:
        self._prompt = [await _read_once(item) for item in self._prompt]
        if self._store is None:
            return
        deps = self._options.get("deps")
        self._task = await asyncio.to_thread(task_id, self._agent, self._prompt, deps)
        if self._pace.money_left is not None:
            # Now, because new inputs may come before those that have been paid for.
            self._counted = await _costs(self._store, self._user, self._task)
            self._pace.paid(sum(self._counted.values(), Decimal(0)))

    async def _row(self, item: Any) -> rows.Row:
        name = None
        try:
            if isinstance(item, Exception):
                raise item
            is_list = isinstance(item, list | tuple)
            own = gather_inputs(item, ()) if is_list else gather_inputs([], [item])
            name = name_of(own)
            return rows.answered(name, await self._answer(own))
        except Exception as error:  # one input's failure must not lose the others' rows
            if _spoils_the_job(error):
                self._fatal = self._fatal or error
            elif isinstance(error, TypeError):
                self._misuse = self._misuse or error
            return rows.failed(name, error)

    async def _answer(self, own: Sequence[str | Media]) -> Reply[Any]:
        name = f"{self._task}-{await asyncio.to_thread(input_id, own)}" if self._store else _KEY
        session = (self._store or Store()).session(name, user=self._user)
        history, inputs = await session.log.refresh(), [*self._prompt, *own]
        spent = Usage.sum(history.usages).cost
        self._pace.paid(None if spent is None else spent - self._counted.pop(name, 0))
        if isinstance(history.receipts.get(_KEY), Outcome):
            self._pace.succeeded(spent)
            return await self._turn(inputs, session)
        for attempt in range(1, _MAX_ATTEMPTS):
            try:
                return await self._attempt(inputs, session)
            except RateLimitError as error:
                if not error.retryable:
                    raise
                self._pace.rate_limited(error.retry_after, attempt)
        return await self._attempt(inputs, session)

    async def _attempt(self, inputs: Sequence[str | Media], session: Session) -> Reply[Any]:
        async with self._pace.slot():
            if self._fatal:
                raise MultimodalKitError(
                    f"Not run, because of an earlier input's error: {self._fatal}"
                )
            try:
                reply = await self._turn(inputs, session)
            except MultimodalKitError as error:
                self._pace.paid((error.usage or Usage.zero()).cost)
                raise
            self._pace.paid(reply.usage.cost)
            self._pace.succeeded(reply.usage.cost)
            return reply

    async def _turn(self, inputs: Sequence[str | Media], session: Session) -> Reply[Any]:
        ceilings = [
            Decimal(str(c)) for c in (self._pace.money_left, self._agent.max_cost) if c is not None
        ]
        return await self._agent.run(
            inputs,
            session=session,
            idempotency_key=_KEY,
            deps=self._options.get("deps"),
            max_cost=min(ceilings, default=None),
        )


@asynccontextmanager
async def _progress(asked: bool | None, total: int | None) -> AsyncIterator[Callable[[], object]]:
    if asked is False or (asked is None and find_spec("tqdm") is None):
        yield lambda: None
        return
    with needs_extra("progress", "A progress bar"):
        tqdm = (await asyncio.to_thread(import_module, "tqdm.auto")).tqdm
    with tqdm(total=total, unit="input", disable=False if asked else None) as bar:
        yield bar.update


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


def _spoils_the_job(error: Exception) -> bool:
    """Whether every other input would fail the same way."""
    no_quota = isinstance(error, RateLimitError) and not error.retryable
    set_up = isinstance(error, AuthenticationError | ConfigurationError)
    return no_quota or (set_up and not isinstance(error, MissingExtraError))
