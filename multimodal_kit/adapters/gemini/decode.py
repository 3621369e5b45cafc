"""Answers from generateContent. A streamed event has the shape of a whole answer."""

import re
from collections.abc import Iterable, Iterator

from multimodal_kit.adapters.chat.decoder import Decoder
from multimodal_kit.adapters.chat.encoder import Json
from multimodal_kit.errors import ProviderError
from multimodal_kit.events import Delta
from multimodal_kit.usage import Usage

_REFUSED = r"SAFETY|RECITATION|PROHIBITED|BLOCKLIST|SPII|LANGUAGE|NO_IMAGE"
_FAILED = r"MALFORMED|UNEXPECTED|TOO_MANY|MISSING|OTHER"


class GeminiDecoder(Decoder):
    def event(self, data: Json) -> Iterator[Delta]:
        self.reported = data.get("usageMetadata") or self.reported
        if (data.get("promptFeedback") or {}).get("blockReason"):
            self.draft.finish_reason = "refusal"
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
        if signature:
            draft.block(key, kind).echo["thoughtSignature"] = signature
        return deltas

    def _finish(self, reason: str, words: str | None) -> None:
        if re.search(_REFUSED, reason):
            self.draft.finish_reason = "refusal"
        elif re.search(_FAILED, reason):
            raise ProviderError(
                f"{self.name} gave up its answer ({reason}): {(words or 'no details')[:1000]}",
                retryable="MISSING" not in reason,
            )
        else:
            cut = reason in ("MAX_TOKENS", "CONTINUATION")
            self.draft.finish_reason = "length" if cut else "stop"


def _pcm_rate(mime_type: str) -> int | None:
    if not mime_type.lower().startswith(("audio/l16", "audio/pcm")):
        return None
    rate = re.search(r"rate=(\d+)", mime_type)
    return int(rate[1]) if rate else 24_000
