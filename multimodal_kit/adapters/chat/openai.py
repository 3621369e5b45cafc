"""What OpenAI's two chat APIs share: dialects, files and output schemas."""

from collections.abc import Mapping
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from multimodal_kit.adapters.catalog import OPENAI_MODELS, is_model
from multimodal_kit.adapters.chat.adapter import ChatAdapter
from multimodal_kit.adapters.chat.encoder import Encoder, Json
from multimodal_kit.adapters.presets import Preset
from multimodal_kit.messages import Attachment

if TYPE_CHECKING:
    from multimodal_kit.protocols import ProviderFile


NEVER_REASONS = r"gpt-([34]|audio|.*chat)|chatgpt"


def billed(usage: Json) -> Decimal | None:
    """What OpenRouter and DeepInfra say that a call cost."""
    cost = usage.get("cost", usage.get("estimated_cost"))
    return Decimal(str(cost)) if isinstance(cost, int | float) else None


class OpenAIAdapter(ChatAdapter):
    default_provider = "openai"

    def dialect(self, preset: Preset) -> Preset:
        if preset.adapter != "OpenAIChat":  # another vendor's compatible endpoint
            return Preset(preset.name, prices=preset.prices)
        if preset.name != "openai" or self.endpoint.official or is_model(OPENAI_MODELS, self.model):
            return preset
        return Preset(preset.name, body=preset.body)  # some other server, with its own models

    async def upload_file(self, attachment: Attachment, lifetime: timedelta) -> "ProviderFile":
        form = {
            "purpose": "vision" if attachment.mime_type.startswith("image/") else "user_data",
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
        from multimodal_kit.adapters.chat.encoder import closed_schema

        wants_strict = self.target.preset.schema_with_tools
        closed = closed_schema(schema, all_required=True) if wants_strict else None
        if closed is None or "$ref" in closed:
            return {"name": "answer", "schema": schema}
        return {"name": "answer", "schema": closed, "strict": True}

    def effort(self) -> str | None:
        """OpenAI's models refuse an effort below their lowest, and some refuse any."""
        effort, model = self.settings.reasoning_effort, self.target.model
        if effort is None or is_model(NEVER_REASONS, model):
            return None
        if effort in ("none", "minimal") and is_model(r"gpt-5($|-)", model):
            return "minimal"
        too_low = r"o\d" if effort == "none" else r"o\d|gpt-[5-9]"
        return "low" if effort in ("none", "minimal") and is_model(too_low, model) else effort

    def temperature(self) -> float | None:
        """OpenAI's models refuse one while they reason."""
        temperature, effort = self.settings.temperature, self.effort()
        if temperature is None or effort == "none":
            return temperature
        reasoning = r"o\d|gpt-[5-9]" if effort else r"o\d|gpt-(5($|-)|5\.[5-9]|[6-9])"
        return None if is_model(reasoning, self.target.model) else temperature

    def detail(self) -> str:
        """`auto` means no shrinking on the newest models; the token formulas are for `high`."""
        return "high" if is_model(OPENAI_MODELS, self.target.model) else "auto"
