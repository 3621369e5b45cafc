"""The batches that one job has at its provider, recorded so that none is submitted twice.

The record is the state of a session of its own, in the job's store. A batch is written there before
it is created, so after a kill at any moment the next run either knows its id or knows to look for
it. Results are not copied to the store. They stay at the provider until the job has used them, and
a later run fetches them again.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from multimodal_kit._spool import spool
from multimodal_kit._value import new_id
from multimodal_kit.adapters.batches import Batches, Result, Submission
from multimodal_kit.errors import ConfigurationError, MediaLimitError, ProviderError
from multimodal_kit.net import Call
from multimodal_kit.net.calls import SHAPE_ERRORS, shape_error
from multimodal_kit.sessions import Session

_LIST = "map/batches"
_QUICKEST_POLL, _SLOWEST_POLL = 0.2, 60.0
_LONGEST_OUTAGE = 3600  # seconds for which polls may fail before the run gives up


@dataclass
class BatchRecord:
    """This is a stored format. The ids of its requests are in a state named after its label."""

    label: str
    account: str
    estimate: Decimal
    file: str | None = None
    id: str | None = None
    """`None` while it is being created, or if the run was killed then."""
    is_reported: bool = False
    """A run has put its failures in rows, so a later run is to try those requests again."""


_RECORDS = TypeAdapter(list[BatchRecord])


async def has_uncollected(session: Session) -> bool:
    """Whether a ledger has a batch that no run has seen to its end."""
    return not all(record.is_reported for record in await _stored_records(session))


async def _stored_records(session: Session) -> list[BatchRecord]:
    return _RECORDS.validate_json(await session.get_state(_LIST) or "[]")


class _Queued(NamedTuple):
    path: str
    start: int
    size: int
    estimate: Decimal


@dataclass
class RequestQueue:
    """The requests for the next batches. They hold media, so they wait in a temporary file."""

    client: Batches
    requests: dict[str, _Queued] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._file, self._end = spool(), 0

    @property
    def estimate(self) -> Decimal:
        return sum((request.estimate for request in self.requests.values()), Decimal(0))

    def add(self, id: str, call: Call, estimate: Decimal) -> None:
        line = self.client.line(id, call)
        if len(line) >= self.client.max_bytes:
            raise MediaLimitError(
                f"A batch holds {self.client.max_bytes:,} bytes, and this is more."
            )
        self.requests[id] = _Queued(call.path, self._end, len(line), estimate)
        self._end += self._file.write(line)

    def groups(self, without: Collection[str]) -> Iterator[list[str]]:
        """The ids for each batch: requests to one endpoint, within the provider's limits."""
        by_path = defaultdict[str, list[str]](list)
        for id, request in self.requests.items():
            if id not in without:
                by_path[request.path].append(id)
        for ids in by_path.values():
            group, size = list[str](), 0
            for id in ids:
                more = self.requests[id].size + 1
                if size + more > self.client.max_bytes or len(group) == self.client.max_requests:
                    yield group
                    group, size = [], 0
                group.append(id)
                size += more
            yield group

    def lines(self, ids: Iterable[str]) -> list[bytes]:
        """Blocks."""
        lines = []
        for id in ids:
            self._file.seek(self.requests[id].start)
            lines.append(self._file.read(self.requests[id].size))
        return lines

    def close(self) -> None:
        self._file.close()


class BatchLedger:
    def __init__(self, session: Session, client: Batches) -> None:
        self._session, self._client = session, client
        self._records: list[BatchRecord] = []
        self._request_ids: dict[str, list[str]] = {}
        """By label."""
        self._final_states: dict[str, dict[str, Any] | None] = {}
        """By label, for each batch that has ended. `None` if the provider no longer has it."""
        self.results = defaultdict[str, list[Result]](list)
        """By request id, what came of each time that it was sent."""
        self.in_flight: dict[str, str] = {}
        """By request id, the label of the batch that it waits in."""

    @property
    def estimate_in_flight(self) -> Decimal:
        return sum((record.estimate for record in self._running()), Decimal(0))

    async def open(self, *, forget_unknown: bool) -> None:
        """Take up what earlier runs left, with the results of the batches that have ended."""
        if await self._session.get_state(_LIST):
            async with self._session.turn():
                await self._load(forget_unknown=forget_unknown)
            await self._collect(self._running())

    async def submit(self, queue: RequestQueue) -> None:
        # The turn keeps out another process with the same job, whose batches are then seen here.
        async with self._session.turn():
            await self._load()
            for ids in queue.groups(without=set(self.in_flight)):
                lines = await asyncio.to_thread(queue.lines, ids)
                submission = Submission(f"map-{new_id()}", queue.requests[ids[0]].path, lines)
                estimate = sum((queue.requests[id].estimate for id in ids), Decimal(0))
                await self._create(submission, ids, estimate)

    async def wait_for(self, request_ids: Iterable[str]) -> None:
        """Return when these requests' batches have ended. The polls slow down as time passes."""
        labels = {self.in_flight[id] for id in request_ids if id in self.in_flight}
        began = answered = time.monotonic()
        while True:
            try:
                await self._collect([each for each in self._running() if each.label in labels])
                answered = time.monotonic()
            except ProviderError as error:
                if not error.retryable or time.monotonic() - answered > _LONGEST_OUTAGE:
                    raise
            if labels <= self._final_states.keys():
                return
            waited = time.monotonic() - began
            await asyncio.sleep(min(max(waited / 10, _QUICKEST_POLL), _SLOWEST_POLL))

    async def cancel(self) -> None:
        """Stop every batch, and wait for the results that it had already."""
        for record in self._running():
            try:
                await self._client.cancel(record.id or "")
            except ProviderError as error:
                if error.status not in (400, 404, 409):  # it has ended, or is being cancelled
                    raise
        await self.wait_for(list(self.in_flight))

    async def close(self, is_used: Callable[[str], bool]) -> None:
        """Remove each ended batch from the provider, unless it has an answer that no row has used.

        One that cannot be removed now stays in the record, for the next run to remove.
        """
        if not self._final_states:
            return
        async with self._session.turn():
            self._records = await _stored_records(self._session)
            ended = [record for record in self._records if record.label in self._final_states]
            for record in ended:
                record.is_reported = True
            await self._save()
            for record in ended:
                if all(map(is_used, self._request_ids[record.label])):
                    with suppress(ProviderError):
                        await self._remove(record)

    def _running(self) -> list[BatchRecord]:
        return [record for record in self._records if record.label not in self._final_states]

    async def _save(self) -> None:
        listed = _RECORDS.dump_json(self._records).decode() if self._records else None
        await self._session.set_state(_LIST, listed)

    async def _load(self, *, forget_unknown: bool = False) -> None:
        known = {record.label: record for record in self._records}  # another run may have closed it
        self._records = list(
            (known | {r.label: r for r in await _stored_records(self._session)}).values()
        )
        for record in list(self._records):
            if record.id is None:
                try:
                    record.id = await self._client.find(record.label, record.file)
                except ProviderError as error:
                    if error.status or error.retryable or not forget_unknown:
                        raise
                await (self._save() if record.id else self._remove(record))
            if record.id and record.label not in self._request_ids:
                self._note(record, (await self._session.get_state(record.label) or "").split())

    def _note(self, record: BatchRecord, ids: list[str]) -> None:
        self._request_ids[record.label] = ids
        self.in_flight |= dict.fromkeys(ids, record.label)

    async def _create(self, submission: Submission, ids: list[str], estimate: Decimal) -> None:
        file = await self._client.upload(submission)
        record = BatchRecord(submission.label, self._client.adapter.account, estimate, file)
        await self._session.set_state(record.label, " ".join(ids))
        self._records.append(record)
        await self._save()
        try:
            record.id = await self._client.create(submission, file)
        except ProviderError as error:
            was_refused = error.status in (*range(400, 408), *range(409, 500), 529)
            if was_refused or not error.sent:
                await self._remove(record)
            else:
                error.add_note(
                    "The batch may have started all the same. Run the job again, which will not "
                    "submit it twice."
                )
            raise
        await self._save()
        self._note(record, ids)

    async def _collect(self, records: Iterable[BatchRecord]) -> None:
        """Ask after each batch, and fetch the results of those that have ended."""
        for record in records:
            ids = self._request_ids[record.label]
            try:
                state = await self._client.state(record.id or "")
                if not self._client.has_ended(state):
                    continue
                found = {id: it async for id, it in self._client.results(record.id or "", state)}
                found |= {id: self._client.unanswered(state) for id in ids if id not in found}
                self._final_states[record.label] = state
            except SHAPE_ERRORS as error:
                raise shape_error(self._client.adapter.id, error) from error
            except ProviderError as error:
                self._check_is_gone(record, error)
                gone = ProviderError(
                    f"The provider no longer has the batch {record.id}. Run the job again to send "
                    "its requests anew."
                )
                found, self._final_states[record.label] = dict.fromkeys(ids, gone), None
            for id in ids:
                if self.in_flight.get(id) == record.label:
                    del self.in_flight[id]
                if id in found and not (record.is_reported and isinstance(found[id], Exception)):
                    self.results[id].append(found[id])

    def _check_is_gone(self, record: BatchRecord, error: ProviderError) -> None:
        """Raise unless the error means that the provider has dropped the batch or its results."""
        if error.status != 404:
            raise error
        if record.account != self._client.adapter.account:
            raise ConfigurationError(
                f"This job's batch {record.id} was submitted under another key or address, and is "
                "not found under this one. Run the job with that key, or under a new job name."
            ) from error

    async def _remove(self, record: BatchRecord) -> None:
        if record.id and (state := self._final_states.get(record.label)):
            await self._client.remove(record.id, state)
        if record.file:
            await self._client.remove_file(record.file)
        self._records.remove(record)
        await self._save()
