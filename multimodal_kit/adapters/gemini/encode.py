"""Requests to generateContent."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from multimodal_kit.adapters.catalog import OLD_GEMINI, is_model
from multimodal_kit.adapters.chat.encoder import Encoder, Json, present
from multimodal_kit.adapters.chat.history import Rules, Turn, arrange
from multimodal_kit.messages import AnyMediaPart, Attachment, ToolResultPart
from multimodal_kit.net import Base64, Call

DEFAULT_VOICE = "Kore"
_IN_RESULTS = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192, "high": 24576}
_NEVER_THINKS = r"gemini-(1|2\.0|2\.5.*image)|.*tts|gemma-[1-3]"
_UNSIGNED = "skip_thought_signature_validator"


def model_path(model: str, method: str) -> str:
    return f"models/{quote(model.removeprefix('models/'), safe='@')}:{method}"


def inline_part(media: Attachment) -> Json:
    return {"inlineData": {"mimeType": media.mime_type, "data": Base64(media.data)}}


def speech_config(voice: str) -> Json:
    return {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": voice}}}


class GeminiEncoder(Encoder):
    def encode(self, *, stream: bool) -> Call:
        self._old = is_model(OLD_GEMINI, self.target.model)
        rules = Rules(
            self.target.maker, strict_turns=True, in_result=self._in_result, in_answer=self._signed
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
        return None if with_tools and is_model(OLD_GEMINI, self.target.model) else schema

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
        effort, model = self.settings.reasoning_effort, self.target.model
        if effort is None or is_model(_NEVER_THINKS, model):
            return None
        shown, pro = {"includeThoughts": effort != "none"}, "-pro" in model
        if is_model(r"gemini-2", model):
            budget = _BUDGETS.get(effort, _BUDGETS["high"])
            return {**shown, "thinkingBudget": max(budget, 128) if pro else budget}
        if effort in ("none", "minimal"):  # a Pro model cannot think less than "low"
            effort = "low" if pro else "minimal"
        return {**shown, "thinkingLevel": effort.upper()}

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

    def _content(self, turn: Turn) -> Json:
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
