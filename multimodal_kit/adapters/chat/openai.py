"""What OpenAI's two chat APIs share: dialects, files and output schemas."""

from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any, ClassVar

from multimodal_kit.adapters.catalog import OPENAI_MODELS, PDF, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.encoder import Encoder, Json
from multimodal_kit.adapters.hosted import adapter_class
from multimodal_kit.adapters.presets import Preset, split_prefix
from multimodal_kit.messages import IMAGE_TYPES, Attachment, GenerateRequest
from multimodal_kit.protocols import ProviderFile


def billed(usage: Json) -> Decimal | None:
    """What OpenRouter and DeepInfra say that a call cost."""
    cost = usage.get("cost", usage.get("estimated_cost"))
    return Decimal(str(cost)) if isinstance(cost, int | float) else None


class OpenAIAdapter(ChatAdapter):
    default_provider = "openai"
    sibling: ClassVar[str]
    """The name of the adapter for the other API. Some models are served by only one of the two."""

    def other_api(self, request: GenerateRequest) -> type[ChatAdapter] | None:
        media_fits = all(file.mime_type in IMAGE_TYPES | PDF for file in request.media.values())
        fits = media_fits and set(request.output_modalities) == {"text"}
        # Options for this API alone may hold a cap or keep data private, and could not go along.
        has_own_options = any(
            options and split_prefix(prefix) == (self.preset.name, self.api)
            for prefix, options in request.settings.provider_options.items()
        )
        fits = fits and not (request.provider_tools and self.runs_tools)
        return adapter_class(self.sibling) if fits and not has_own_options else None

    def dialect(self, preset: Preset) -> Preset:
        if preset.adapter != "OpenAIChat":  # another vendor's compatible endpoint
            return Preset(preset.name, prices=preset.prices)
        if preset.name != "openai" or self.endpoint.official or is_model(OPENAI_MODELS, self.model):
            return preset
        # Some other server, with its own models.
        return Preset(preset.name, body=preset.body, hides_schema=True)

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> ProviderFile:
        purpose = "assistants" if self.preset.cloud == "azure" else "user_data"
        form = {
            "purpose": "vision" if attachment.mime_type.startswith("image/") else purpose,
            "expires_after[anchor]": "created_at",
            "expires_after[seconds]": int(lifetime.total_seconds()),
        }
        return await self.post_file(attachment, form, lifetime)


class OpenAIEncoder(Encoder):
    def enforceable(
        self, schema: Mapping[str, Any], *, with_tools: bool
    ) -> Mapping[str, Any] | None:
        return schema if self.target.preset.schema_with_tools or not with_tools else None

    def named_schema(self, schema: Mapping[str, Any]) -> Json:
        """OpenAI enforces a schema only in strict mode. Other servers take any as it is."""
        from multimodal_kit.adapters.chat.schemas import closed_schema

        wants_strict = self.target.preset.schema_with_tools
        closed = closed_schema(schema, all_required=True) if wants_strict else None
        if closed is None or closed.get("type") != "object":
            return {"name": "answer", "schema": schema}
        return {"name": "answer", "schema": closed, "strict": True}

    def detail(self) -> str:
        """An image's detail. OpenAI's token formulas are for `high`; its `auto` may cost far more."""
        return "high" if is_model(OPENAI_MODELS, self.target.model) else "auto"
