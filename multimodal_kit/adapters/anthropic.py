"""Anthropic's Messages API.

Most of what is particular here concerns thinking. Its blocks are signed and must come back exactly
as they were written, and the newer models also tie each block to all that came before it.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, ClassVar

from multimodal_kit.adapters.catalog import PDF, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.encoder import Encoder, Json, present
from multimodal_kit.adapters.chat.history import HistoryRules, WireMessage, arrange, call_id
from multimodal_kit.events import Delta
from multimodal_kit.messages import IMAGE_TYPES, AnyMediaPart, Attachment, FinishReason
from multimodal_kit.net import Base64, Call
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.usage import Usage

_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_CACHE = {"type": "ephemeral"}


class MessagesDecoder(Decoder):
    def event(self, data: Json) -> Iterable[Delta]:
        match data.get("type"):
            case "content_block_delta":
                return self._delta(data["index"], data["delta"])
            case "content_block_start":
                return self._block(data["index"], data["content_block"])
            case "message_start":
                self._note_usage(data["message"])
                self.draft.response_id = data["message"].get("id")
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
        )

    def _note_usage(self, holder: Json) -> None:
        self.reported |= present(**holder.get("usage") or {})

    def _block(self, index: int, block: Json) -> Iterable[Delta]:
        if block["type"] == "tool_use":
            call = self.draft.block(index, "call")
            call.id, call.name, call.arguments = block["id"], block["name"], block.get("input")
        elif block["type"] == "redacted_thinking":
            self.draft.block(index, "reasoning").echo["data"] = block["data"]
        elif block["type"] in ("text", "thinking"):
            return self._delta(index, block)
        else:
            self.draft.drop(block["type"])
        return ()

    def _delta(self, index: int, delta: Json) -> Iterable[Delta]:
        if text := delta.get("text"):
            return (self.draft.text(index, text),)
        if signature := delta.get("signature"):
            echo = self.draft.block(index, "reasoning").echo
            echo["signature"] = echo.get("signature", "") + signature
        if thinking := delta.get("thinking"):
            return (self.draft.reasoning(index, thinking),)
        # The provider's own tools stream arguments too, but have no block here.
        if "partial_json" in delta and index in self.draft.blocks:
            self.draft.blocks[index].pieces.append(delta["partial_json"])
        return ()

    def _stop(self, data: Json) -> Iterable[Delta]:
        self.draft.end(data.get("stop_reason") or "end_turn", _REASONS)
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


class MessagesEncoder(Encoder):
    def encode(self, *, stream: bool) -> Call:
        settings = self.settings
        rules = HistoryRules(
            self.target.provider_id,
            strict_turns=True,
            in_result=lambda part: True,
            checks_reasoning_layout=True,
        )
        system, turns = arrange(self.request, rules, self.note)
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
        return Call("messages", json=body)

    def call(self, *, stream: bool) -> Call:
        """The beta header follows the finished body, from which an edit may have taken its field."""
        call = super().call(stream=stream)
        if "block_binding" in call.json.get("thinking", ()):
            call.headers = {"anthropic-beta": _BINDING_BETA}
        return call

    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        from multimodal_kit.adapters.chat import schemas

        # Another vendor's server may take the field and ignore it.
        if not is_model("claude", self.target.model) or schemas.is_recursive(schema):
            return None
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
        tools = self.functions("input_schema")
        if not tools or (choice := self.settings.tool_choice) is None:
            return {"tools": tools or None}
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        chosen = {"type": kind} if kind else {"type": "tool", "name": choice}
        return {"tools": tools, "tool_choice": chosen}

    def _messages(self, turns: list[WireMessage]) -> list[Json]:
        messages: list[Json] = []
        for role, parts in turns:
            speaker, blocks = "user" if role == "tool" else role, [self._block(p) for p in parts]
            if messages and messages[-1]["role"] == speaker:  # results, then the user's own words
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": speaker, "content": blocks})
        return messages

    def _block(self, part: Any) -> Json:
        match part.type:
            case "text":
                return {"type": "text", "text": part.text}
            case "reasoning" if "data" in self.own(part):
                return {"type": "redacted_thinking", "data": self.own(part)["data"]}
            case "reasoning":
                return {"type": "thinking", "thinking": part.text, **self.own(part)}
            case "tool_call":
                call = {"id": call_id(part.id), "name": part.name, "input": part.arguments}
                return {"type": "tool_use", **call}
            case "tool_result":
                content = [self._block(inner) for inner in part.content]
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
        return {"type": "image" if media.mime_type in IMAGE_TYPES else "document", "source": source}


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
