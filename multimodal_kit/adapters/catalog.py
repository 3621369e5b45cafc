"""What known models can do, as data.

Every rule whose pattern matches the start of a model's name applies, and later rules win. Append
to `MODELS` to describe another model.
"""

import re
from typing import Any

from multimodal_kit.messages import IMAGE_TYPES, Capabilities, PatchTokens, TileTokens

PDF = frozenset({"application/pdf"})
WAV_AND_MP3 = frozenset({"audio/wav", "audio/mpeg"})
AUDIO = WAV_AND_MP3 | {"audio/aiff", "audio/aac", "audio/ogg", "audio/flac"}
VIDEO = frozenset({"video/mp4", "video/mpeg", "video/quicktime", "video/webm"})
_STILLS = IMAGE_TYPES - {"image/gif"}
_TEXT_ONLY: dict[str, Any] = {"input_types": frozenset()}

OPENAI_MODELS = r"gpt-(?!oss)|chatgpt|o\d"
OLD_GEMINI = r"gemini-[12]\.|gemma"


def _window(context: int, output: int) -> dict[str, Any]:
    return {"context_tokens": context, "max_output_tokens": output}


MODELS: list[tuple[str, dict[str, Any]]] = [
    (
        OPENAI_MODELS,
        {
            "input_types": IMAGE_TYPES | PDF,
            "max_images": 500,
            "max_image_bytes": 20_000_000,
            "max_request_bytes": 50_000_000,
            "max_upload_bytes": 50_000_000,
            "image_tokens": PatchTokens(multiplier=1.2),
        },
    ),
    (r"(chat)?gpt-4", {**_window(128_000, 16_384), "image_tokens": TileTokens()}),
    (r"gpt-4o-mini", {"image_tokens": TileTokens(2833, 5667)}),
    (r"gpt-4\.1", _window(1_000_000, 32_768)),
    (r"gpt-4\.1-mini", {"image_tokens": PatchTokens(max_patches=6144, multiplier=1.62)}),
    (r"gpt-4\.1-nano", {"image_tokens": PatchTokens(max_patches=1536, multiplier=2.46)}),
    (r"gpt-4-turbo", {"structured_output": False, **_window(128_000, 4_096)}),
    (r"gpt-3|gpt-4(-0|$)", {**_TEXT_ONLY, "structured_output": False, **_window(8_192, 2_048)}),
    (r"o\d", {**_window(200_000, 100_000), "image_tokens": TileTokens(75, 150)}),
    (r"o[13]-mini", _TEXT_ONLY),
    (r"gpt-[5-9]", _window(400_000, 128_000)),
    (r"gpt-5(\.1)?($|-2|-pro|-chat|-codex$)", {"image_tokens": TileTokens(70, 140)}),
    (r"gpt-5-nano", {"image_tokens": PatchTokens(multiplier=1.5)}),
    (r"gpt-5\.2", {"image_tokens": PatchTokens(max_patches=6144, multiplier=1.2)}),
    (r"gpt-(5\.[4-9]|[6-9])(?!.*(mini|nano))", _window(1_000_000, 128_000)),
    (r"gpt-.*chat", _window(128_000, 16_384)),
    (
        r"gpt-.*audio",
        {
            "input_types": WAV_AND_MP3,
            "output_modalities": frozenset({"text", "audio"}),
            "structured_output": False,
            "max_upload_bytes": 0,
            "audio_tokens_per_second": 10,
        },
    ),
    (
        r"claude",
        {
            "input_types": IMAGE_TYPES | PDF,
            **_window(200_000, 32_000),
            "many_images": (20, 2000),
            "max_upload_bytes": 500_000_000,
            "page_tokens": 3_000,
        },
    ),
    (r"claude-3", {"max_output_tokens": 4_096}),
    (r"claude-3|claude-[a-z]+-4($|-0|-20)", {"structured_output": False}),
    (
        r"claude-[a-z]+-(4[-.][6-9]|[5-9])",
        {"context_tokens": 1_000_000, "max_images": 600, "max_pages": 600},
    ),
    (r"claude-[a-z]+-(4[-.][7-9]|[5-9])", {"image_tokens": PatchTokens(28, 4784, 2576)}),
    (
        r"claude-((fable|mythos)-5[-.][1-9]\b|[a-z]+-(5[-.][5-9]\b|[6-9]))",
        {"binds_reasoning": True},
    ),
    (
        r"gemini",
        {
            "input_types": _STILLS | PDF | AUDIO | VIDEO,
            **_window(1_000_000, 65_536),
            "max_images": 3_000,
            "max_request_bytes": 20_000_000,
            "max_upload_bytes": 2_000_000_000,
            "max_pages": 1_000,
            "image_tokens": TileTokens(1120, 0, max_side=3072, max_short_side=3072),
            "audio_tokens_per_second": 25,
            "video_tokens_per_second": 95,
            "page_tokens": 560,
        },
    ),
    (
        r"gemini-[12]\.",
        {
            "image_tokens": TileTokens(0, 258, 768, max_side=3072, max_short_side=3072),
            "audio_tokens_per_second": 32,
            "video_tokens_per_second": 290,
            "page_tokens": 258,
        },
    ),
    (
        r"gemini.*(image|banana)",
        {
            "input_types": _STILLS,
            "output_modalities": frozenset({"text", "image"}),
            "tools": False,
            "structured_output": False,
            "max_images": 14,
            **_window(65_536, 8_192),
        },
    ),
    (
        r"gemini.*tts",
        {
            **_TEXT_ONLY,
            "output_modalities": frozenset({"audio"}),
            "tools": False,
            "structured_output": False,
            **_window(24_576, 16_384),
        },
    ),
    (r"deepseek(?!.*(vision|vl|ocr))|gpt-oss|codestral|(meta-)?llama-?3(?!.*vision)", _TEXT_ONLY),
    (r"voxtral", {"input_types": WAV_AND_MP3, **_window(32_000, 4_096)}),
    (r"doubao-seed", {"input_types": IMAGE_TYPES | {"video/mp4", "video/quicktime"}}),
]


def is_model(pattern: str, model: str) -> bool:
    """Whether the name, without a reseller's `vendor/` prefix, starts with the pattern."""
    return re.match(pattern, model.rpartition("/")[2].lower()) is not None


def known_capabilities(model: str) -> Capabilities:
    """The defaults, for a name that no rule matches."""
    fields: dict[str, Any] = {}
    for pattern, changes in MODELS:
        if is_model(pattern, model):
            fields |= changes
    return Capabilities(**fields)
