"""What follows an answer in which the provider ran tools, whatever its API.

A decoder only notes what the provider did. Here the runs are traced, the sandbox's files are
fetched before it expires, and the pieces of an answer that the provider paused become one message.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from multimodal_kit import tracing
from multimodal_kit._tasks import gather_or_cancel
from multimodal_kit.adapters.chat.decoder import RemoteFile, ResponseDraft, with_json_alone
from multimodal_kit.errors import ProviderError, ToolError
from multimodal_kit.messages import (
    Attachment,
    ContentPart,
    GenerateRequest,
    GenerateResponse,
    MediaPart,
    ProviderToolPart,
)
from multimodal_kit.net import Call, Service
from multimodal_kit.protocols import FileHost, ProviderFile

_MAX_FILES = 50  # of one answer; code can write any number
_AT_ONCE = 4


class RunSpans:
    """A span for each run, from when the provider told of its start to when it told of its end."""

    def __init__(self, model: str) -> None:
        self._model, self._parent = model, tracing.current_span.get()
        self._spans: dict[str, tracing.Span] = {}

    def follow(self, draft: ResponseDraft) -> None:
        if self._parent is None or self._parent.ended_at is not None:  # outside any turn
            return
        for run in draft.runs.values():
            if run.id not in self._spans:
                self._spans[run.id] = self._parent.child(
                    run.name, "tool", call_id=run.id, run_by=self._model
                )
            if run.type == "provider_tool_finished":
                self._spans[run.id].end(ToolError("It failed.") if run.is_error else None)

    def end(self, error: BaseException | None = None) -> None:
        """End those whose results did not come in this call."""
        for span in self._spans.values():
            span.end(error)


async def fetch_files(service: Service, host: FileHost, draft: ResponseDraft) -> None:
    """Add the files that the provider's code made. The answer is paid for, so none may fail it."""
    wanted = list(draft.remote_files.values())
    unkept = wanted[_MAX_FILES:]
    if len(wanted) > _MAX_FILES:
        draft.losses.append(f"The code made {len(wanted)} files; the first {_MAX_FILES} were kept.")
        del wanted[_MAX_FILES:]
    for start in range(0, len(wanted), _AT_ONCE):
        group = wanted[start : start + _AT_ONCE]
        fetched = await gather_or_cancel(_fetch(service, file) for file in group)
        for file, made in zip(group, fetched, strict=True):
            if isinstance(made, ProviderError):
                name = file.filename or file.id
                draft.losses.append(f"The code made {name}, which could not be fetched: {made}")
                unkept.append(file)
                continue
            copy = ProviderFile(account=host.account, id=file.id)
            _add_file(draft, file.id, replace(made, held_at=(host, copy) if file.lasts else None))
    # These will have no asset to be erased with.
    copies = [ProviderFile(account=host.account, id=file.id) for file in unkept if file.lasts]
    for start in range(0, len(copies), _AT_ONCE):
        await gather_or_cancel(_discard(host, copy) for copy in copies[start : start + _AT_ONCE])


async def _discard(host: FileHost, copy: ProviderFile) -> None:
    with suppress(ProviderError):
        await host.delete_file(copy)


async def _fetch(service: Service, file: RemoteFile) -> Attachment | ProviderError:
    name = file.filename
    if name is None:
        with suppress(ProviderError), (await service.send(Call(file.path, "GET"))).reading() as it:
            name = str(it["filename"])
    try:
        response = await service.send(Call(f"{file.path}/content", "GET"))
    except ProviderError as error:
        return error
    mime_type = response.headers.get("content-type", "application/octet-stream").partition(";")[0]
    return Attachment(response.content, mime_type, PurePosixPath(name or file.id).name)


def _add_file(draft: ResponseDraft, id: str, made: Attachment) -> None:
    """A plot that was shown comes both inside the answer and as a file, and is kept once.

    Files stay in the order in which the answer names them, which tells those of one name apart.
    """
    for key, block in draft.blocks.items():
        if block.kind == "file" and block.data == [made.data]:
            if block.made is None or (block.made.filename or "").startswith("cfile_"):
                block.made = replace(made, mime_type=block.mime_type)
                draft.blocks[key] = draft.blocks.pop(key)
                return
            if (made.filename or "").startswith("cfile_"):  # OpenAI's name for an unsaved plot
                return
    block = draft.block(("file", id), "file")
    block.data, block.mime_type, block.made = [made.data], made.mime_type, made


def joined(earlier: GenerateResponse, later: GenerateResponse) -> GenerateResponse:
    """One answer from a paused one and its continuation, whose usage already counts both."""
    media, parts = dict(earlier.media), list(earlier.message.parts)
    for part in later.message.parts:
        if isinstance(part, MediaPart):
            key = f"output_{len(media) + 1}"
            media[key], part = later.media[part.key], part.model_copy(update={"key": key})
        parts.append(part)
    return replace(
        later,
        message=later.message.model_copy(update={"parts": tuple(parts)}),
        media=media,
        degradations=tuple(dict.fromkeys([*earlier.degradations, *later.degradations])),
    )


def settled(response: GenerateResponse, request: GenerateRequest) -> GenerateResponse:
    """A finished answer, as history should keep it."""
    parts = [_without_bytes(part) for part in response.message.parts]
    steps = [part for part in parts if isinstance(part, ProviderToolPart)]
    if sandbox := _sandbox_id(steps):
        note = {"id": sandbox, "keys": list(request.sandbox_files)}
        parts = [_with_sandbox(part, note) for part in parts]
    if request.output_schema is not None:
        parts = with_json_alone(parts)
    media = response.media
    if media and steps:
        # Labels stand beside media when it is sent again, and must not part the provider's blocks.
        parts.sort(key=_place)
        parents = _parents(steps, request)
        media = {key: replace(file, parents=parents) for key, file in media.items()}
    message = response.message.model_copy(update={"parts": tuple(parts)})
    return replace(response, message=message, media=media)


def _place(part: ContentPart) -> int:
    if isinstance(part, MediaPart) and not part.echo:
        return 1
    return 2 if part.type == "tool_call" else 0


def _sandbox_id(steps: Sequence[ProviderToolPart]) -> str | None:
    """Anthropic's and OpenAI's sandboxes outlast an answer. Gemini's does not, and has no id."""
    for data in (step.echo.data for step in steps if step.echo):
        if id := data.get("container", {}).get("id") or data.get("item", {}).get("container_id"):
            return str(id)
    return None


def _with_sandbox(part: ContentPart, note: dict[str, Any]) -> ContentPart:
    """Note what the sandbox was given, for `context.sandbox` to leave it once any is erased."""
    if not (isinstance(part, ProviderToolPart) and part.echo):
        return part
    echo = part.echo.model_copy(update={"data": {**part.echo.data, "sandbox": note}})
    return part.model_copy(update={"echo": echo})


def _without_bytes(part: ContentPart) -> ContentPart:
    """History holds no bytes, so a block with a file inside, such as a fetched PDF, cannot return."""

    def holds_a_file(node: Any) -> bool:
        if isinstance(node, dict):
            return node.get("type") == "base64" or any(map(holds_a_file, node.values()))
        return isinstance(node, list) and any(map(holds_a_file, node))

    if isinstance(part, ProviderToolPart) and part.echo and holds_a_file(part.echo.data):
        return part.model_copy(update={"echo": None})
    return part


def _parents(steps: Sequence[ProviderToolPart], request: GenerateRequest) -> tuple[str, ...]:
    """The files that the code names or, if it names none, all that it had.

    A picture that the provider drew comes from the pictures in the user's last message.
    """
    if code := [step.input or "" for step in steps if step.name == "code_execution"]:
        named = [key for key in request.sandbox_files if any(key in text for text in code)]
        return tuple(named or request.sandbox_files)
    asked = next((m for m in reversed(request.messages) if m.role == "user"), None)
    images = [part for part in (asked.media if asked else ()) if part.type == "image"]
    return tuple(dict.fromkeys(part.key.partition("#")[0] for part in images))
