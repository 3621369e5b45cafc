"""Answers from the Responses API."""

from collections.abc import Iterable, Iterator

from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.draft import Answer
from multimodal_kit.adapters.chat.encoder import Json, present
from multimodal_kit.adapters.chat.openai import billed
from multimodal_kit.events import Delta, ReasoningDelta, TextDelta
from multimodal_kit.messages import GenerateRequest
from multimodal_kit.net import Service
from multimodal_kit.usage import Usage


class ResponsesDecoder(Decoder):
    """Deltas are only passed on. The answer is made from whole items, which come later."""

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._items: list[Json] = []
        self._streamed_text = False

    def event(self, data: Json) -> Iterable[Delta]:
        match data.get("type"):
            case "response.output_text.delta" | "response.refusal.delta" if data["delta"]:
                self._streamed_text = True
                return (TextDelta(text=data["delta"]),)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return (ReasoningDelta(text=data["delta"]),)
            case "response.reasoning_summary_part.added" if data.get("summary_index"):
                return (ReasoningDelta(text="\n\n"),)
            case "response.output_item.done":
                self._items.append(data["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.ended = True
                deltas = list(self.body(data["response"]))
                return () if self._streamed_text else [d for d in deltas if d.type == "text_delta"]
            case "error":
                self.failed(data)
        return ()

    def body(self, data: Json) -> Iterator[Delta]:
        self.reported = data.get("usage") or {}
        if data.get("error") or data.get("status") in ("failed", "cancelled"):
            raise self.failure(data.get("error") or f"the response {data['status']}")
        self.draft.finish_reason = "stop"
        items = data.get("output") or ()
        for index, item in enumerate(items if len(items) > len(self._items) else self._items):
            yield from self._item(index, item)
        if data.get("status") == "incomplete":
            filtered = (data.get("incomplete_details") or {}).get("reason") == "content_filter"
            self.draft.finish_reason = "refusal" if filtered else "length"
        elif "output" not in data and not self._items:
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
        )

    async def finish(self, request: GenerateRequest, maker: str) -> tuple[Answer, Usage]:
        (message, media, reason), usage = await super().finish(request, maker)
        cap = request.settings.max_output_tokens
        # llama.cpp calls an answer complete even when the cap has cut it.
        cut = cap is not None and usage.output_tokens == cap
        return (message, media, "length" if cut else reason), usage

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
                if text := part.get("text") or part.get("refusal"):
                    yield self.draft.text(index, text)
                    self.draft.blocks[index].echo = echo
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
