"""OpenAI's Responses API, used without any state on the server.

Every request says `store: false` and carries the whole conversation, with the model's reasoning in
encrypted form. So the session stays the only copy, and can move to another provider at any turn.

A tool that OpenAI runs is one item, with both its input and its result. A file that its code made
is known only from an annotation on the text, and lasts as long as its container.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json

from multimodal_kit.adapters.catalog import OPENAI_MODELS, PDF, is_model
from multimodal_kit.adapters.chat.decoder import DecodedMessage, Decoder, RemoteFile
from multimodal_kit.adapters.chat.encoder import SANDBOX, Json, arguments_text, present
from multimodal_kit.adapters.chat.history import (
    HistoryRules,
    WireMessage,
    arrange,
    call_id,
    result_text,
)
from multimodal_kit.adapters.chat.openai import OpenAIAdapter, OpenAIEncoder, billed
from multimodal_kit.messages import (
    IMAGE_TYPES,
    AnyMediaPart,
    FinishReason,
    GenerateRequest,
    Message,
    ProviderToolPart,
    TextPart,
    ToolResultPart,
)
from multimodal_kit.messages.deltas import Delta, ReasoningDelta, TextDelta
from multimodal_kit.net import Base64, Call, Service
from multimodal_kit.usage import Usage

# A response's status or, if that is "incomplete", the reason for it.
_REASONS: dict[str, FinishReason] = {
    "completed": "stop",
    "max_output_tokens": "length",
    "max_tokens": "length",
    "content_filter": "refusal",
}
_RUN_BY_PROVIDER = {
    "web_search_call": "web_search",
    "code_interpreter_call": "code_execution",
    "image_generation_call": "image_generation",
    "file_search_call": "file_search",
    "mcp_call": "mcp",
    "mcp_list_tools": "mcp_list_tools",
}
_CONTAINER_LIFETIME = timedelta(minutes=19)  # it expires when it has been idle for twenty


class ResponsesDecoder(Decoder):
    """Deltas are only passed on. The answer is made from whole items, which come later."""

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._items: list[Json] = []
        self._streamed_text = False
        self._searches = self._drawn = 0
        self._billed_searches: int | None = None
        self._containers: set[str] = set()

    def event(self, data: Json) -> Iterable[Delta]:
        match data.get("type"):
            case "response.output_text.delta" | "response.refusal.delta" if data["delta"]:
                self._streamed_text = True
                return (TextDelta(text=data["delta"]),)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return (ReasoningDelta(text=data["delta"]),)
            case "response.reasoning_summary_part.added" if data.get("summary_index"):
                return (ReasoningDelta(text="\n\n"),)
            case "response.output_item.added" if name := _RUN_BY_PROVIDER.get(data["item"]["type"]):
                return self.draft.start_run(data["item"]["id"], name)
            case "response.output_item.done":
                self._items.append(item := data["item"])
                if item["type"] in _RUN_BY_PROVIDER:  # its block is added later, in its place
                    deltas = self.draft.step("early", _step(item), {})
                    del self.draft.blocks["early"]
                    return deltas
            case "response.completed" | "response.incomplete" | "response.failed":
                self.ended = True
                deltas = list(self.body(data["response"]))
                repeated = ("reasoning_delta", "text_delta" if self._streamed_text else None)
                return [delta for delta in deltas if delta.type not in repeated]
            case "error":
                self.failed(data)
        return ()

    def body(self, data: Json) -> Iterator[Delta]:
        self.reported = data.get("usage") or {}
        if data.get("error") or data.get("status") in ("failed", "cancelled"):
            raise self.failure(data.get("error") or f"the response {data['status']}")
        self.draft.response_id = data.get("id")
        self._billed_searches = ((data.get("tool_usage") or {}).get("web_search") or {}).get(
            "num_requests"
        )
        why = (data.get("incomplete_details") or {}).get("reason")
        self.draft.end(why or data.get("status") or "completed", _REASONS)
        items = data.get("output") or ()
        for index, item in enumerate(items if len(items) > len(self._items) else self._items):
            yield from self._item(index, item)
        if "output" not in data and not self._items and data.get("status") != "incomplete":
            raise KeyError("output")

    def usage(self) -> Usage:
        usage = self.reported
        inputs = usage.get("input_tokens_details") or {}
        outputs = usage.get("output_tokens_details") or {}
        return Usage(
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            cost=billed(usage),
            cached_tokens=inputs.get("cached_tokens") or 0,
            cache_write_tokens=inputs.get("cache_write_tokens") or 0,
            reasoning_tokens=outputs.get("reasoning_tokens") or 0,
            output_images=self._drawn,
            web_searches=self._billed_searches or self._searches,
            sandboxes=len(self._containers),
        )

    async def finish(
        self, request: GenerateRequest, provider_id: str
    ) -> tuple[DecodedMessage, Usage]:
        cap = request.settings.max_output_tokens
        # llama.cpp calls an answer complete even when the cap has cut it.
        at_cap = cap and self.reported.get("output_tokens") == cap and not self.draft.cut_at_stop
        if at_cap and self.draft.finish_reason == "stop":
            self.draft.finish_reason = "length"
        if self._containers:  # only a new one is billed
            self._containers -= {id for message in request.messages for id in _containers(message)}
        return await super().finish(request, provider_id)

    def _item(self, index: int, item: Json) -> Iterator[Delta]:
        echo = present(id=item.get("id"), phase=item.get("phase"))
        if item["type"] == "function_call":
            call = self.draft.block(index, "call")
            call.id, call.name, call.echo = item.get("call_id") or "", item["name"], echo
            call.pieces.append(item.get("arguments") or "")
        elif item["type"] == "message":
            for part in item["content"]:
                if part["type"] == "refusal":
                    self.draft.finish_reason = "refusal"
                elif "text" not in part:
                    self.draft.drop(part["type"])
                before = self.draft.blocks.get(index)
                offset = sum(map(len, before.pieces)) if before else 0
                if text := part.get("text") or part.get("refusal") or "":
                    yield self.draft.text(index, text)
                    self.draft.blocks[index].echo = echo
                for annotation in part.get("annotations") or ():
                    self._annotation(index, annotation, offset, len(text))
        elif item["type"] in _RUN_BY_PROVIDER:
            yield from self._provider_tool(index, item)
        elif item["type"] == "reasoning":
            summary, content = item.get("summary") or [], item.get("content") or None
            if text := "\n\n".join(part["text"] for part in content or summary):
                yield self.draft.reasoning(index, text)
            # Nothing is stored, so an id alone would name something that the server has not got.
            if content or item.get("encrypted_content"):
                self.draft.block(index, "reasoning").echo = echo | present(
                    summary=summary,
                    content=content,
                    encrypted_content=item.get("encrypted_content") or None,
                )
        else:
            self.draft.drop(item["type"])

    def _annotation(self, index: int, annotation: Json, offset: int, length: int) -> None:
        if annotation["type"] == "url_citation":
            self.draft.cite(index, annotation, offset, length)
        elif annotation["type"] == "container_file_citation":
            id, container = annotation["file_id"], annotation["container_id"]
            path = f"containers/{quote(container, safe='')}/files/{quote(id, safe='')}"
            self.draft.remote_files[id] = RemoteFile(id, path, annotation.get("filename") or id)
        else:
            self.draft.drop(annotation["type"], "citation")

    def _provider_tool(self, index: int, item: Json) -> list[Delta]:
        """Pictures are taken out of the item, since history holds no bytes."""
        if item["type"] == "image_generation_call":
            # Without its picture, this item could return only by its id, and nothing is stored.
            deltas = self.draft.step(index, _step(item), {})
            if encoded := item.get("result"):
                kind = {"svg": "svg+xml"}.get(
                    item.get("output_format", ""), item.get("output_format")
                )
                self.draft.file((index, 0), f"image/{kind or 'png'}", encoded)
                self._drawn += 1
            return deltas
        outputs, kept = item.get("outputs") or [], item
        if item["type"] == "code_interpreter_call":
            kept = {"code": None, **item, "outputs": [o for o in outputs if o["type"] == "logs"]}
            self._containers.add(item["container_id"])
        elif item["type"] == "web_search_call":  # opening a page that was found is free
            self._searches += (item.get("action") or {}).get("type", "search") == "search"
        deltas = self.draft.step(index, _step(item), {"id": item["id"], "item": kept})
        for number, output in enumerate(outputs):
            if (url := output.get("url") or "").startswith("data:"):
                self.draft.file((index, number), url[5 : url.index(";")], url, url.index(",") + 1)
        return deltas


def _step(item: Json) -> ProviderToolPart:
    action = item.get("action") or {}
    queries = action.get("queries") or item.get("queries") or [action.get("query")]
    given = [*queries, action.get("url"), action.get("pattern")]
    given += [item.get(name) for name in ("code", "revised_prompt", "name", "arguments")]
    found = [source.get("url") for source in action.get("sources") or ()]
    found += [output.get("logs") for output in item.get("outputs") or ()]
    found += [result.get("text") for result in item.get("results") or ()]
    found += [item.get("output"), item.get("error")]
    lines = [each if isinstance(each, str) else to_json(each).decode() for each in found if each]
    return ProviderToolPart(
        id=item["id"],
        name=_RUN_BY_PROVIDER[item["type"]],
        input="\n".join(filter(None, given)),
        output="\n".join(lines),
        is_error=item.get("status") == "failed" or bool(item.get("error")),
    )


def _containers(message: Message) -> set[str]:
    """The sandboxes that an answer ran code in."""
    echoes = (
        part.echo.data for part in message.parts if part.type == "provider_tool" and part.echo
    )
    return {id for echo in echoes if (id := echo.get("item", {}).get("container_id"))}


def _with_live_containers(answers: Sequence[Message]) -> set[int]:
    """The API refuses a whole request for one item whose container has expired."""
    last_used = {id: answer.created_at for answer in answers for id in _containers(answer)}
    since = datetime.now(UTC) - _CONTAINER_LIFETIME
    return {id(a) for a in answers if all(last_used[name] > since for name in _containers(a))}


class ResponsesEncoder(OpenAIEncoder):
    has_stop_sequences = False

    def hides(self, schema: Mapping[str, Any]) -> bool:
        """Some other vendors' servers take `text.format` and ignore it."""
        return not is_model(OPENAI_MODELS, self.target.model)

    def encode(self, *, stream: bool) -> Call:
        settings, model = self.settings, self.target.model
        native = is_model(OPENAI_MODELS, model)  # other servers take only text in a result
        rules = HistoryRules(
            self.target.provider_id,
            self.target.preset.late_system,
            in_result=lambda part: native,
            can_return=_with_live_containers,
        )
        system, turns = arrange(self.request, rules, self.note)
        profile, effort = self.target.profile, settings.reasoning_effort
        if system and not profile.caches_instructions:
            turns.insert(0, ("system", [TextPart(text=system)]))
            system = ""
        summary = None if effort == "none" else "auto"
        schema = None if self.schema is None else self.named_schema(self.schema)
        body = present(
            model=model,
            instructions=system or None,
            input=[item for turn in turns for item in self._items(turn)],
            **self._tools(),
            temperature=settings.temperature,
            max_output_tokens=settings.max_output_tokens,
            reasoning=present(effort=effort, summary=summary) if effort else None,
            text=schema and {"format": {"type": "json_schema", **schema}},
            store=False,
            include=self._include() or None,
            stream=stream or None,
        )
        return Call("responses", json=body)

    def _include(self) -> list[str]:
        fields = [] if self.target.profile.efforts == () else ["reasoning.encrypted_content"]
        results = {
            "web_search": "web_search_call.action.sources",
            "code_execution": "code_interpreter_call.outputs",
        }
        return fields + [results[tool.name] for tool in self.request.provider_tools]

    def _tools(self) -> Json:
        # Unless told otherwise, the API makes every optional argument required.
        tools = [{"type": "function", **each, "strict": False} for each in self.functions()]
        choice: Any = self.settings.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "name": choice}
        if self.request.provider_tools:
            files = [self.files[SANDBOX + key].id for key in self.request.sandbox_files]
            container = present(type="auto", file_ids=files or None)
            declarations: dict[str, Json] = {
                "web_search": {"type": "web_search"},
                "code_execution": {"type": "code_interpreter", "container": container},
            }
            tools += self.provider_tools(declarations)
            for tool in self.request.provider_tools:
                if tool.name == self.settings.tool_choice:
                    only = [{"type": declarations[tool.name]["type"]}]
                    choice = {"type": "allowed_tools", "mode": "required", "tools": only}
        return {"tools": tools, "tool_choice": choice} if tools else {}

    def _items(self, turn: WireMessage) -> list[Json]:
        role, parts = turn
        if role == "tool":
            return [self._output(result) for result in parts]
        if role == "assistant":
            return list(self._answer(parts))
        if len(parts) == 1 and parts[0].type == "text":
            return [{"role": role, "content": parts[0].text}]
        return [{"role": role, "content": [self._part(part) for part in parts]}]

    def _answer(self, parts: list[Any]) -> Iterator[Json]:
        """Items keep their ids only beside their reasoning: the API wants all or none."""
        reasoned = any(part.type == "reasoning" for part in parts)
        for (kind, echo), group in groupby(parts, lambda part: (part.type, self.own(part))):
            item_id = echo.get("id") if reasoned else None
            if kind == "reasoning":
                yield {"type": "reasoning", **echo}
            elif kind == "provider_tool":
                yield echo["item"]
            elif kind == "text":
                yield _message("".join([part.text for part in group]), item_id, echo.get("phase"))
            else:
                for call in group:
                    yield present(
                        type="function_call",
                        id=item_id,
                        call_id=call_id(call.id),
                        name=call.name,
                        arguments=arguments_text(call),
                    )

    def _output(self, result: ToolResultPart) -> Json:
        output: str | list[Json] = result_text(result)
        if any(part.type != "text" for part in result.content):
            failed = [TextPart(text="Error:")] if result.is_error else []
            output = [self._part(part) for part in (*failed, *result.content)]
        return {
            "type": "function_call_output",
            "call_id": call_id(result.call_id),
            "output": output,
        }

    def _part(self, part: TextPart | AnyMediaPart) -> Json:
        if part.type == "text":
            return {"type": "input_text", "text": part.text}
        media, file = self.attachment(part), self.files.get(part.key)
        url = Base64(media.data, media.mime_type)
        if media.mime_type.startswith("image/"):
            source: Json = {"file_id": file.id} if file else {"image_url": url}
            return {"type": "input_image", "detail": self.detail(), **source}
        if media.mime_type != "application/pdf":
            raise self.unsupported(part)
        source = {"file_id": file.id} if file else {"filename": "document.pdf", "file_data": url}
        return {"type": "input_file", **source}


def _message(text: str, item_id: str | None, phase: str | None) -> Json:
    message = present(type="message", role="assistant", content=text, phase=phase)
    if item_id:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message |= {"id": item_id, "status": "completed", "content": content}
    return message


class OpenAIResponses(OpenAIAdapter):
    """A model behind the Responses API. Its reasoning carries over from call to call."""

    api = "openai-responses"
    sibling = "OpenAIChat"
    encoder = ResponsesEncoder
    decoder = ResponsesDecoder

    def carries(self, mime_type: str) -> bool:
        return mime_type in IMAGE_TYPES | PDF

    can_upload = carries
