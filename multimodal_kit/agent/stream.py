"""The stream of one turn's events, for async code and for sync code."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Generic, Self

from multimodal_kit._tasks import run_sync
from multimodal_kit.agent._run import Run
from multimodal_kit.events import Event, OutputT, Progress, Reply, TurnEnd
from multimodal_kit.sessions import Turn


class TurnStream(Generic[OutputT]):
    """Use it as `async with agent.stream(...) as events: async for event in events`.

    In sync code, use plain `with` and `for`. The turn starts with the first event that is asked for.
    Leaving the block early cancels it.
    """

    def __init__(self, run: Run, events: AsyncGenerator[Event, None]) -> None:
        self._run, self._events = run, events
        self._waiting: asyncio.Task[Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = 0
        self._aborted = self._ended = self._entered = False
        self._reply: Reply[OutputT] | None = None

    @property
    def turn(self) -> Turn:
        """The session's turn, with its trace and what it has used so far."""
        return self._run.turn

    @property
    def reply(self) -> Reply[OutputT]:
        """The turn's result, once its `TurnEnd` has come."""
        if self._reply is None:
            raise RuntimeError("The turn has no reply yet. Read its events up to TurnEnd first.")
        return self._reply

    def check_cost(self) -> None:
        """Raise `LimitError` if the turn, with what was `also_spent`, is past its `max_cost`."""
        replace(self.turn.usage_limits, max_tokens=None).check(self.turn.usage)

    def abort(self) -> None:
        """Stop the turn from any task or thread. The stream ends with the reason `"abort"`."""
        if self._loop is None or self._thread == threading.get_ident():
            self._abort()
        elif not self._ended:
            self._loop.call_soon_threadsafe(self._abort)

    def _abort(self) -> None:
        if self._waiting and not self._aborted:
            self._waiting.cancel()
        self._aborted = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> "Progress | TurnEnd[OutputT]":
        if self._ended:
            raise StopAsyncIteration
        if self._loop is None:
            self._thread, self._loop = threading.get_ident(), asyncio.get_running_loop()
        self._run.turn.bind()
        if not self._aborted:
            task = self._waiting = asyncio.current_task()
            try:
                return await self._events.__anext__()  # type: ignore[return-value]
            except StopAsyncIteration:
                pass
            except BaseException as error:
                ours = self._aborted and isinstance(error, asyncio.CancelledError)
                if not (ours and task and task.uncancel() == 0):
                    self._ended = True
                    raise
            finally:
                self._waiting = None
        await self.aclose()
        self._reply = self._run.reply()
        return self._reply._as_event(typed=self._run.config.output is not None)

    async def aclose(self) -> None:
        self._ended = True
        self._run.turn.bind()
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __iter__(self) -> Iterator["Progress | TurnEnd[OutputT]"]:
        # Outside a `with` block, leaving the loop is what closes the stream.
        with nullcontext() if self._entered else self:
            while (event := run_sync(self._next_or_none())) is not None:
                yield event

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *error: object) -> None:
        if not self._ended:
            run_sync(self.aclose())

    async def _next_or_none(self) -> "Progress | TurnEnd[OutputT] | None":
        return await anext(self, None)
