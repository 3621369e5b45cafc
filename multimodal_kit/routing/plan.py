"""What will run for an input, before it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from multimodal_kit.messages import AssetInfo, Capabilities
from multimodal_kit.protocols import ModelAdapter

StepKind = Literal["asr", "ocr", "llm", "tts"]


@dataclass(frozen=True)
class Step:
    kind: StepKind
    engine: str | None
    """`None` if the step is needed and nothing is set up to do it."""
    key: str | None = None


@dataclass(frozen=True)
class Plan:
    """Stages run one after another; the steps of one stage run together."""

    stages: tuple[tuple[Step, ...], ...]
    models: Sequence[ModelAdapter]
    """The model that is tried first, and then its backups."""
    reason: str
    intent: str | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for step in stage]


def readers_needed(info: AssetInfo, capabilities: Capabilities) -> list[StepKind]:
    """The engines without which the model would get nothing, or only part, of this asset."""
    native = info.mime_type in capabilities.input_types
    needed: list[StepKind] = []
    if (info.kind == "audio" or info.has_audio) and not (native or capabilities.hearing):
        needed.append("asr")
    if info.kind in ("image", "video") and not (native or capabilities.vision):
        needed.append("ocr")
    return needed


def shortfall(model: ModelAdapter, inputs: Sequence[AssetInfo]) -> int:
    """How far a model is from taking the inputs by itself. Less is better."""
    return sum(len(readers_needed(info, model.capabilities)) for info in inputs)
