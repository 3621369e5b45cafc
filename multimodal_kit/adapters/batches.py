"""The batch APIs of OpenAI, Anthropic and Gemini, behind one set of verbs.

A batch carries the same bodies as single calls do and returns the same answers, so nothing here
reads either: the adapter's codec does. What must be remembered between processes is the caller's
to keep; see `agent/_provider_batch.py`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import quote

from pydantic_core import from_json, to_json

from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.encoder import Json
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import Attachment
from multimodal_kit.net import Call, Response
from multimodal_kit.net._base64 import json_body
from multimodal_kit.net.calls import SHAPE_ERRORS, shape_error
from multimodal_kit.net.failures import HTTP_STATUS_OF_GRPC
from multimodal_kit.protocols import ProviderFile

Result = Response | ProviderError
_INPUT_LIFETIME = timedelta(days=3)  # in case its record is lost; a batch ends within one
_JSON_LINES = "application/jsonl"


class Submission(NamedTuple):
    """A batch on its way to the provider."""

    label: str
    """A name of our own, by which it can be found if the answer to its creation is lost."""
    path: str
    """That of the calls in it."""
    lines: Sequence[bytes]


class Batches(ABC):
    """One adapter's batches. A batch's `state` is the provider's own description of it."""

    max_requests: int
    max_bytes: int

    def __init__(self, adapter: ChatAdapter) -> None:
        self.adapter, self._service = adapter, adapter.service

    @abstractmethod
    def entry(self, id: str, call: Call) -> Json:
        """One request, as a batch lists it."""

    def line(self, id: str, call: Call) -> bytes:
        return b"".join(json_body(self.entry(id, call)).pieces())

    async def upload(self, submission: Submission) -> str | None:
        """Store the requests as a file and return its id, unless they go in the batch itself."""
        return None

    @abstractmethod
    async def create(self, submission: Submission, file: str | None) -> str:
        """Start the batch and return its id. This is never repeated if it may have worked."""

    @abstractmethod
    async def find(self, label: str, file: str | None) -> str | None:
        """The id of the batch that was created under a label, or `None` if certainly none was."""

    @abstractmethod
    def path(self, id: str) -> str: ...

    @abstractmethod
    def has_ended(self, state: Json) -> bool: ...

    @abstractmethod
    def results(self, id: str, state: Json) -> AsyncIterator[tuple[str, Result]]:
        """What came of the requests of a batch that has ended, by their ids. Some may be missing."""

    @abstractmethod
    def result(self, entry: Json) -> Result:
        """What came of one request, as the results list it."""

    def unanswered(self, state: Json) -> ProviderError:
        """The error for a request that has no result."""
        return self._not_run("lost")

    async def state(self, id: str) -> Json:
        with (await self._service.send(Call(self.path(id), "GET"))).reading() as state:
            return dict(state)

    async def cancel(self, id: str) -> None:
        await self._service.send(Call(f"{self.path(id)}/cancel"))

    async def remove(self, id: str, state: Json) -> None:
        """Delete the provider's copy of an ended batch's results."""
        with _unless_gone():
            await self._service.send(Call(self.path(id), "DELETE"))

    async def remove_file(self, id: str) -> None:
        await self.adapter.delete_file(ProviderFile(account=self.adapter.account, id=id))

    async def _created(self, call: Call, id_field: str = "id") -> str:
        call.paid = True
        with (await self._service.send(call)).reading() as state:
            return str(state[id_field])

    async def _results_at(self, path: str) -> AsyncIterator[tuple[str, Result]]:
        """Those in a file of JSON lines, which may be larger than any one response may."""
        pieces: list[bytes] = []
        async for chunk in self._service.stream(Call(path, "GET")):
            *ended, rest = chunk.split(b"\n")
            for end in ended:
                if (line := b"".join([*pieces, end])).strip():
                    yield self._read_line(line)
                pieces = []
            pieces.append(rest)
        if (line := b"".join(pieces)).strip():
            yield self._read_line(line)

    def _read_line(self, line: bytes) -> tuple[str, Result]:
        """A line that cannot be read fails only its own request, if it says which that is."""
        try:
            entry = from_json(line)
            return entry.get("custom_id") or entry["key"], self.result(entry)
        except SHAPE_ERRORS as error:
            failure = shape_error(self._service.name, error)
            if not (named := re.search(rb'"(?:custom_id|key)": *"([\w-]+)"', line)):
                raise failure from error
            return named[1].decode(), failure

    def _answer(self, body: Any, request_id: str | None = None) -> Response:
        headers = {"request-id": request_id} if request_id else {}
        return Response(self._service.name, 200, headers, to_json(body))

    def _not_run(self, why: str) -> ProviderError:
        """Such a request was not billed. One that someone cancelled is not sent again unasked."""
        words = f"{self._service.name} did not run this request of the batch ({why.lower()})."
        return ProviderError(words, retryable="cancel" not in why.lower())


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        if error.status != 404:
            raise


class OpenAIBatches(Batches):
    max_requests, max_bytes = 50_000, 200_000_000

    def entry(self, id: str, call: Call) -> Json:
        return {"custom_id": id, "method": "POST", "url": f"/v1/{call.path}", "body": call.json}

    async def upload(self, submission: Submission) -> str:
        form = {
            "purpose": "batch",
            "expires_after[anchor]": "created_at",
            "expires_after[seconds]": int(_INPUT_LIFETIME.total_seconds()),
        }
        file = Attachment(b"\n".join([*submission.lines, b""]), _JSON_LINES, "batch.jsonl")
        return (await self.adapter.post_file(file, form, _INPUT_LIFETIME)).id

    async def create(self, submission: Submission, file: str | None) -> str:
        body = {
            "input_file_id": file,
            "endpoint": f"/v1/{submission.path}",
            "completion_window": "24h",
            "metadata": {"label": submission.label},
        }
        return await self._created(Call("batches", json=body))

    async def find(self, label: str, file: str | None) -> str | None:
        after = ""
        while True:
            listed = await self._service.send(Call(f"batches?limit=100{after}", "GET"))
            with listed.reading() as page:
                for state in page["data"]:
                    if state["input_file_id"] == file:
                        return str(state["id"])
                if not page.get("has_more"):
                    return None
                after = f"&after={quote(page['data'][-1]['id'])}"

    def path(self, id: str) -> str:
        return f"batches/{quote(id, safe='')}"

    def has_ended(self, state: Json) -> bool:
        return state["status"] in ("completed", "failed", "expired", "cancelled")

    async def results(self, id: str, state: Json) -> AsyncIterator[tuple[str, Result]]:
        for file in self._result_files(state):
            async for each in self._results_at(f"files/{quote(file, safe='')}/content"):
                yield each

    def result(self, entry: Json) -> Result:
        response, error = entry.get("response") or {}, entry.get("error") or {}
        if response.get("status_code") == 200:
            return self._answer(response["body"], response.get("request_id"))
        if error.get("code") in ("batch_expired", "batch_cancelled"):
            return self._not_run(error["code"])
        return self._service.failure(response.get("body") or error, response.get("status_code"))

    def unanswered(self, state: Json) -> ProviderError:
        for problem in (state.get("errors") or {}).get("data") or ():
            # The account's queue was full, which it may not be once its other batches have ended.
            is_full = problem.get("code") == "token_limit_exceeded"
            return self._service.failure(problem, 503 if is_full else 400)
        return self._not_run(state["status"])

    async def remove(self, id: str, state: Json) -> None:
        for file in self._result_files(state):
            await self.remove_file(file)

    def _result_files(self, state: Json) -> list[str]:
        return [state[name] for name in ("output_file_id", "error_file_id") if state.get(name)]


class AnthropicBatches(Batches):
    max_requests, max_bytes = 100_000, 250_000_000

    def __init__(self, adapter: ChatAdapter) -> None:
        super().__init__(adapter)
        self._headers: dict[str, str] = {}

    def entry(self, id: str, call: Call) -> Json:
        self._headers |= call.headers  # a beta is asked for once, for the whole batch
        return {"custom_id": id, "params": call.json}

    async def create(self, submission: Submission, file: str | None) -> str:
        body = b'{"requests":[%b]}' % b",".join(submission.lines)
        headers = {"content-type": "application/json", **self._headers}
        return await self._created(Call("messages/batches", content=body, headers=headers))

    async def find(self, label: str, file: str | None) -> str | None:
        raise ProviderError(
            f"An earlier run stopped while it was submitting a batch to {self._service.name}, whose "
            "batches have no names, so it cannot be known whether that one started. Look in the "
            "provider's console, and cancel it there if it did. Then run the job once with "
            'batch="cancel", which forgets it, and again with batch=True.'
        )

    def path(self, id: str) -> str:
        return f"messages/batches/{quote(id, safe='')}"

    def has_ended(self, state: Json) -> bool:
        return bool(state["processing_status"] == "ended")

    def results(self, id: str, state: Json) -> AsyncIterator[tuple[str, Result]]:
        return self._results_at(f"{self.path(id)}/results")

    def result(self, entry: Json) -> Result:
        result = entry["result"]
        if result["type"] == "succeeded":
            return self._answer(result["message"])
        if result["type"] == "errored":
            return self._service.failure(result["error"])
        return self._not_run(result["type"])


class GeminiBatches(Batches):
    """A small batch goes inside its request, and a large one as a file."""

    max_requests, max_bytes = 100_000, 200_000_000  # a file may be larger, but is held in memory
    max_inline_bytes = 19_000_000

    def entry(self, id: str, call: Call) -> Json:
        return {"key": id, "request": call.json}

    async def upload(self, submission: Submission) -> str | None:
        if sum(len(line) + 16 for line in submission.lines) <= self.max_inline_bytes:
            return None
        file = Attachment(b"\n".join([*submission.lines, b""]), _JSON_LINES)
        return (await self.adapter.upload_file(file, _INPUT_LIFETIME)).id

    async def create(self, submission: Submission, file: str | None) -> str:
        source: Json = {"fileName": file}
        if file is None:
            entries = map(from_json, submission.lines)
            inline = [{"request": e["request"], "metadata": {"key": e["key"]}} for e in entries]
            source = {"requests": {"requests": inline}}
        body = {"batch": {"displayName": submission.label, "inputConfig": source}}
        path = submission.path.replace(":generateContent", ":batchGenerateContent")
        return await self._created(Call(path, json=body), "name")

    async def find(self, label: str, file: str | None) -> str | None:
        after = ""
        while True:
            listed = await self._service.send(Call(f"batches?pageSize=100{after}", "GET"))
            with listed.reading() as page:
                for state in page.get("operations") or ():
                    if state["metadata"].get("displayName") == label:
                        return str(state["name"])
                if not page.get("nextPageToken"):
                    return None
                after = f"&pageToken={quote(page['nextPageToken'], safe='')}"

    def path(self, id: str) -> str:
        return f"batches/{quote(id.removeprefix('batches/'), safe='')}"

    def has_ended(self, state: Json) -> bool:
        return bool(state.get("done"))

    async def results(self, id: str, state: Json) -> AsyncIterator[tuple[str, Result]]:
        output = self._output(state)
        for entry in (output.get("inlinedResponses") or {}).get("inlinedResponses") or ():
            yield entry["metadata"]["key"], self.result(entry)
        if file := output.get("responsesFile"):
            root, _, version = self.adapter.endpoint.base_url.rstrip("/").rpartition("/")
            address = f"{root}/download/{version}/{quote(file)}:download?alt=media"
            async for each in self._results_at(address):
                yield each

    def unanswered(self, state: Json) -> ProviderError:
        ending = state["metadata"].get("state") or "lost"
        return (
            self._failure(state["error"])
            if "FAILED" in ending and "error" in state
            else self._not_run(ending)
        )

    async def cancel(self, id: str) -> None:
        await self._service.send(Call(f"{self.path(id)}:cancel"))

    async def remove(self, id: str, state: Json) -> None:
        if file := self._output(state).get("responsesFile"):
            with suppress(ProviderError):  # where that is refused, it goes with its batch
                await self.remove_file(file)
        await super().remove(id, state)

    def _output(self, state: Json) -> Json:
        return state["metadata"].get("output") or state.get("response") or {}

    def result(self, entry: Json) -> Result:
        if "response" in entry:
            return self._answer(entry["response"])
        return self._failure(entry.get("error") or entry["status"])

    def _failure(self, error: Json) -> ProviderError:
        if error.get("code") == 1:
            return self._not_run("cancelled")
        return self._service.failure(error, HTTP_STATUS_OF_GRPC.get(error.get("code", 0)))


def batches_of(model: object) -> Batches:
    """The client for a model's batches. Raises `ConfigurationError` if its provider has none."""
    if not (isinstance(model, ChatAdapter) and model.preset.batches):
        raise ConfigurationError(
            f"{getattr(model, 'id', model)} has no batch API here. Use a model of OpenAI, Anthropic "
            "or Gemini at its own vendor, or leave out batch=True."
        )
    kinds: dict[str, type[Batches]] = {"anthropic": AnthropicBatches, "gemini": GeminiBatches}
    return kinds.get(model.api, OpenAIBatches)(model)
