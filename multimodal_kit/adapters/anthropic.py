"""Anthropic's Messages API.

Most of what is particular here concerns thinking. Its blocks are signed and must come back exactly
as they were written, and the newer models also tie each block to all that came before it.

A tool that Anthropic runs leaves two blocks in the answer, its call and its result, and the API
refuses either without the other. A citation is attached to a whole block of text, and names a
document by its place among those of the request.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic_core import from_json, to_json

from multimodal_kit.adapters.catalog import PDF, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.decoder import DecodedMessage, Decoder, RemoteFile
from multimodal_kit.adapters.chat.encoder import SANDBOX, Encoder, Json, SentDocument, present
from multimodal_kit.adapters.chat.history import HistoryRules, WireMessage, arrange, call_id
from multimodal_kit.messages import (
    IMAGE_TYPES,
    AnyMediaPart,
    Attachment,
    Citation,
    FinishReason,
    GenerateRequest,
    MediaPart,
    Message,
    ProviderToolPart,
    TextPart,
)
from multimodal_kit.messages.deltas import Delta
from multimodal_kit.net import Base64, Call, Service
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.usage import Usage

_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "length",  # unless it is continued
}
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_CACHE = {"type": "ephemeral"}
# The versions that every model takes. `provider_options` can name a later one.
_PROVIDER_TOOLS = {
    "web_search": {"type": "web_search_20250305", "name": "web_search"},
    "code_execution": {"type": "code_execution_20250825", "name": "code_execution"},
}
_CONTAINER_MARGIN = timedelta(minutes=2)


class MessagesDecoder(Decoder):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._citations: list[tuple[int, Json]] = []
        self._container: Json | None = None
        self._server_call: tuple[int, Json, list[str]] | None = None
        """A call to one of the provider's tools, while the pieces of its input stream in."""

    def event(self, data: Json) -> Iterable[Delta]:
        match data.get("type"):
            case "content_block_delta":
                return self._delta(data["index"], data["delta"])
            case "content_block_start":
                return [
                    *self._end_server_call(),
                    *self._block(data["index"], data["content_block"]),
                ]
            case "content_block_stop":
                return self._end_server_call()
            case "message_start":
                self._note_usage(data["message"])
                self.draft.response_id = data["message"].get("id")
                self._container = data["message"].get("container")
            case "message_delta":
                self._note_usage(data)
                if data["delta"].get("stop_reason"):
                    return self._stop(data["delta"])
            case "message_stop":
                self.ended = True
        return ()

    def body(self, data: Json) -> Iterator[Delta]:
        self._note_usage(data)
        self.draft.response_id = data.get("id")
        for index, block in enumerate(data["content"]):
            yield from self._block(index, block)
            yield from self._end_server_call()
        yield from self._stop(data)

    def usage(self) -> Usage:
        usage = self.reported
        read = usage.get("cache_read_input_tokens", 0)
        written = usage.get("cache_creation_input_tokens", 0)
        uncached = usage.get("input_tokens")
        return Usage(
            input_tokens=None if uncached is None else uncached + read + written,
            output_tokens=usage.get("output_tokens"),
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=usage.get("output_tokens_details", {}).get("thinking_tokens") or 0,
            web_searches=usage.get("server_tool_use", {}).get("web_search_requests") or 0,
        )

    async def finish(
        self, request: GenerateRequest, provider_id: str
    ) -> tuple[DecodedMessage, Usage]:
        decoded, usage = await super().finish(request, provider_id)
        if self._container and not any(
            self._container["id"] == c["id"] for c in _containers(request.messages)
        ):
            usage = usage.model_copy(update={"sandboxes": 1})
        return decoded, usage

    def _note_usage(self, holder: Json) -> None:
        self.reported |= present(**holder.get("usage") or {})

    def _block(self, index: int, block: Json) -> Iterable[Delta]:
        if block["type"] == "tool_use":
            call = self.draft.block(index, "call")
            call.id, call.name, call.arguments = block["id"], block["name"], block.get("input")
        elif block["type"] == "redacted_thinking":
            self.draft.block(index, "reasoning").echo["data"] = block["data"]
        elif block["type"] in ("text", "thinking"):
            self._citations += [(index, each) for each in block.get("citations") or ()]
            return self._delta(index, block)
        elif block["type"].endswith("_tool_use"):
            self._server_call = index, block, []
            return self.draft.start_run(block["id"], _tool_name(block["name"]))
        elif block["type"].endswith("_tool_result"):
            return self._server_result(index, block)
        else:
            self.draft.drop(block["type"])
        return ()

    def _end_server_call(self) -> list[Delta]:
        if self._server_call is None:
            return []
        (index, block, pieces), self._server_call = self._server_call, None
        if text := "".join(pieces):  # the output cap may have cut it short
            block = {**block, "input": from_json(text, allow_partial=True)}
        given = block.get("input") or {}
        only = next(iter(given.values())) if len(given) == 1 else None
        words = only if isinstance(only, str) else to_json(given).decode()
        step = ProviderToolPart(id=block["id"], name=_tool_name(block["name"]), input=words)
        return self.draft.step(index, step, {"block": block})

    def _server_result(self, index: int, block: Json) -> list[Delta]:
        content = block.get("content")
        result = content if isinstance(content, dict) else {}
        for made in result["content"] if isinstance(result.get("content"), list) else ():
            if id := made.get("file_id"):
                self.draft.remote_files[id] = RemoteFile(
                    id, f"files/{quote(id, safe='')}", lasts=True
                )
        step = ProviderToolPart(
            id=block["tool_use_id"],
            name=_tool_name(block["type"].removesuffix("_tool_result")),
            output=_result_text(content),
            is_error=bool(
                block.get("is_error") or result.get("error_code") or result.get("return_code")
            ),
        )
        return self.draft.step(index, step, {"block": block})

    def _cite(self, index: int, citation: Json) -> None:
        if (block := self.draft.blocks.get(index)) is None:
            return
        source = SentDocument(url=citation.get("url"))
        if (number := citation.get("document_index", -1)) in range(len(self.documents)):
            source = self.documents[number]
        page = citation.get("start_page_number") or 1
        if not (source.key or source.url) or page > len(source.pages or range(page)):
            self.draft.drop(citation.get("type"), "citation")
            return
        # A document's index changes as the window moves, so only a web page's citation returns.
        if "encrypted_index" in citation:
            block.echo.setdefault("citations", []).append(citation)
        block.citations += (
            Citation(
                start=0,
                end=sum(map(len, block.pieces)),
                url=source.url,
                key=source.key,
                page=source.pages[page - 1] if source.pages else page if source.key else None,
                title=citation.get("title") or citation.get("document_title"),
            ),
        )

    def _delta(self, index: int, delta: Json) -> Iterable[Delta]:
        if text := delta.get("text"):
            return (self.draft.text(index, text),)
        if signature := delta.get("signature"):
            echo = self.draft.block(index, "reasoning").echo
            echo["signature"] = echo.get("signature", "") + signature
        if thinking := delta.get("thinking"):
            return (self.draft.reasoning(index, thinking),)
        if "partial_json" in delta and self._server_call:
            self._server_call[2].append(delta["partial_json"])
        elif "partial_json" in delta and index in self.draft.blocks:
            self.draft.blocks[index].pieces.append(delta["partial_json"])
        elif "citation" in delta:
            self._citations.append((index, delta["citation"]))
        return ()

    def _stop(self, data: Json) -> Iterable[Delta]:
        self._end_server_call()
        self.draft.end(data.get("stop_reason") or "end_turn", _REASONS)
        if data.get("stop_reason") == "pause_turn":
            self.draft.pause_token = ""
        while self._citations:
            self._cite(*self._citations.pop(0))
        if container := data.get("container") or self._container:
            self._container = {name: container.get(name) for name in ("id", "expires_at")}
            for block in [block for block in self.draft.blocks.values() if block.step][-1:]:
                block.echo["container"] = self._container
        self._unsign_joined_thinking()
        explanation = (data.get("stop_details") or {}).get("explanation")
        said = any(block.kind == "text" for block in self.draft.blocks.values())
        return (self.draft.text("refusal", explanation),) if explanation and not said else ()

    def _unsign_joined_thinking(self) -> None:
        """Keep thinking from going back if what parted it from earlier thinking was not kept.

        The API refuses thinking blocks that are side by side unless it wrote them so.
        """
        last_index, last_kind = -1, ""
        for index, block in self.draft.blocks.items():
            if block.kind == last_kind == "reasoning" and index != last_index + 1:
                block.echo = {}
            elif isinstance(index, int):
                last_index, last_kind = index, block.kind


def _tool_name(name: str) -> str:
    """The sandbox's shell and its editor are one tool here."""
    return "code_execution" if name.endswith("code_execution") else name


def _result_text(content: Any) -> str:
    """What a person could read in a result. The text of a page that was found is encrypted."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_result_text, content)))
    if not isinstance(content, dict):
        return content if isinstance(content, str) else ""
    if "url" in content:
        return f"{content.get('title') or ''} {content['url']}".strip()
    fields = ("error_code", "error_message", "stdout", "stderr", "text", "content")
    is_text = content.get("file_type", "text") == "text"
    return _result_text([content.get(name) for name in fields]) if is_text else ""


def _containers(messages: Iterable[Message]) -> list[Json]:
    """The sandboxes that these answers ran code in, the latest last."""
    steps = (part for m in messages for part in m.parts if part.type == "provider_tool")
    return [
        step.echo.data["container"] for step in steps if step.echo and "container" in step.echo.data
    ]


class MessagesEncoder(Encoder):
    _returning: Sequence[Message] = ()
    """The answers whose tool blocks go back as they are."""

    def encode(self, *, stream: bool) -> Call:
        settings = self.settings
        rules = HistoryRules(
            self.target.provider_id,
            strict_turns=True,
            in_result=lambda part: True,
            checks_reasoning_layout=True,
            can_return=self._with_whole_runs,
        )
        system, turns = arrange(self.request, rules, self.note)
        self.place_sandbox_files(turns)
        self.documents.clear()
        messages = self._messages(turns)
        max_tokens = settings.max_output_tokens or self.target.capabilities.max_output_tokens
        thinking, effort = self._thinking(max_tokens, messages)
        schema = None if self.schema is None else {"type": "json_schema", "schema": self.schema}
        body = present(
            model=self.target.model,
            max_tokens=max_tokens,
            system=[{"type": "text", "text": system}] if system else None,
            messages=messages,
            **self._tools(),
            container=self._container(),
            thinking=thinking,
            output_config=present(effort=effort, format=schema) or None,
            temperature=settings.temperature,
            stop_sequences=list(settings.stop) or None,
            stream=stream or None,
        )
        if self.target.cache:
            # One mark for what never changes, and one that follows the conversation's end.
            for blocks in (body.get("system") or body.get("tools"), messages[-1]["content"]):
                if blocks:
                    blocks[-1]["cache_control"] = _CACHE
        if self.pause:  # the answer so far goes back as it came, with nothing after it
            parts = [p for p in self.pause.message.parts if not isinstance(p, MediaPart)]
            if blocks := [self._block(p) for p in parts if p.type != "reasoning" or p.echo]:
                messages.append({"role": "assistant", "content": blocks})
        return Call("messages", json=body)

    def call(self, *, stream: bool) -> Call:
        """The beta header follows the finished body, from which an edit may have taken its field."""
        call = super().call(stream=stream)
        betas = [v for name, v in self.target.headers.items() if name.lower() == "anthropic-beta"]
        if "block_binding" in call.json.get("thinking", ()):
            betas.append(_BINDING_BETA)
        if route := self.target.preset.messages_route:
            model = quote(call.json.pop("model"), safe="@:" if route == "vertex" else ":")
        if route == "bedrock":
            call.json.pop("stream", None)
            call.path = f"model/{model}/invoke{'-with-response-stream' * stream}"
            listed = [beta.strip() for header in betas for beta in header.split(",")]
            added = present(anthropic_version="bedrock-2023-05-31", anthropic_beta=listed or None)
            call.json = added | call.json
            return call
        if route == "vertex":
            call.path = f"models/{model}:{'streamRawPredict' if stream else 'rawPredict'}"
            call.json = {"anthropic_version": "vertex-2023-10-16", **call.json}
        if betas:
            call.headers = {"anthropic-beta": ",".join(betas)}
        return call

    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        from multimodal_kit.adapters.chat import schemas

        # Another vendor's server may take the field and ignore it.
        if not is_model("claude", self.target.model) or schemas.is_recursive(schema):
            return None
        if any(tool.name == "web_search" for tool in self.request.provider_tools):
            return None  # a search always cites, which an enforced answer cannot
        if (closed := schemas.closed_schema(schema, all_required=False)) is None:
            return None
        unions, optionals = schemas.count_unions_and_optionals(closed)
        profile = self.target.profile
        too_many_unions = unions > (profile.max_schema_unions or unions)
        too_many_optionals = optionals > (profile.max_schema_optionals or optionals)
        return None if too_many_unions or too_many_optionals else closed

    def _thinking(self, max_tokens: int, messages: list[Json]) -> tuple[Json | None, str | None]:
        """The `thinking` object and the effort."""
        effort, binds = self.settings.reasoning_effort, self.target.capabilities.binds_reasoning
        if effort is None and not binds:
            return None, None
        if effort == "none" and not binds:
            return {"type": "disabled"}, None
        if is_mended := self.works_around("adaptive_thinking"):
            self.changes.append("The model refuses a budget for thinking, so it got the effort.")
        if binds or is_mended or self.target.profile.adaptive_thinking:
            thinking: Json = {"type": "adaptive", "display": "summarized"}
            if binds:  # the media window edits earlier messages, which would otherwise be a 400
                thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
            return thinking, "low" if effort in ("none", "minimal") else effort
        budget = min(_BUDGETS.get(effort or "", _BUDGETS["high"]), max_tokens * 3 // 4)
        if budget < _BUDGETS["minimal"]:
            obstacle = "within so few output tokens"
        elif self.request.tools and self.settings.tool_choice not in (None, "auto", "none"):
            obstacle = "when a tool call is forced"
        elif _in_unreasoned_loop(messages):
            obstacle = "in a tool loop that began without thinking"
        else:
            return {"type": "enabled", "budget_tokens": budget}, None
        self.changes.append(f"reasoning_effort was left out: the model cannot think {obstacle}.")
        return None, None

    def _tools(self) -> Json:
        tools = self.functions("input_schema") + self.provider_tools(_PROVIDER_TOOLS)
        if not tools or (choice := self.settings.tool_choice) is None:
            return {"tools": tools or None}
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        chosen = {"type": kind} if kind else {"type": "tool", "name": choice}
        return {"tools": tools, "tool_choice": chosen}

    def _with_whole_runs(self, answers: Sequence[Message]) -> set[int]:
        """The answers that leave no call without its result, and no result without its call.

        Only the answer that the model is still working on may wait for one.
        """
        latest = next(m for m in reversed(self.request.messages) if m.role != "tool")
        is_open = latest is not self.request.messages[-1]
        kept = list(answers)
        while True:
            steps = [(m, p) for m in kept for p in m.parts if p.type == "provider_tool"]
            calls = {step.id for _, step in steps if step.output is None}
            ended = {step.id for _, step in steps if step.output is not None}
            broken = {
                id(message)
                for message, step in steps
                if step.id not in calls or not (step.id in ended or (is_open and message is latest))
            }
            if not broken:
                self._returning = kept
                return {id(message) for message in kept}
            kept = [message for message in kept if id(message) not in broken]

    def _container(self) -> str | None:
        """The sandbox that has the conversation's files, for as long as it lasts."""
        if not (self._returning or self.pause):
            return None
        used = _containers([*self._returning, *([self.pause.message] if self.pause else [])])
        has_tool = any(tool.name == "code_execution" for tool in self.request.provider_tools)
        if not used or not (has_tool or self.settings.provider_options):
            return None
        end = used[-1]["expires_at"]
        is_over = end and datetime.fromisoformat(end) < datetime.now(UTC) + _CONTAINER_MARGIN
        return None if is_over and not self.pause else str(used[-1]["id"])

    @property
    def _cites(self) -> bool:
        """Whether documents are to be cited. The API cannot do that in an enforced answer."""
        wanted = self.target.cite and self.request.output_schema is None
        return (
            wanted
            and is_model("claude", self.target.model)
            and not self.works_around("no_citations")
        )

    def _messages(self, turns: list[WireMessage]) -> list[Json]:
        messages: list[Json] = []
        for role, parts in turns:
            speaker, first = "user" if role == "tool" else role, parts[0]
            if len(parts) == 1 and first.type == "text" and not (first.echo or first.citations):
                blocks = [{"type": "text", "text": first.text}]  # nearly every message
            else:
                blocks = [self._block(part, role) for part in parts]
            if messages and messages[-1]["role"] == speaker:  # results, then the user's own words
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": speaker, "content": blocks})
        return messages

    def _block(self, part: Any, role: str = "assistant") -> Json:
        match part.type:
            case "text" if role != "assistant" and part.citations and self._cites:
                return self._page_text(part)
            case "text":
                return {"type": "text", "text": part.text, **self.own(part)}
            case "provider_tool":
                block: Json = self.own(part)["block"]
                if block["type"] == "web_fetch_tool_result" and not part.is_error:
                    self.documents.append(SentDocument(url=block["content"].get("url")))
                return block
            case "file" if part.key.startswith(SANDBOX):
                return {"type": "container_upload", "file_id": self.files[part.key].id}
            case "reasoning" if "data" in self.own(part):
                return {"type": "redacted_thinking", "data": self.own(part)["data"]}
            case "reasoning":
                return {"type": "thinking", "thinking": part.text, **self.own(part)}
            case "tool_call":
                call = {"id": call_id(part.id), "name": part.name, "input": part.arguments}
                return {"type": "tool_use", **call}
            case "tool_result":
                content = [self._block(inner, role) for inner in part.content]
                return present(
                    type="tool_result",
                    tool_use_id=call_id(part.call_id),
                    content=content or "(no output)",
                    is_error=part.is_error or None,
                )
        return self._media(part)

    def _media(self, part: AnyMediaPart) -> Json:
        media = self.attachment(part)
        if media.mime_type not in IMAGE_TYPES and media.mime_type != "application/pdf":
            raise self.unsupported(part)
        source = {"type": "base64", "media_type": media.mime_type, "data": Base64(media.data)}
        if file := self.files.get(part.key):
            source = {"type": "file", "file_id": file.id}
        if media.mime_type in IMAGE_TYPES:
            return {"type": "image", "source": source}
        return self._document(source, SentDocument(part.key.partition("#")[0], media.pages))

    def _page_text(self, part: TextPart) -> Json:
        """Text that was read from a page goes as a document, since nothing else can be cited."""
        origin = (part.citations or ())[0]
        source = {"type": "text", "media_type": "text/plain", "data": part.text}
        return self._document(source, SentDocument(origin.key, [origin.page or 1]))

    def _document(self, source: Json, sent: SentDocument) -> Json:
        self.documents.append(sent)
        cited = {"citations": {"enabled": True}} if self._cites else {}
        return {"type": "document", "source": source, **cited}


def _in_unreasoned_loop(messages: list[Json]) -> bool:
    """Thinking on a budget cannot start halfway through a tool loop, such as another model's."""
    opening = None
    for message in reversed(messages):
        first = message["content"][0]["type"]
        if message["role"] == "assistant":
            opening = first
        elif first != "tool_result":
            break
    return opening not in (None, "thinking", "redacted_thinking")


class Anthropic(ChatAdapter):
    """A model behind the Messages API."""

    api = default_provider = "anthropic"
    key_header = "x-api-key"
    # The later version refuses a temperature even for the models that take one.
    fixed_headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    encoder = MessagesEncoder
    decoder = MessagesDecoder

    def carries(self, mime_type: str) -> bool:
        return mime_type in IMAGE_TYPES | PDF

    can_upload = carries

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        form = {"expires_in_seconds": int(lifetime.total_seconds())}
        return await self.post_file(attachment, form, lifetime)
