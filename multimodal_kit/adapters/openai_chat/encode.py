"""Requests to Chat Completions."""

import time
from typing import Any

from multimodal_kit.adapters.catalog import is_model
from multimodal_kit.adapters.chat.encoder import Json, arguments_text, present
from multimodal_kit.adapters.chat.history import Rules, Turn, arrange, call_id, result_text
from multimodal_kit.adapters.chat.openai import OpenAIEncoder
from multimodal_kit.messages import AnyMediaPart, TextPart, ToolCallPart
from multimodal_kit.net import Base64, Call

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatEncoder(OpenAIEncoder):
    def encode(self, *, stream: bool) -> Call:
        preset, settings = self.target.preset, self.settings
        rules = Rules(
            self.target.maker, preset.late_system, preset.strict_turns, in_answer=self._is_kept
        )
        body = present(
            model=self.target.model,
            messages=self._messages(*arrange(self.request, rules, self.note)),
            temperature=self.temperature(),
            stop=list(settings.stop) or None,
            reasoning_effort=self.effort(),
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

    def _messages(self, system: str, turns: list[Turn]) -> list[Json]:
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
        if file := self.files.get(part.key):
            return {"type": "file", "file": {"file_id": file.id}}
        media = self.attachment(part)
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
