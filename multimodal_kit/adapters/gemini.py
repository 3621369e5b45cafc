"""The Gemini API's generateContent, and its Files API.

A streamed event has the shape of a whole answer, so one method reads both. The adapters for Gemini's
images and speech use this module's decoder too.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

from multimodal_kit.adapters.catalog import OLD_GEMINI, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.encoder import Encoder, Json, present
from multimodal_kit.adapters.chat.history import HistoryRules, WireMessage, arrange
from multimodal_kit.adapters.hosted import HostedAdapter
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import MediaRejectedError, ProviderError
from multimodal_kit.events import Delta
from multimodal_kit.messages import AnyMediaPart, Attachment, FinishReason, ToolResultPart
from multimodal_kit.net import Base64, Call, Response
from multimodal_kit.protocols import ProviderFile
from multimodal_kit.usage import Usage

DEFAULT_VOICE = "Kore"
_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24576}
_UNSIGNED = "skip_thought_signature_validator"
_FILE_LIFETIME = timedelta(hours=48)
_REASONS: dict[str, FinishReason] = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
}
_REFUSED = (
    r"SAFETY|RECITATION|PROHIBITED|BLOCKLIST|SPII|LANGUAGE|NO_IMAGE|ARMOR|ESCALATION|PUP_|JAILBREAK"
)
_FAILED = r"MALFORMED|UNEXPECTED|TOO_MANY|MISSING|OTHER"
# The fields of a part that are read, or that only describe the others.
_KNOWN_FIELDS = {
    "text",
    "thought",
    "thoughtSignature",
    "functionCall",
    "inlineData",
    "partMetadata",
}


class GeminiDecoder(Decoder):
    def event(self, data: Json) -> Iterator[Delta]:
        self.reported = data.get("usageMetadata") or self.reported
        self.draft.response_id = data.get("responseId") or self.draft.response_id
        if reason := (data.get("promptFeedback") or {}).get("blockReason"):
            self._refuse(reason)
        for candidate in (data.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                yield from self._part(part)
            if reason := candidate.get("finishReason"):
                self._finish(reason, candidate.get("finishMessage"))

    def body(self, data: Json) -> Iterator[Delta]:
        yield from self.event(data)
        if not (data.get("candidates") or self.draft.finish_reason):
            raise KeyError("candidates")

    def usage(self) -> Usage:
        usage = self.reported
        if "promptTokenCount" not in usage:
            return Usage()
        sent, made = (
            {entry.get("modality"): entry.get("tokenCount", 0) for entry in usage.get(side) or ()}
            for side in ("promptTokensDetails", "candidatesTokensDetails")
        )
        thoughts = usage.get("thoughtsTokenCount", 0)
        return Usage(
            input_tokens=usage["promptTokenCount"] + usage.get("toolUsePromptTokenCount", 0),
            output_tokens=usage.get("candidatesTokenCount", 0) + thoughts,
            cached_tokens=usage.get("cachedContentTokenCount", 0),
            reasoning_tokens=thoughts,
            input_image_tokens=sent.get("IMAGE", 0),
            input_audio_tokens=sent.get("AUDIO", 0),
            input_video_tokens=sent.get("VIDEO", 0),
            output_image_tokens=made.get("IMAGE", 0),
            output_audio_tokens=made.get("AUDIO", 0),
        )

    def _part(self, part: Json) -> Iterable[Delta]:
        """A signed part stays a part of its own, since that is where its signature must return."""
        draft, key = self.draft, len(self.draft.blocks)
        text, media = part.get("text"), part.get("inlineData")
        signature = part.get("thoughtSignature")
        kind = "reasoning" if part.get("thought") else "text"
        deltas: Iterable[Delta] = ()
        if call := part.get("functionCall"):
            block = draft.block(key, "call")
            block.id, block.name, block.arguments = call.get("id"), call["name"], call.get("args")
        elif media and (rate := _pcm_rate(media["mimeType"])):
            return draft.pcm(media["data"], rate)
        elif media and kind == "text":  # the others are sketches, made while thinking
            draft.file(key, media["mimeType"], media["data"])
        elif text:
            last = draft.blocks.get(key - 1)
            if last and last.kind == kind and not (signature or last.echo):
                key -= 1
            deltas = (draft.text(key, text) if kind == "text" else draft.reasoning(key, text),)
        elif unknown := part.keys() - _KNOWN_FIELDS:
            draft.drop(min(unknown))
        if signature:
            draft.block(key, kind).echo["thoughtSignature"] = signature
        return deltas

    def _finish(self, reason: str, words: str | None) -> None:
        if re.search(_REFUSED, reason):
            self._refuse(reason)
        elif re.search(_FAILED, reason):
            raise ProviderError(
                f"{self.name} gave up its answer ({reason}): {(words or 'no details')[:1000]}",
                retryable="MISSING" not in reason,
            )
        elif self.draft.finish_reason != "refusal":
            self.draft.end(reason, _REASONS)

    def _refuse(self, reason: str) -> None:
        """Gemini's filters leave no words, so the reason is all that the caller can be told."""
        self.draft.finish_reason = "refusal"
        self.draft.losses.append(f"The provider blocked the answer ({reason}).")


def _pcm_rate(mime_type: str) -> int | None:
    if not mime_type.lower().startswith(("audio/l16", "audio/pcm")):
        return None
    rate = re.search(r"rate=(\d+)", mime_type)
    return int(rate[1]) if rate else 24_000


def model_path(model: str, method: str) -> str:
    return f"models/{quote(model.removeprefix('models/'), safe='@')}:{method}"


def inline_part(media: Attachment) -> Json:
    return {"inlineData": {"mimeType": media.mime_type, "data": Base64(media.data)}}


def speech_config(voice: str) -> Json:
    return {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": voice}}}


class GeminiEncoder(Encoder):
    def encode(self, *, stream: bool) -> Call:
        self._old = is_model(OLD_GEMINI, self.target.model)
        rules = HistoryRules(
            self.target.provider_id,
            strict_turns=True,
            in_result=self._in_result,
            in_answer=self._signed,
        )
        system, turns = arrange(self.request, rules, self.note)
        body = present(
            contents=[self._content(turn) for turn in turns],
            systemInstruction={"parts": [{"text": system}]} if system else None,
            generationConfig=self._config() or None,
            **self._tools(),
            **self.target.preset.body,
        )
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return Call(model_path(self.target.model, method), json=body)

    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        from multimodal_kit.adapters.chat.schemas import rewritten

        if with_tools and is_model(OLD_GEMINI, self.target.model):
            return None
        return rewritten(schema, "gemini")

    def _config(self) -> Json:
        settings, wanted = self.settings, set(self.request.output_modalities)
        offered = self.target.capabilities.output_modalities
        # A speech model gives speech alone, and an image model is asked for images by its name.
        modalities = None
        if "audio" in wanted or "text" not in offered:
            modalities = ["AUDIO"]
        elif "image" in wanted or "image" in offered:
            modalities = ["TEXT", "IMAGE"] if "text" in wanted else ["IMAGE"]
        return present(
            temperature=settings.temperature,
            maxOutputTokens=settings.max_output_tokens,
            stopSequences=list(settings.stop) or None,
            thinkingConfig=self._thinking(),
            responseMimeType=None if self.schema is None else "application/json",
            responseJsonSchema=self.schema,
            responseModalities=modalities,
            speechConfig=speech_config(settings.voice or DEFAULT_VOICE)
            if modalities == ["AUDIO"]
            else None,
        )

    def _thinking(self) -> Json | None:
        if (effort := self.settings.reasoning_effort) is None:
            return None
        shown = {"includeThoughts": effort != "none"}
        if is_model(r"gemini-2", self.target.model):
            return {**shown, "thinkingBudget": _BUDGETS.get(effort, _BUDGETS["high"])}
        return {**shown, "thinkingLevel": "MINIMAL" if effort == "none" else effort.upper()}

    def _tools(self) -> Json:
        declarations = self.functions("parametersJsonSchema")
        if not declarations:
            return {}
        fields: Json = {"tools": [{"functionDeclarations": declarations}]}
        if choice := self.settings.tool_choice:
            mode = {"auto": "AUTO", "none": "NONE", "required": "ANY"}.get(choice)
            config = {"mode": mode} if mode else {"mode": "ANY", "allowedFunctionNames": [choice]}
            fields["toolConfig"] = {"functionCallingConfig": config}
        return fields

    def _content(self, turn: WireMessage) -> Json:
        role, parts = turn
        if role == "tool":
            return {"role": "user", "parts": [self._result(result) for result in parts]}
        if role == "user":
            return {"role": "user", "parts": [self._part(part) for part in parts]}
        written = [self._part(part) | self.own(part) for part in parts]
        first_call = next((part for part in written if "functionCall" in part), None)
        if first_call and not self._old:
            first_call.setdefault("thoughtSignature", _UNSIGNED)
        return {"role": "model", "parts": written}

    def _part(self, part: Any) -> Json:
        match part.type:
            case "text":
                return {"text": part.text}
            case "reasoning":
                return {"text": part.text, "thought": True}
            case "tool_call":
                return {"functionCall": {"id": part.id, "name": part.name, "args": part.arguments}}
        media = self.attachment(part)
        if file := self.files.get(part.key):
            return {"fileData": {"mimeType": media.mime_type, "fileUri": file.uri}}
        return inline_part(media)

    def _result(self, result: ToolResultPart) -> Json:
        response = present(
            id=result.call_id,
            name=result.name,
            response={"error" if result.is_error else "output": result.text},
            parts=[self._part(part) for part in result.content if part.type != "text"] or None,
        )
        return {"functionResponse": response}

    def _in_result(self, part: AnyMediaPart) -> bool:
        inline = part.key not in self.files
        return not self._old and inline and self.attachment(part).mime_type in _IN_RESULTS

    def _signed(self, part: AnyMediaPart) -> bool:
        """A model's turn may hold an image only with the signature that came with it."""
        return bool(self.own(part)) and part.key not in self.files


class GeminiService(HostedAdapter):
    """What the adapters for chat, images and speech share."""

    default_provider = "gemini"
    key_header = "x-goog-api-key"

    def dialect(self, preset: Preset) -> Preset:
        if "aiplatform.googleapis.com" in self.endpoint.base_url:
            return Preset(preset.name)  # Vertex AI has neither `store` nor a Files API
        return preset


class Gemini(GeminiService, ChatAdapter):
    """A Gemini model: text, images, audio, video and PDFs in; text, images and speech out."""

    api = "gemini"
    encoder = GeminiEncoder
    decoder = GeminiDecoder

    def can_upload(self, mime_type: str) -> bool:
        return True

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        """Gemini keeps every file for 48 hours, whatever the `lifetime`."""
        expires_at = datetime.now(UTC) + _FILE_LIFETIME
        finalize = {"x-goog-upload-command": "upload, finalize", "x-goog-upload-offset": "0"}
        address = await self._start_upload(attachment)
        sent = await self.service.send(Call(address, content=attachment.data, headers=finalize))
        with sent.reading() as data:
            file = data["file"]
            name, uri, state = file["name"], file["uri"], file.get("state")
        if state == "PROCESSING":
            answer = await self.service.poll(Call(name, "GET"), lambda r: _state(r) != "PROCESSING")
            state = _state(answer)
        if state == "FAILED":
            raise MediaRejectedError(
                f"{self.id} could not process an uploaded {attachment.mime_type} file. "
                "Check that it plays or opens, or convert it."
            )
        return ProviderFile(account=self.account, id=name, uri=uri, expires_at=expires_at)

    async def _start_upload(self, attachment: Attachment) -> str:
        root, _, version = self.endpoint.base_url.rstrip("/").rpartition("/")
        headers = {
            "x-goog-upload-protocol": "resumable",
            "x-goog-upload-command": "start",
            "x-goog-upload-header-content-length": str(len(attachment.data)),
            "x-goog-upload-header-content-type": attachment.mime_type,
        }
        call = Call(f"{root}/upload/{version}/files", json={"file": {}}, headers=headers)
        address = (await self.service.send(call)).headers.get("x-goog-upload-url")
        if not address:
            raise ProviderError(f"{self.id} gave no address for an upload. Check the base_url.")
        return address


def _state(response: Response) -> object:
    with response.reading() as file:
        return file.get("state")
