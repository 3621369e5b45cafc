"""A turn's events and errors in the forms of OpenAI's Chat Completions, streamed or whole."""

import re
import time
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from multimodal_kit._value import new_id
from multimodal_kit.events import Event, ReasoningDelta, TextDelta, ToolStarted, TurnEnd, TurnError
from multimodal_kit.sessions import Session
from multimodal_kit.usage import Usage
from multimodal_kit.web.gateway.posted_turns import (
    CLIENT_CALL,
    Links,
)

Json = dict[str, Any]
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)
# The protocol's only word for an answer that was cut off is "length".
_REASONS = {"length": "length", "abort": "length", "unknown": "length", "refusal": "content_filter"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Completion:
    """Turns one turn's events into chunks, or into a whole completion."""

    def __init__(
        self, model: str, session: Session, links: Links, *, wants_usage: bool, wants_json: bool
    ) -> None:
        self._session, self._links = session, links
        self._wants_usage, self._wants_json = wants_usage, wants_json
        self._head = {"id": f"chatcmpl-{new_id()}", "created": int(time.time()), "model": model}
        self._role = {"role": "assistant"}
        self._has_text = self._is_new_round = self._is_holding = False

    async def of(self, event: Event) -> list[Json]:
        match event:
            case TextDelta() if self._wants_json:
                return self._json_delta(event.text)
            case TextDelta():
                gap = "\n\n" * (self._has_text and self._is_new_round)
                self._has_text, self._is_new_round = True, False
                text = await self._links.rewrite(gap + event.text)
                return [self._chunk({"content": text})] if text else []
            case ReasoningDelta():
                return [self._chunk({"reasoning_content": event.text})]
            case ToolStarted():
                self._is_new_round, self._is_holding = True, False
            case TurnEnd():
                return await self._last_chunks(event)
        return []

    def _json_delta(self, text: str) -> list[Json]:
        """Text that does not begin as JSON is held: it has a fence, or is a remark before a call."""
        if not self._has_text:
            if self._is_holding or not text.lstrip().startswith("{"):
                self._is_holding |= bool(text.strip())
                return []
            self._has_text = True
        return [self._chunk({"content": text})]

    def of_error(self, error: TurnError) -> list[Json]:
        return [error_body(error, 500)]

    async def whole(self, end: TurnEnd[Any], reasoning: str) -> Json:
        text = "" if self._wants_json else await self._links.rewrite(end.text)
        text += self._ending(end, has_text=bool(text))
        calls = await self._calls(end)
        message: Json = {**self._role, "content": text or (None if calls else ""), "refusal": None}
        message |= {"tool_calls": calls} if calls else {}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        choice = {"index": 0, "message": message, "finish_reason": _reason(end, calls)}
        return {
            **self._head,
            "object": "chat.completion",
            "model": end.model,
            "choices": [{**choice, "logprobs": None}],
            "usage": _usage(end.usage),
            **self._extras(end),
        }

    def _extras(self, end: TurnEnd[Any]) -> Json:
        assets = {asset.key: self._links.url(asset) for asset in end.reply.assets}
        return {"degradations": end.degradations, "assets": assets}

    async def _last_chunks(self, end: TurnEnd[Any]) -> list[Json]:
        self._head["model"], calls = end.model, await self._calls(end)
        chunks = []
        if text := self._ending(end, self._has_text):
            chunks.append(self._chunk({"content": text}))
        chunks += [self._chunk({"tool_calls": [{"index": n, **c}]}) for n, c in enumerate(calls)]
        chunks.append({**self._chunk({}, _reason(end, calls)), **self._extras(end)})
        if self._wants_usage:
            chunks.append({**self._chunk({}), "choices": [], "usage": _usage(end.usage)})
        return chunks

    def _chunk(self, delta: Json, reason: str | None = None) -> Json:
        delta, self._role = {**self._role, **delta}, {}
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

    def _ending(self, end: TurnEnd[Any], has_text: bool) -> str:
        """The text that was held back, and a link to each new asset that the text has not named."""
        if self._wants_json:  # which a link would spoil
            fenced = _FENCED.fullmatch(end.text)
            return "" if has_text else fenced[1].strip() if fenced else end.text
        links = [
            f"{'!' * (asset.kind == 'image')}[{asset.key}]({self._links.url(asset)})"
            for asset in end.reply.assets
            if asset.key not in self._links.linked
        ]
        return self._links.flush() + "\n\n".join([""] * bool(has_text and links) + links)

    async def _calls(self, end: TurnEnd[Any]) -> list[Json]:
        deferred = await self._session.deferred() if end.pending else {}
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": to_json(call.arguments).decode()},
            }
            for call, token in deferred.values()
            if token == CLIENT_CALL
        ]


def _reason(end: TurnEnd[Any], calls: Sequence[Json]) -> str:
    if calls:
        return "tool_calls"
    return _REASONS.get(end.finish_reason, "stop")


def _usage(usage: Usage) -> Json | None:
    if usage.total_tokens is None:
        return None
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def error_body(error: TurnError, status: int) -> Json:
    kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    code = "context_length_exceeded" if error.code == "context_overflow" else error.code
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}
