"""Requests to the Messages API."""

from collections.abc import Mapping
from typing import Any

from multimodal_kit.adapters.catalog import is_model
from multimodal_kit.adapters.chat.encoder import Encoder, Json, present
from multimodal_kit.adapters.chat.history import Rules, Turn, arrange, call_id
from multimodal_kit.messages import IMAGE_TYPES, AnyMediaPart
from multimodal_kit.net import Base64, Call

_ADAPTIVE = r"claude-[a-z]+-(4[-.][6-9]|[5-9])"
_NO_TEMPERATURE = r"claude-[a-z]+-(4[-.][7-9]|[5-9])"
_ALWAYS_THINKS = r"claude-(fable|mythos)"
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_CACHE = {"type": "ephemeral"}


class MessagesEncoder(Encoder):
    def encode(self, *, stream: bool) -> Call:
        settings = self.settings
        rules = Rules(self.target.maker, strict_turns=True, in_result=lambda part: True)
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
            temperature=self._temperature(thinking),
            stop_sequences=list(settings.stop) or None,
            stream=stream or None,
        )
        if self.target.cache:
            # One mark for what never changes, and one that follows the conversation's end.
            for blocks in (body.get("system") or body.get("tools"), messages[-1]["content"]):
                if blocks:
                    blocks[-1]["cache_control"] = _CACHE
        bound = thinking and "block_binding" in thinking
        return Call(
            "messages", json=body, headers={"anthropic-beta": _BINDING_BETA} if bound else {}
        )

    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        from multimodal_kit.adapters.chat.schemas import closed_schema, is_recursive

        # Another vendor's server may take the field and ignore it.
        if not is_model("claude", self.target.model) or is_recursive(schema):
            return None
        return closed_schema(schema, all_required=False)

    def _thinking(self, max_tokens: int, messages: list[Json]) -> tuple[Json | None, str | None]:
        """The `thinking` object and the effort."""
        effort, model = self.settings.reasoning_effort, self.target.model
        binds = self.target.capabilities.binds_reasoning
        if effort is None and not binds:
            return None, None
        if effort == "none" and not (binds or is_model(_ALWAYS_THINKS, model)):
            return {"type": "disabled"}, None
        if binds or is_model(_ADAPTIVE, model):
            thinking: Json = {"type": "adaptive", "display": "summarized"}
            if binds:  # the media window edits earlier messages, which would otherwise be a 400
                thinking["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
            return thinking, "low" if effort in ("none", "minimal") else effort
        budget = min(_BUDGETS.get(effort or "", _BUDGETS["high"]), max_tokens * 3 // 4)
        forced = self.request.tools and self.settings.tool_choice not in (None, "auto", "none")
        if budget < _BUDGETS["minimal"] or forced or _in_unreasoned_loop(messages):
            return None, None
        return {"type": "enabled", "budget_tokens": budget}, None

    def _temperature(self, thinking: Json | None) -> float | None:
        temperature = self.settings.temperature
        if temperature is None or (thinking and thinking["type"] != "disabled"):
            return None
        return None if is_model(_NO_TEMPERATURE, self.target.model) else min(temperature, 1)

    def _tools(self) -> Json:
        tools = self.functions("input_schema")
        if not tools or (choice := self.settings.tool_choice) is None:
            return {"tools": tools or None}
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        chosen = {"type": kind} if kind else {"type": "tool", "name": choice}
        return {"tools": tools, "tool_choice": chosen}

    def _messages(self, turns: list[Turn]) -> list[Json]:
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
