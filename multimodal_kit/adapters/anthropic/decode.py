"""Answers from the Messages API."""

from collections.abc import Iterable, Iterator

from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.encoder import Json, present
from multimodal_kit.events import Delta
from multimodal_kit.messages import FinishReason
from multimodal_kit.usage import Usage

_REASONS: dict[str, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class MessagesDecoder(Decoder):
    def event(self, data: Json) -> Iterable[Delta]:
        match data.get("type"):
            case "content_block_delta":
                return self._delta(data["index"], data["delta"])
            case "content_block_start":
                return self._block(data["index"], data["content_block"])
            case "message_start":
                self._note_usage(data["message"])
            case "message_delta":
                self._note_usage(data)
                if data["delta"].get("stop_reason"):
                    return self._stop(data["delta"])
            case "message_stop":
                self.ended = True
        return ()

    def body(self, data: Json) -> Iterator[Delta]:
        self._note_usage(data)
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
        self.draft.finish_reason = _REASONS.get(data.get("stop_reason") or "", "stop")
        explanation = (data.get("stop_details") or {}).get("explanation")
        said = any(block.kind == "text" for block in self.draft.blocks.values())
        return (self.draft.text("refusal", explanation),) if explanation and not said else ()
