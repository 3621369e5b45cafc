"""The Gemini API's generateContent, and its Files API.

A streamed event has the shape of a whole answer, so one method reads both. The adapters for Gemini's
images and speech use this module's decoder too.

Code and its result are parts of the answer. A search usually is not: it is told of at the end, with
the sources, whose places in the text are counted in bytes of UTF-8.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json

from multimodal_kit.adapters.catalog import OLD_GEMINI, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.encoder import Encoder, Json, present
from multimodal_kit.adapters.chat.history import HistoryRules, WireMessage, arrange
from multimodal_kit.adapters.hosted import HostedAdapter
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.errors import MediaRejectedError, ProviderError
from multimodal_kit.messages import (
    AnyMediaPart,
    Attachment,
    Citation,
    FinishReason,
    ProviderToolPart,
    ToolResultPart,
)
from multimodal_kit.messages.deltas import Delta
from multimodal_kit.net import Base64, Call, Response, Service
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
_STEP_FIELDS = {"executableCode", "codeExecutionResult", "toolCall", "toolResponse"}
_TOOL_FIELDS = {"web_search": "googleSearch", "code_execution": "codeExecution"}


class GeminiDecoder(Decoder):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._groundings: list[Json] = []
        self._last_run = ""
        self._searches = 0
        self._characters = 0
        self._part_starts: list[int] = []
        """For each part that has come, how many characters of the answer came before it."""

    def event(self, data: Json) -> Iterator[Delta]:
        self.reported = data.get("usageMetadata") or self.reported
        self.draft.response_id = data.get("responseId") or self.draft.response_id
        if reason := (data.get("promptFeedback") or {}).get("blockReason"):
            self._refuse(reason)
        for candidate in (data.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                self._part_starts.append(self._characters)
                yield from self._part(part)
            if grounding := candidate.get("groundingMetadata"):
                self._groundings.append(grounding)
            if reason := candidate.get("finishReason"):
                self._finish(reason, candidate.get("finishMessage"))
                if reason == "CONTINUATION":
                    self.draft.pause_token = candidate.get("continuationToken")
            if self._groundings and self.draft.finish_reason:
                yield from self._search()
                self._cite()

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
            web_searches=self._searches,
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
            self._characters += len(text) if kind == "text" else 0
            last = draft.blocks.get(key - 1)
            if last and last.kind == kind and not (signature or last.echo):
                key -= 1
            deltas = (draft.text(key, text) if kind == "text" else draft.reasoning(key, text),)
        elif part.keys() & _STEP_FIELDS:
            return draft.step(key, self._step(part), {"part": part})
        elif unknown := part.keys() - _KNOWN_FIELDS:
            draft.drop(min(unknown))
        if signature:
            draft.block(key, kind).echo["thoughtSignature"] = signature
        return deltas

    def _step(self, part: Json) -> ProviderToolPart:
        (field,) = part.keys() & _STEP_FIELDS
        step, is_call = part[field], field in ("executableCode", "toolCall")
        if is_call or not self._last_run:  # older models give no ids, and a result follows its call
            self._last_run = step.get("id") or _new_run_id()
        id, kind = step.get("id") or self._last_run, step.get("toolType") or "code_execution"
        name = "web_search" if kind.startswith("GOOGLE_SEARCH") else kind.lower()
        if is_call:
            given = step.get("args") or {}
            words = (
                step.get("code") or "\n".join(given.get("queries", ())) or to_json(given).decode()
            )
            return ProviderToolPart(id=id, name=name, input=words)
        failed = step.get("outcome", "OUTCOME_OK") != "OUTCOME_OK"
        return ProviderToolPart(id=id, name=name, output=step.get("output") or "", is_error=failed)

    def _sources(self) -> list[Json]:
        """A stream gives the list in pieces, or repeats all of it so far."""
        chunks: list[Json] = []
        for grounding in self._groundings:
            more = grounding.get("groundingChunks") or []
            chunks = more if more[: len(chunks)] == chunks else chunks + more
        return [next((v for v in chunk.values() if isinstance(v, dict)), {}) for chunk in chunks]

    def _search(self) -> list[Delta]:
        """Count the searches, and give them a step in front, unless they have parts of their own."""
        draft, groundings = self.draft, self._groundings
        queries = dict.fromkeys(q for g in groundings for q in g.get("webSearchQueries") or () if q)
        is_billed_by_prompt = re.search(OLD_GEMINI, self.name)
        self._searches = min(len(queries), 1) if is_billed_by_prompt else len(queries)
        if not queries or any(
            b.step and b.step.name == "web_search" for b in draft.blocks.values()
        ):
            return []
        found = "\n".join(
            f"{s.get('title', '')} {s.get('uri', '')}".strip() for s in self._sources()
        )
        step = ProviderToolPart(
            id=_new_run_id(), name="web_search", input="\n".join(queries), output=found
        )
        # Google's terms ask an application to show these suggestions beside the answer.
        suggestions = [g["searchEntryPoint"] for g in groundings if "searchEntryPoint" in g]
        deltas = draft.step(
            "search", step, {"searchEntryPoint": suggestions[-1] if suggestions else {}}
        )
        draft.blocks = {"search": draft.blocks["search"], **draft.blocks}
        return deltas

    def _cite(self) -> None:
        """Give each text the citations that start in it."""
        blocks = [block for block in self.draft.blocks.values() if block.kind == "text"]
        texts, sources = ["".join(block.pieces) for block in blocks], self._sources()
        whole, starts = "".join(texts), [0, *accumulate(map(len, texts[:-1]))]
        citations: dict[Citation, None] = {}
        for support in (s for g in self._groundings for s in g.get("groundingSupports") or ()):
            span = self._span(whole, support.get("segment") or {})
            for number in support.get("groundingChunkIndices") or ():
                source = sources[number] if number < len(sources) else {}
                if span and (url := source.get("uri")):
                    citations[
                        Citation(start=span[0], end=span[1], url=url, title=source.get("title"))
                    ] = None
                else:
                    self.draft.drop("groundingSupport", "citation")
        for block in blocks:
            block.citations = ()
        for citation in citations:
            index = bisect_right(starts, citation.start) - 1
            blocks[index].citations += (citation.shifted(-starts[index]),)

    def _span(self, whole: str, segment: Json) -> tuple[int, int] | None:
        """Where a segment is in the text, in characters.

        Its bytes are counted from the start of a part, or in a stream from that of the answer. Its
        own words settle which, and find it if neither is right.
        """
        words, index, spans = segment.get("text"), segment.get("partIndex") or 0, []
        for origin in dict.fromkeys([*self._part_starts[index : index + 1], 0]):
            data = whole[origin:].encode()
            start, end = (
                origin + len(data[: segment.get(at) or 0].decode(errors="ignore"))
                for at in ("startIndex", "endIndex")
            )
            if start < end and words in (None, whole[start:end]):
                return start, end
            spans.append(start)
        places = [found.start() for found in re.finditer(re.escape(words), whole)] if words else []
        nearest = min(places, key=lambda place: abs(place - spans[0]), default=None)
        return None if nearest is None else (nearest, nearest + len(words or ""))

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


def _new_run_id() -> str:
    return f"run_{os.urandom(8).hex()}"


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
        self.place_sandbox_files(turns)
        body = present(
            contents=[content for turn in turns if (content := self._content(turn))["parts"]],
            continuationToken=self.pause.token if self.pause else None,
            systemInstruction={"parts": [{"text": system}]} if system else None,
            generationConfig=self._config() or None,
            **self._tools(),
            **self.target.preset.body,
        )
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return Call(model_path(self.target.model, method), json=body)

    def call(self, *, stream: bool) -> Call:
        """Functions and the provider's tools go together only if the answer may show both."""
        call = super().call(stream=stream)
        tools = call.json.get("tools") or ()
        if len(tools) > 1 and self.request.tools and not (self._old or self.target.preset.cloud):
            config = call.json.get("toolConfig", {})
            call.json["toolConfig"] = {"includeServerSideToolInvocations": True, **config}
        return call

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
        tools: list[Json] = [{"functionDeclarations": declarations}] if declarations else []
        names = [tool.name for tool in self.request.provider_tools]
        if names and self.settings.tool_choice != "none":
            declared = self.provider_tools({name: {} for name in names})
            tools += [
                {_TOOL_FIELDS[name]: each} for name, each in zip(names, declared, strict=True)
            ]
        fields: Json = {"tools": tools or None}
        if (choice := self.settings.tool_choice or "") in names:
            self.changes.append(f"tool_choice={choice!r} was left out: Gemini cannot be made to.")
        elif choice and declarations:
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
        written = []
        for part in parts:
            if part.type != "provider_tool":
                written.append(self._part(part) | self.own(part) if part.echo else self._part(part))
            elif "part" in self.own(part):  # a search that was told of at the end has none
                written.append(self.own(part)["part"])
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
        if not preset.cloud and "aiplatform.googleapis.com" in self.endpoint.base_url:
            return Preset(
                preset.name, provider_tools=preset.provider_tools
            )  # Vertex AI has neither `store` nor a Files API
        return preset


class Gemini(GeminiService, ChatAdapter):
    """A Gemini model: text, images, audio, video and PDFs in; text, images and speech out."""

    api = "gemini"
    encoder = GeminiEncoder
    decoder = GeminiDecoder

    @property
    def uploads_for_code(self) -> bool:
        return self.has_files_api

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
