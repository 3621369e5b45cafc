"""A turn as it happens."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, Self

from multimodal_kit.agent.run import Run
from multimodal_kit.events import Event


class TurnStream:
    """Use it as `async with agent.stream(...) as events: async for event in events`.

    The turn starts with the first event that is asked for. Leaving the block early cancels it.
    """

    def __init__(self, run: Run, events: AsyncGenerator[Event, None]) -> None:
        self.run, self._events = run, events
        self._waiting: asyncio.Task[Any] | None = None
        self._aborted = self._ended = False

    def abort(self) -> None:
        """Stop the turn from any task of its loop. The stream ends with the reason `"abort"`."""
        if self._waiting and not self._aborted:
            self._waiting.cancel()
        self._aborted = True

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._ended:
            raise StopAsyncIteration
        self.run.turn.bind()
        if not self._aborted:
            task = self._waiting = asyncio.current_task()
            try:
                return await self._events.__anext__()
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
        return self.run.reply()._as_event(typed=self.run.agent.output is not None)

    async def aclose(self) -> None:
        self._ended = True
        self.run.turn.bind()
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
