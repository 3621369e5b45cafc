"""Chat Completions: OpenAI's, and that of the many services that copy it.

Each copy differs a little. A `Preset` says how to write for one. The decoder has no presets, and
accepts every dialect at once, because a reseller answers in that of whoever served the call.
"""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json

from multimodal_kit.adapters.catalog import PDF, WAV_AND_MP3, is_model
from multimodal_kit.adapters.chat.decoder import SPEECH, Decoder, DraftPart
from multimodal_kit.adapters.chat.encoder import Json, arguments_text, present
from multimodal_kit.adapters.chat.history import (
    HistoryRules,
    WireMessage,
    arrange,
    call_id,
    result_text,
)
from multimodal_kit.adapters.chat.openai import OpenAIAdapter, OpenAIEncoder, billed
from multimodal_kit.messages import (
    AnyMediaPart,
    FinishReason,
    GenerateRequest,
    TextPart,
    ToolCallPart,
)
from multimodal_kit.messages.deltas import Delta
from multimodal_kit.net import Base64, Call, Service
from multimodal_kit.usage import Usage

_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive", "safety"), "refusal"),
}
_FAILURES = ("error", "abort", "insufficient_system_resource")
_SAMPLE_RATE = 24_000


class ChatDecoder(Decoder):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._calls: dict[int | None, DraftPart] = {}
        self._refused = False
        self._annotations: list[Json] = []

    def event(self, data: Json) -> Iterable[Delta]:
        self._note_usage(data)
        if not self.draft.response_id:
            self.draft.response_id = data.get("id") or None
        if not (choices := data.get("choices")):
            return ()
        choice = choices[0]
        delta = choice.get("delta") or {}
        if choice.get("index"):  # only the first of several candidates is read
            return ()
        if len(delta) == 1 and not choice.get("finish_reason"):  # nearly every event
            text = delta.get("content")
            if text and type(text) is str:
                return (self.draft.text("text", text),)
        return self._choice(choice, delta, streamed=True)

    def body(self, data: Json) -> Iterable[Delta]:
        self._note_usage(data)
        self.draft.response_id = data.get("id") or None
        choice = data["choices"][0]
        return self._choice(choice, choice["message"], streamed=False)

    def closed(self) -> None:
        self.ended = bool(self.draft.blocks or self.draft.finish_reason)
        if self._refused and not self.draft.finish_reason:
            self.draft.finish_reason = "refusal"

    def failed(self, data: Json) -> None:
        self._note_usage(data)
        super().failed(data)

    def usage(self) -> Usage:
        usage = self.reported
        sent, made = usage.get("prompt_tokens"), usage.get("completion_tokens")
        inputs = usage.get("prompt_tokens_details") or {}
        outputs = usage.get("completion_tokens_details") or {}
        reasoning = outputs.get("reasoning_tokens") or 0
        # Some services leave audio or reasoning out of the parts, though not out of the total.
        surplus = (
            0 if sent is None or made is None else (usage.get("total_tokens") or 0) - sent - made
        )
        if surplus > 0 and surplus == inputs.get("audio_tokens"):
            sent = usage["prompt_tokens"] + surplus
        elif surplus > 0:
            made, reasoning = usage["completion_tokens"] + surplus, reasoning or surplus
        return Usage(
            input_tokens=sent,
            output_tokens=made,
            cost=billed(usage),
            cached_tokens=inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
            cache_write_tokens=inputs.get("cache_write_tokens") or 0,
            reasoning_tokens=reasoning,
            input_image_tokens=inputs.get("image_tokens") or 0,
            input_audio_tokens=inputs.get("audio_tokens") or 0,
            input_video_tokens=inputs.get("video_tokens") or 0,
            output_image_tokens=outputs.get("image_tokens") or 0,
            output_audio_tokens=outputs.get("audio_tokens") or 0,
        )

    def _note_usage(self, data: Json) -> None:
        if usage := data.get("usage") or ("x_groq" in data and data["x_groq"].get("usage")):
            self.reported = usage

    def _choice(self, choice: Json, message: Json, *, streamed: bool) -> Iterator[Delta]:
        yield from self._reasoning(message)
        yield from self._content(message.get("content"))
        if refusal := message.get("refusal"):
            self._refused = True
            yield self.draft.text("text", refusal)
        if audio := message.get("audio"):
            yield from self._audio(audio, streamed)
        for image in message.get("images") or ():
            url = image["image_url"]["url"]
            header = url[: url.index(";base64,")]
            mime_type, start = header.removeprefix("data:"), len(f"{header};base64,")
            self.draft.file(len(self.draft.blocks), mime_type, url, start)
        for call in message.get("tool_calls") or ():
            self._call(call, streamed)
        self._annotations += message.get("annotations") or ()
        reason = choice.get("finish_reason")
        if self._annotations and (self.draft.finish_reason or reason or not streamed):
            self._cite()
        if choice.get("error") or reason in _FAILURES:
            raise self.failure(choice.get("error") or f"the answer ended with {reason!r}")
        # Some servers follow the real reason with "stop", on the chunk that brings the usage.
        if (reason or not streamed) and self.draft.finish_reason in (None, "stop", "tool_calls"):
            refused = self._refused and reason != "length"  # a refusal's own reason is "stop"
            self.draft.end("refusal" if refused else (reason or "stop").lower(), _REASONS)

    def _cite(self) -> None:
        """The sources of a model that searches by itself. They may come before their text."""
        length = sum(map(len, self.draft.block("text", "text").pieces))
        annotations, self._annotations = self._annotations, []
        for source in filter(None, (each.get("url_citation") for each in annotations)):
            self.draft.cite("text", source, 0, length)

    def _content(self, content: Any) -> Iterator[Delta]:
        if isinstance(content, str):
            content = [{"text": content}]
        for chunk in content or ():
            if "text" not in chunk and "thinking" not in chunk:
                self.draft.drop(chunk.get("type"))
            if text := chunk.get("text"):
                yield self.draft.text("text", text)
            for thought in chunk.get("thinking") or ():
                if text := thought.get("text"):
                    yield self.draft.reasoning("reasoning", text)

    def _reasoning(self, message: Json) -> Iterator[Delta]:
        if text := message.get("reasoning_content"):
            yield self.draft.reasoning("reasoning", text)
            self.draft.blocks["reasoning"].echo["text_field"] = "reasoning_content"
        elif text := message.get("reasoning"):
            yield self.draft.reasoning("reasoning", text)
        for name in ("encrypted_content", "extra_content"):
            if value := message.get(name):
                self._echoed()[name] = value
        for detail in message.get("reasoning_details") or ():
            _join_detail(self._echoed().setdefault("reasoning_details", []), detail)

    def _echoed(self) -> Json:
        """Fields that go back on the assistant message as they came."""
        if "reasoning" not in self.draft.blocks:  # it leads, even if it is told of last
            self.draft.blocks = {"reasoning": DraftPart("reasoning"), **self.draft.blocks}
        fields: Json = self.draft.blocks["reasoning"].echo.setdefault("fields", {})
        return fields

    def _audio(self, audio: Json, streamed: bool) -> Iterator[Delta]:
        if transcript := audio.get("transcript"):
            yield self.draft.text("text", transcript)
        if streamed:
            yield from self.draft.pcm(audio.get("data") or "", _SAMPLE_RATE)
        else:
            file = self.draft.file(SPEECH, "audio/mpeg", audio.get("data") or "")
            if file.data[0].startswith(b"RIFF"):
                file.mime_type = "audio/wav"
        kept = {name: audio[name] for name in ("id", "expires_at") if audio.get(name)}
        self.draft.blocks[SPEECH].echo |= kept

    def _call(self, piece: Json, streamed: bool) -> None:
        index, function = piece.get("index"), piece.get("function") or {}
        new_id, name = piece.get("id"), function.get("name")
        block = self._calls.get(index) if streamed else None
        # Some servers number every call 0, or none at all; then a new name starts a new call.
        if block is None or (name and block.name and _is_another(block, new_id)):
            block = self._calls[index] = self.draft.block(len(self.draft.blocks), "call")
        block.id, block.name = block.id or new_id or "", block.name or name or ""
        arguments = function.get("arguments")
        if isinstance(arguments, str):
            block.pieces.append(arguments)
        elif arguments:
            block.arguments = arguments
        if extra := piece.get("extra_content"):
            block.echo["extra_content"] = extra


def _is_another(call: DraftPart, new_id: str | None) -> bool:
    """Whether a piece that gives a name again starts a new call, or goes on with `call`."""
    if new_id and new_id == call.id:
        return False
    if call.arguments is not None or (new_id and not any(call.pieces)):
        return True
    try:
        from_json("".join(call.pieces))
    except ValueError:
        return False
    return True


def _join_detail(details: list[Json], piece: Json) -> None:
    """OpenRouter streams each reasoning block in pieces, and wants it back whole."""
    last = details[-1] if details else {}
    same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
    if not details or not same or "data" in piece:
        details.append(dict(piece))
        return
    for name, value in piece.items():
        if name in ("text", "summary"):
            last[name] = (last.get(name) or "") + (value or "")
        elif value:
            last[name] = value


_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatEncoder(OpenAIEncoder):
    def encode(self, *, stream: bool) -> Call:
        preset, settings = self.target.preset, self.settings
        rules = HistoryRules(
            self.target.provider_id,
            preset.late_system,
            preset.strict_turns,
            in_answer=self._is_kept,
        )
        body = present(
            model=self.target.model,
            messages=self._messages(*arrange(self.request, rules, self.note)),
            temperature=settings.temperature,
            stop=list(settings.stop) or None,
            reasoning_effort=settings.reasoning_effort,
            **{preset.max_tokens_field: settings.max_output_tokens},
        )
        body |= {**preset.body, **self._tools(), **self._output(stream)}
        if self.target.cache and self.target.model.startswith(preset.cache_marked_models):
            body["cache_control"] = {"type": "ephemeral"}
        if stream:
            body["stream"] = True
            if preset.stream_options:
                body["stream_options"] = {"include_usage": True}
        return Call("chat/completions", json=body)

    def _tools(self) -> Json:
        tools = [{"type": "function", "function": each} for each in self.functions()]
        choice: Any = self.settings.tool_choice
        if choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        return present(tools=tools, tool_choice=choice) if tools else {}

    def _output(self, stream: bool) -> Json:
        fields: Json = {}
        if self.schema is not None:
            named = self.named_schema(self.schema)
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        if "audio" in self.request.output_modalities:
            voice = self.settings.voice or "alloy"
            fields["modalities"] = ["text", "audio"]
            fields["audio"] = {"voice": voice, "format": "pcm16" if stream else "wav"}
        elif "image" in self.request.output_modalities:
            fields["modalities"] = ["text", "image"]
        return fields

    def _messages(self, system: str, turns: list[WireMessage]) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for role, parts in turns:
            if role == "tool":
                messages += [
                    {"role": role, "tool_call_id": self._id(r.call_id), "content": result_text(r)}
                    for r in parts
                ]
                continue
            if self.target.preset.strict_turns and role == "user" and _follows_tool(messages):
                messages.append({"role": "assistant", "content": "Noted."})
            if len(parts) == 1 and type(parts[0]) is TextPart and not parts[0].echo:
                messages.append({"role": role, "content": parts[0].text})
            elif role == "assistant":
                messages.append(self._answer(parts))
            elif all(part.type == "text" for part in parts):  # text-only models want a string
                messages.append({"role": role, "content": "\n\n".join(p.text for p in parts)})
            else:
                messages.append({"role": role, "content": [self._part(part) for part in parts]})
        return messages

    def _answer(self, parts: list[Any]) -> Json:
        text = "".join([part.text for part in parts if part.type == "text"])
        message: Json = {"role": "assistant", "content": text or None}
        calls = [self._call(part) for part in parts if part.type == "tool_call"]
        for part in parts:
            echo = self.own(part)
            if part.type == "audio":
                message["audio"] = {"id": echo["id"]}
            elif part.type == "reasoning":
                message |= echo.get("fields", {})
                if calls and "text_field" in echo:  # it is wanted back only in tool loops
                    message[echo["text_field"]] = part.text
        if calls:
            message["tool_calls"] = calls
            self._stand_in_for_reasoning(message)
        return message

    def _stand_in_for_reasoning(self, message: Json) -> None:
        """Some models refuse a call without its reasoning, and another model's has none."""
        provider = self.target.preset.name
        if provider == "deepseek":
            message.setdefault("reasoning_content", "")
        elif provider == "gemini" and not is_model(r"gemini-[12]\.", self.target.model):
            message["tool_calls"][0].setdefault("extra_content", _UNSIGNED)

    def _call(self, call: ToolCallPart) -> Json:
        function = {"name": call.name, "arguments": arguments_text(call)}
        fields = {"id": self._id(call.id), "type": "function", "function": function}
        return fields | self.own(call)

    def _id(self, original: str) -> str:
        return call_id(original, short=self.target.preset.short_call_ids)

    def _is_kept(self, part: AnyMediaPart) -> bool:
        """The provider keeps its own speech for a while, under an id."""
        expires_at: float = self.own(part).get("expires_at") or 0
        return part.type == "audio" and expires_at > time.time() + 60

    def _part(self, part: TextPart | AnyMediaPart) -> Json:
        if part.type == "text":
            return {"type": "text", "text": part.text}
        media = self.attachment(part)
        if media.mime_type in PDF and (file := self.files.get(part.key)):
            return {"type": "file", "file": {"file_id": file.id}}
        url, kind = Base64(media.data, media.mime_type), media.mime_type.partition("/")[0]
        if kind == "image":
            detail = {"detail": "high"} if self.detail() == "high" else {}
            return {"type": "image_url", "image_url": {"url": url, **detail}}
        if kind == "video":
            return {"type": "video_url", "video_url": {"url": url}}
        if media.mime_type in _AUDIO_FORMATS:
            audio = {"data": Base64(media.data), "format": _AUDIO_FORMATS[media.mime_type]}
            return {"type": "input_audio", "input_audio": audio}
        if media.mime_type != "application/pdf":
            raise self.unsupported(part)
        if self.target.preset.document_urls:
            return {"type": "document_url", "document_url": url}
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}


def _follows_tool(messages: list[Json]) -> bool:
    return bool(messages) and messages[-1]["role"] == "tool"


class OpenAIChat(OpenAIAdapter):
    """A model behind Chat Completions. Name a `provider`, or give any server's `base_url`."""

    api = "openai-chat"
    sibling = "OpenAIResponses"
    encoder = ChatEncoder
    decoder = ChatDecoder
    runs_tools = False

    def needs_other_api(self, request: GenerateRequest) -> bool:
        if request.provider_tools or not self.capabilities.provider_tools:
            return bool(request.provider_tools)
        added = request.settings.provider_options.get(self.preset.name, {}).get("tools") or ()
        return any(tool.get("type") not in ("function", "custom") for tool in added)

    def carries(self, mime_type: str) -> bool:
        if mime_type.startswith("video/"):
            return self.preset.video
        return mime_type.startswith("image/") or mime_type in PDF | WAV_AND_MP3

    def can_upload(self, mime_type: str) -> bool:
        return mime_type in PDF
