"""Where an A2A server keeps its tasks. They hold copies of files, so they are not kept for long."""

import asyncio
from collections.abc import Callable

from a2a.server.context import ServerCallContext
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import ListTasksRequest, ListTasksResponse, Task, TaskState
from a2a.utils.errors import InternalError

from multimodal_kit.limits import MAX_KEPT_TASK_BYTES
from multimodal_kit.sessions import Session
from multimodal_kit.web.failures import described

Sessions = Callable[[str, str], Session]
_RUNNING = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


class RecentTasks(InMemoryTaskStore):
    """An ended task goes after `seconds`, when memory is short, or once what it holds is erased."""

    def __init__(self, sessions: Sessions, seconds: float) -> None:
        super().__init__()
        self._sessions, self._seconds = sessions, seconds
        self._ended: dict[str, tuple[ServerCallContext, int, asyncio.TimerHandle]] = {}
        self._size = 0
        self._deleting: set[asyncio.Task[None]] = set()

    async def save(self, task: Task, context: ServerCallContext) -> None:
        await super().save(task, context)
        self._untrack(task.id)
        if task.status.state not in _RUNNING:
            timer = asyncio.get_running_loop().call_later(self._seconds, self._expire, task.id)
            self._ended[task.id] = context, (size := task.ByteSize()), timer
            self._size += size
        while self._size > MAX_KEPT_TASK_BYTES and len(self._ended) > 1:
            self._expire(next(iter(self._ended)))

    async def get(self, task_id: str, context: ServerCallContext) -> Task | None:
        task = await super().get(task_id, context)
        return None if task is None or await self._erased(task, context) else task

    async def list(self, params: ListTasksRequest, context: ServerCallContext) -> ListTasksResponse:
        while True:
            page = await super().list(params, context)
            if not any([await self._erased(task, context) for task in page.tasks]):
                return page

    async def _erased(self, task: Task, context: ServerCallContext) -> bool:
        """The store is asked each time, since another process may have done the erasing."""
        if "keys" not in task.metadata:
            return False
        keys = {value.string_value for value in task.metadata.fields["keys"].list_value.values}
        try:
            session = self._sessions(context.user.user_name, task.context_id)
            if len(await session.assets.find(keys)) == len(keys) and await session.messages():
                return False
        except Exception as error:  # the SDK would send its text to the caller
            raise InternalError(described(error, task.id).message) from None
        self._untrack(task.id)
        await self.delete(task.id, context)
        return True

    def _expire(self, task_id: str) -> None:
        deleting = asyncio.create_task(self.delete(task_id, self._ended[task_id][0]))
        self._deleting.add(deleting)
        deleting.add_done_callback(self._deleting.discard)
        self._untrack(task_id)

    def _untrack(self, task_id: str) -> None:
        if entry := self._ended.pop(task_id, None):
            self._size -= entry[1]
            entry[2].cancel()
