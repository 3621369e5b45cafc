"""A job: each input is one turn, in a session of its own, under an idempotency key."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Any, TypedDict

from multimodal_kit._imports import needs_extra
from multimodal_kit._tasks import together
from multimodal_kit.agent.batch.identity import fingerprint, name_of
from multimodal_kit.agent.batch.pace import Pace
from multimodal_kit.agent.inputs import Prompt, gather_inputs
from multimodal_kit.agent.reply import Reply, plain
from multimodal_kit.assets import Asset, AssetRegistry, Media
from multimodal_kit.assets.source import Url, as_media, is_picture
from multimodal_kit.context.entries import Outcome
from multimodal_kit.errors import (
    AuthenticationError,
    ConfigurationError,
    MissingExtraError,
    MultimodalKitError,
    RateLimitError,
    redact,
)
from multimodal_kit.sessions import Session, Store
from multimodal_kit.usage import Usage

if TYPE_CHECKING:
    from multimodal_kit.agent.agent import Agent

_KEY = "map"
_MAX_ATTEMPTS = 10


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
        if unknown := options.keys() - MapOptions.__annotations__.keys():
            raise TypeError(f"map has no option {', '.join(unknown)}.")
        self._agent, self._options = agent, options
        self._prompt: list[Any] = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
        self._workers = options.get("concurrency", 8)
        if self._workers < 1:
            raise ConfigurationError("concurrency must be 1 or more.")
        self._store = options.get("store", agent.store)
        self._pace = Pace(self._workers, options.get("max_cost"))
        self._fatal: Exception | None = None
        self._misuse: TypeError | None = None
        instructions = getattr(agent.instructions, "__qualname__", agent.instructions)
        models, schema = [m.id for m in agent.router.models], agent.output and agent.output.schema
        self._task = repr((instructions, models, agent.settings, schema, list(agent.tools)))

    async def run(self, inputs: Iterable[Prompt]) -> list[dict[str, Any]]:
        if isinstance(inputs, str | bytes):
            raise TypeError("map takes many inputs, such as Path(folder).glob('*.jpg').")
        rows: dict[int, dict[str, Any]] = {}
        waiting = enumerate(_until_it_fails(inputs))
        self._prompt = [await _read_once(item) for item in self._prompt]

        async def work(advance: Callable[[], object]) -> None:
            for index, item in waiting:
                rows[index] = await self._row(item)
                advance()

        with self._progress(len(inputs) if isinstance(inputs, Sized) else None) as advance:
            await together(work(advance) for _ in range(self._workers))
        if (cause := self._fatal or self._misuse) and all(row["error"] for row in rows.values()):
            raise cause
        return [rows[index] for index in range(len(rows))]

    async def _row(self, item: Any) -> dict[str, Any]:
        name = None
        try:
            if isinstance(item, Exception):
                raise item
            own = (
                gather_inputs(item, ())
                if isinstance(item, list | tuple)
                else gather_inputs([], [item])
            )
            name = next(
                filter(None, map(name_of, sorted(own, key=lambda x: isinstance(x, str)))), None
            )
            return _row(name, await self._answer(gather_inputs([*self._prompt, *own], ())))
        except Exception as error:  # one input's failure must not lose the others' rows
            if _spoils_the_job(error):
                self._fatal = self._fatal or error
            elif isinstance(error, TypeError):
                self._misuse = self._misuse or error
            failed = _columns(name, getattr(error, "usage", None) or Usage.zero())
            return {**failed, "error": redact(f"{type(error).__name__}: {error}")}

    async def _answer(self, inputs: Sequence[str | Media]) -> Reply[Any]:
        name = await asyncio.to_thread(fingerprint, self._task, inputs) if self._store else _KEY
        session = (self._store or Store()).session(name, user=self._options.get("job", "map"))
        history = await session.log.refresh()
        if isinstance(history.receipts.get(_KEY), Outcome):
            reply = await self._turn(inputs, session)
            self._pace.succeeded(Usage.sum(history.usages).cost)
            return reply
        self._pace.paid(Usage.sum(history.usages).cost)
        for attempt in count(1):
            async with self._pace.slot():
                if self._fatal:
                    raise MultimodalKitError(
                        f"Not run, because of an earlier input's error: {self._fatal}"
                    )
                try:
                    reply = await self._turn(inputs, session)
                except MultimodalKitError as error:
                    self._pace.paid((error.usage or Usage.zero()).cost)
                    if not (
                        isinstance(error, RateLimitError)
                        and error.retryable
                        and attempt < _MAX_ATTEMPTS
                    ):
                        raise
                    self._pace.rate_limited(error.retry_after, attempt)
                else:
                    self._pace.succeeded(reply.usage.cost)
                    break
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

    @contextmanager
    def _progress(self, total: int | None) -> Iterator[Callable[[], object]]:
        asked = self._options.get("progress")
        if asked is False or (asked is None and find_spec("tqdm") is None):
            yield lambda: None
            return
        with needs_extra("progress", "A progress bar"):
            from tqdm.auto import tqdm
        with tqdm(total=total, unit="input", disable=False if asked else None) as bar:
            yield bar.update


async def _read_once(item: Any) -> Any:
    """Turns cannot share an open file or a PIL image, and a link may expire while the job runs."""
    media = as_media(item)
    source = media.source
    is_file = hasattr(source, "read") and not isinstance(source, Asset)
    if not (is_file or is_picture(source) or isinstance(source, Url)):
        return item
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


def _columns(name: str | None, usage: Usage) -> dict[str, Any]:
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


def _row(name: str | None, reply: Reply[Any]) -> dict[str, Any]:
    row = _columns(name, reply.usage)
    row |= {
        "output": reply.output,
        "model": reply.model,
        "degradations": [d.reason for d in reply.degradations],
    }
    if reply.finish_reason != "stop":
        row["error"] = f"The turn ended with: {reply.finish_reason}"
    fields = plain(reply.output)
    for field, value in fields.items() if isinstance(fields, dict) else ():
        row[f"output_{field}" if field in row else field] = value
    return row
