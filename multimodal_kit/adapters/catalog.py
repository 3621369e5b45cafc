"""What is known of each hosted model, as one table of rules.

The table decides a model's first request. It will go stale, so it does not have the last word: when
a provider refuses a request, `chat.rejections` works out what to change. A family's broadest rule
describes its newest members, so that a name we have not seen is treated like them.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any, Literal

from multimodal_kit.messages import IMAGE_TYPES, Capabilities, PatchTokens, TileTokens
from multimodal_kit.messages.capabilities import CropTokens, LargestFitTokens

PDF = frozenset({"application/pdf"})
WAV_AND_MP3 = frozenset({"audio/wav", "audio/mpeg"})
AUDIO = WAV_AND_MP3 | {"audio/aiff", "audio/aac", "audio/ogg", "audio/flac"}
VIDEO = frozenset({"video/mp4", "video/mpeg", "video/quicktime", "video/webm"})

OPENAI_MODELS = r"gpt-(?!oss)|chatgpt|o\d"
OLD_GEMINI = r"gemini-[12]\.|gemma"
EFFORTS = ("none", "minimal", "low", "default", "medium", "high", "xhigh", "max")
"""Every provider's words for reasoning effort, from the least to the most."""

When = Literal["always", "unless_reasoning", "never"]


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    """Which settings and schemas a model accepts. By default all are sent as they were given.

    Only the adapters read this. What the rest of the library must know is in `Capabilities`.
    """

    needs_responses: bool = False
    """Whether `"provider:model"` should use the Responses API instead of Chat Completions."""
    efforts: Collection[str] | None = None
    """The values of `reasoning_effort` that it takes: empty if none, `None` if they are unknown."""
    reasons_by_default: bool = False
    adaptive_thinking: bool = False
    """Whether a Claude model takes an effort instead of a budget of tokens."""
    takes_temperature: When = "always"
    max_temperature: float | None = None
    takes_stop: bool = True
    takes_forced_tool_choice: When = "always"
    follows_refs: bool = True
    """Whether it is shown the definitions that a tool's schema refers to."""
    max_schema_unions: int | None = None
    max_schema_optionals: int | None = None
    caches_instructions: bool = True
    """Whether the `instructions` field of the Responses API is part of the cached prefix."""
    search_price: str | None = None
    """The vendor's US dollars for a web search, where no other price is known."""
    sandbox_price: str = "0"
    """The same for starting a sandbox."""


def _token_limits(context: int, output: int, max_input: int | None = None) -> dict[str, Any]:
    return {"context_tokens": context, "max_output_tokens": output, "max_input_tokens": max_input}


_STILLS = IMAGE_TYPES - {"image/gif"}
_ARK_TYPES = IMAGE_TYPES | {"video/mp4", "video/quicktime"}
_TEXT_ONLY: dict[str, Any] = {"input_types": frozenset()}
_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_MAX = (*_LOW_TO_HIGH, "xhigh", "max")
_OPENAI_REASONING: dict[str, Any] = {
    "reasons_by_default": True,
    "takes_temperature": "unless_reasoning",
    "takes_stop": False,
}
_NO_REASONING: dict[str, Any] = {"efforts": (), "reasons_by_default": False}

_BOTH_TOOLS = ("web_search", "code_execution")
_OPENAI_TOOLS: dict[str, Any] = {
    "provider_tools": _BOTH_TOOLS,
    "search_price": "0.01",
    "sandbox_price": "0.03",
}

MODELS: list[tuple[str, dict[str, Any]]] = [
    # OpenAI
    (rf"{OPENAI_MODELS}|(openai|azure):", _OPENAI_TOOLS),
    (
        r"gpt-(3|4($|-)|.*audio|.*search-)|chatgpt|o1|azure:(?!gpt|o\d).*(llama|deepseek|mistral|grok)",
        {"provider_tools": ()},
    ),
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
    (
        r"gpt-[34]|chatgpt",
        {**_token_limits(128_000, 16_384), "image_tokens": TileTokens(), "efforts": ()},
    ),
    (r"gpt-4o-mini", {"image_tokens": TileTokens(2833, 5667)}),
    (r"gpt-4\.1", _token_limits(1_000_000, 32_768)),
    (r"gpt-4\.1-mini", {"image_tokens": PatchTokens(max_patches=6144, multiplier=1.62)}),
    (r"gpt-4\.1-nano", {"image_tokens": PatchTokens(max_patches=1536, multiplier=2.46)}),
    (r"gpt-4-turbo", {"structured_output": False, **_token_limits(128_000, 4_096)}),
    (
        r"gpt-3|gpt-4(-0|$)",
        {**_TEXT_ONLY, "structured_output": False, **_token_limits(8_192, 2_048)},
    ),
    (r"o\d", {**_token_limits(200_000, 100_000), **_OPENAI_REASONING, "efforts": _LOW_TO_HIGH}),
    (r"o[13]", {"image_tokens": TileTokens(75, 150)}),
    (r"o[13]-mini", _TEXT_ONLY),
    (
        r"gpt-([5-9]|daybreak|rosalind)",
        {**_token_limits(1_050_000, 128_000, 922_000), **_OPENAI_REASONING, "efforts": _LOW_TO_MAX},
    ),
    (r"gpt-(6\.[2-9]|[7-9])", {"caches_instructions": False}),
    (r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)", {"efforts": ("none", *_LOW_TO_MAX)}),
    (r"gpt-5\.[2-5]", {"efforts": ("none", *_LOW_TO_HIGH, "xhigh")}),
    (r"gpt-5\.5", _token_limits(1_000_000, 128_000)),
    (r"gpt-5\.1", {"efforts": ("none", *_LOW_TO_HIGH)}),
    (r"gpt-5\.[1-4](?!-pro)", {"reasons_by_default": False}),
    (r"gpt-5($|-)", {"efforts": ("minimal", *_LOW_TO_HIGH)}),
    (r"gpt-[5-9].*-pro", {"efforts": ("medium", "high", "xhigh")}),
    (r"gpt-5-pro", {"efforts": ("high",)}),
    (
        r"gpt-(5($|-|\.[1-3]|.*cyber)|[5-9].*-(mini|nano)|daybreak-red|rosalind)",
        _token_limits(400_000, 128_000, 272_000),
    ),
    (r"gpt-5(\.1)?($|-2|-pro|-chat|-codex$)", {"image_tokens": TileTokens(70, 140)}),
    (r"gpt-5-nano", {"image_tokens": PatchTokens(multiplier=1.5)}),
    (r"gpt-5\.2", {"image_tokens": PatchTokens(max_patches=6144, multiplier=1.2)}),
    (r"gpt-.*-astra", {"image_tokens": PatchTokens(max_side=8000, multiplier=1.2)}),
    (r"gpt-(.*chat|.*search-|5\.3$)", {**_token_limits(128_000, 16_384), "efforts": ()}),
    (
        r"gpt-.*audio",
        {
            **_token_limits(128_000, 16_384),
            **_NO_REASONING,
            "input_types": WAV_AND_MP3,
            "output_modalities": frozenset({"text", "audio"}),
            "structured_output": False,
            "max_upload_bytes": 0,
            "audio_tokens_per_second": 10,
        },
    ),
    # From gpt-5.4 on, Chat Completions refuses tools while the model reasons. A name at Azure is
    # the user's own, so there an unknown one says nothing about the model's age.
    (r"openai:(?!ft:|chatgpt|gpt-[34]|o[134]|gpt-5($|-|\.[1-3]))", {"needs_responses": True}),
    (r"azure:gpt-(5\.[4-9]|[6-9])", {"needs_responses": True}),
    (r"(openai|azure):(gpt|o\d).*-(pro|codex|deep-research)", {"needs_responses": True}),
    (r"bedrock:gpt-", {"needs_responses": True}),
    (r"(openai|azure):.*(audio|-search-)", {"needs_responses": False}),
    # A name that we do not know, at a vendor that runs tools. Its own error will say if it has none.
    (r"anthropic:|gemini:(?!gemma)", {"provider_tools": _BOTH_TOOLS}),
    # Anthropic
    (
        r"claude",
        {
            "input_types": IMAGE_TYPES | PDF,
            **_token_limits(200_000, 32_000),
            "many_images": (20, 2000),
            "max_upload_bytes": 500_000_000,
            "page_tokens": 3_000,
            "image_tokens": LargestFitTokens(28, 1568, 1568),
            "takes_temperature": "unless_reasoning",
            "max_temperature": 1,
            "max_schema_unions": 16,
            "max_schema_optionals": 24,
            "provider_tools": _BOTH_TOOLS,
            "search_price": "0.01",
            "sandbox_price": "0",  # it is billed by the hour, past a free allowance
        },
    ),
    (r"claude-3", {"max_output_tokens": 4_096}),
    (r"claude-(3|[a-z]+-4($|-0|-20))", {"structured_output": False}),
    (
        r"claude-([a-z]+-(4[-.][6-9]|[5-9])|mythos)",
        {
            "context_tokens": 1_000_000,
            "max_images": 600,
            "max_pages": 600,
            "adaptive_thinking": True,
            "efforts": ("none", *_LOW_TO_HIGH, "max"),
        },
    ),
    (
        r"claude-[a-z]+-(4[-.][7-9]|[5-9])",
        {
            "image_tokens": LargestFitTokens(28, 4784, 2576),
            "takes_temperature": "never",
            "efforts": ("none", *_LOW_TO_MAX),
        },
    ),
    (r"claude-(fable|mythos)", {"efforts": _LOW_TO_MAX}),
    (
        r"claude-((fable|mythos)-5[-.][1-9]\b|[a-z]+-(5[-.][5-9]\b|[6-9]))",
        {"binds_reasoning": True, "efforts": _LOW_TO_MAX, "takes_forced_tool_choice": "never"},
    ),
    (r"claude-haiku-5[-.]5", {"takes_forced_tool_choice": "always"}),
    (
        r"claude-[a-z]+-(5[-.][6-9]\b|[6-9])",
        {"max_schema_unions": None, "max_schema_optionals": None},
    ),
    # Google
    (
        r"gemini",
        {
            "input_types": _STILLS | PDF | AUDIO | VIDEO,
            **_token_limits(1_000_000, 65_536),
            "max_images": 3_000,
            "max_request_bytes": 20_000_000,
            "max_upload_bytes": 2_000_000_000,
            "max_pages": 1_000,
            "image_tokens": TileTokens(1120, 0, max_side=3072, max_short_side=3072),
            "audio_tokens_per_second": 25,
            "video_tokens_per_second": 95,
            "page_tokens": 560,
            "coordinates": "thousandths",
            "efforts": _LOW_TO_HIGH,
            "max_temperature": 2,
            "provider_tools": _BOTH_TOOLS,
            "sandbox_types": ("text/csv", "text/xml", "text/plain"),
            "max_sandbox_bytes": 2_000_000,  # its files count as input too
            "search_price": "0.014",
        },
    ),
    (r"gemini-(3\.[6-9]|[4-9])", {"takes_temperature": "never"}),  # it would be ignored
    (r"gemini-3(\.[1-6])?-flash", {"efforts": ("minimal", *_LOW_TO_HIGH)}),
    (r"gemini-3-pro", {"efforts": ("low", "high")}),
    (r"gemini-4-(hydrogen|neon)", {"efforts": (*_LOW_TO_HIGH, "xhigh")}),
    (r"gemini-helium", {"efforts": ("minimal", *_LOW_TO_HIGH, "xhigh")}),
    (
        r"gemini-[12]\.",
        {
            "image_tokens": CropTokens(),
            "audio_tokens_per_second": 32,
            "video_tokens_per_second": 290,
            "page_tokens": 258,
            "search_price": "0.035",
            "mixes_tools": False,
            "efforts": ("none", "minimal", *_LOW_TO_HIGH),
        },
    ),
    (r"gemini-2\.5-pro", {"efforts": ("minimal", *_LOW_TO_HIGH)}),
    (
        r"gemini.*(image|banana)",
        {
            "input_types": _STILLS,
            "output_modalities": frozenset({"text", "image"}),
            "tools": False,
            "structured_output": False,
            "max_images": 14,
            **_token_limits(65_536, 8_192),
        },
    ),
    (r"gemini.*flash.*image|gemini:gemma-4", {"efforts": ("minimal", "high")}),
    (r"gemini.*banana", {"efforts": ("minimal", "medium", "high")}),
    (
        r"gemini.*tts",
        {
            **_TEXT_ONLY,
            "output_modalities": frozenset({"audio"}),
            "tools": False,
            "structured_output": False,
            **_token_limits(24_576, 16_384),
        },
    ),
    (r"gemini.*(image|banana)", {"provider_tools": ("web_search",)}),
    (r"gemini-(1|2\.5.*image|.*tts)", {"provider_tools": ()}),
    (r"gemini-(1|2\.0|2\.5.*image|.*tts)|gemini:gemma-[1-3]", _NO_REASONING),
    (r"gemini:gemma-4", _token_limits(262_144, 32_768)),
    # DeepSeek
    (r"deepseek(?!.*(vision|vl|ocr))", _TEXT_ONLY),
    (r"deepseek-(flash|pro|v[4-9])", _token_limits(1_000_000, 384_000)),
    (r"deepseek-(flash|v(4[-.p][1-9]|[5-9]).*flash)", {"input_types": IMAGE_TYPES}),
    (r"deepseek:deepseek-(chat|reasoner|r1)", _token_limits(64_000, 8_192)),
    (
        r"deepseek:(?!deepseek-chat)",
        {"reasons_by_default": True, "takes_forced_tool_choice": "unless_reasoning"},
    ),
    # Mistral
    (r"mistral-(large|medium|small)|ministral|magistral|devstral", _token_limits(262_144, 32_768)),
    (
        r"mistral-(large|medium|small)-(2[34]|250|3[-.][12])|ministral-(3b|8b-24)",
        _token_limits(128_000, 8_192),
    ),
    (r"mistral-(large-(latest|[4-9])|[5-9]-)", _token_limits(1_000_000, 32_768)),
    (r"mistral-(large-24|code|nemo)|devstral", _TEXT_ONLY),
    (r"codestral", {**_TEXT_ONLY, **_token_limits(256_000, 8_192)}),
    (r"voxtral", {"input_types": WAV_AND_MP3, **_token_limits(32_000, 4_096)}),
    (r"voxtral-mini-26", _token_limits(16_384, 4_096)),
    (r"mistral:", {"max_temperature": 1.5}),
    (r"mistral:(mistral-(small|medium)|magistral)", {"efforts": ("none", "high")}),
    (r"mistral:mistral-large", {"efforts": _LOW_TO_HIGH}),
    (r"mistral:(mistral-\w+-2[345]|(mini|code|dev)stral|(pix|vox)tral)", _NO_REASONING),
    (r"mistral:deepseek", {"efforts": ("none", "low", "high", "xhigh", "max")}),
    (
        r"mistral:(zai-)?glm",
        {"efforts": ("low", "high", "max"), **_token_limits(1_000_000, 128_000)},
    ),
    # xAI
    (
        r"grok",
        {
            "input_types": _STILLS,
            **_token_limits(500_000, 64_000),
            "efforts": _LOW_TO_HIGH,
            "takes_stop": False,
        },
    ),
    (r"grok-4\.7", {"efforts": (*_LOW_TO_HIGH, "xhigh")}),
    (r"grok-(3|4-|4\.3)", {"efforts": ("none", *_LOW_TO_HIGH)}),
    (r"grok-(4\.3|4\.20|4.*fast)", _token_limits(1_000_000, 64_000)),
    (r"grok-(4$|4-0|build-0|code)", _token_limits(256_000, 64_000)),
    (r"grok-(4\.20|build-0|code)", {"efforts": ()}),
    (r"grok-4\.20.*non-reasoning", {"takes_stop": True}),
    (r"grok-2", {**_token_limits(32_768, 8_192), "efforts": ()}),
    (r"grok-3", _token_limits(131_072, 16_384)),
    (r"grok-3-mini", {**_TEXT_ONLY, "efforts": ("none", "low", "high")}),
    (r"xai:.*multi-agent", {"needs_responses": True}),
    # ByteDance
    (
        r"(doubao-)?seed-\d",
        {"input_types": _ARK_TYPES, **_token_limits(256_000, 32_768), "coordinates": "thousandths"},
    ),
    (r"doubao-seed-2-1-(pro|lite)-2609", _token_limits(1_000_000, 32_768)),
    (r"doubao-seed-2-1-lite-2609", {"input_types": _ARK_TYPES | WAV_AND_MP3}),
    (r"doubao-(1[-.]5-)?(pro|lite)", _TEXT_ONLY),
    (r"doubao.*-32k", _token_limits(32_000, 4_096)),
    # Open models, which many providers serve
    (r"gpt-oss", {**_TEXT_ONLY, "efforts": _LOW_TO_HIGH, "follows_refs": False}),
    (r"(meta-)?llama-?3(?!.*vision)|qwen-?3-(\d+b|coder)|minimax-m2", _TEXT_ONLY),
    (r"(zai-)?glm-(4[-.][5-7]|5([-.][1-3])?|latest)$", _TEXT_ONLY),
    (r"(zai-)?glm-5", {"follows_refs": False}),
    (r"qwen-?3(-vl|\.[5-9])|gemma-?4", {"coordinates": "thousandths"}),
    (r"groq:qwen3", {"efforts": ("none", "default")}),
    (r"groq:llama", _NO_REASONING),
    (r"cerebras:qwen-3\.8", _token_limits(65_536, 32_768)),
    (r"cerebras:inkling", _token_limits(262_144, 32_768)),
    (r"cerebras:(kimi-k3|zai-glm-5)", {"efforts": ("low", "high", "max")}),
]
"""Each rule is a pattern and the fields of `Capabilities` and `ModelProfile` that it sets.

A rule applies if its pattern matches the start of the model's name or, when it has a colon, of
`provider:name`. Later rules win, so append to this list to describe another model.
"""

_PROFILE_FIELDS = frozenset(field.name for field in fields(ModelProfile))


def is_model(pattern: str, model: str) -> bool:
    """Whether the name, without a reseller's `vendor/` prefix, starts with the pattern."""
    return re.match(pattern, _bare_name(model)) is not None


def look_up(provider: str, model: str) -> tuple[Capabilities, ModelProfile]:
    """What `MODELS` says of a model. A name that no rule matches gets the defaults."""
    name = _bare_name(model)
    found: dict[str, Any] = {}
    for pattern, changes in MODELS:
        if re.match(pattern, name) or (":" in pattern and re.match(pattern, f"{provider}:{name}")):
            found |= changes
    profile = {field: found.pop(field) for field in _PROFILE_FIELDS & found.keys()}
    return Capabilities(**found), ModelProfile(**profile)


def nearest_effort(wanted: str, offered: Collection[str]) -> str | None:
    """The effort in `offered` that stands in best for `wanted`.

    A low effort is rounded up, so that the model still reasons, and one above "high" is rounded
    down, so that it never costs more than was asked for.
    """
    rank = EFFORTS.index(wanted)
    at_least = [effort for effort in EFFORTS[rank:] if effort in offered]
    at_most = [effort for effort in EFFORTS[rank::-1] if effort in offered]
    preferred = at_most + at_least if rank > EFFORTS.index("high") else at_least + at_most
    return preferred[0] if preferred else None


def _bare_name(model: str) -> str:
    """Without Bedrock's region and vendor in front. Vertex AI puts `@` before a model's date."""
    name = model.rpartition("/")[2].lower().replace("@", "-")
    vendor = re.match(r"([a-z-]+\.)?(anthropic|openai|google|meta|mistral|qwen)\.", name)
    return name[vendor.end() :] if vendor else name
