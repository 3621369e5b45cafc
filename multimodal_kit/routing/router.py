"""Which models and engines run for an input.

The router only plans: it orders the models by how well each takes the turn's media, and by the
user's intent if it has a classifier. `_fallback.py` then tries them in that order.
"""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple, Self, get_args

from pydantic_core import from_json, to_json

from multimodal_kit import adapters, tracing
from multimodal_kit._tasks import maybe_await
from multimodal_kit.errors import ConfigurationError, ProviderError
from multimodal_kit.messages import AssetInfo, Capabilities, GenerateRequest, Message, Modality
from multimodal_kit.protocols import (
    Engines,
    ModelAdapter,
    OcrEngine,
    Speaker,
    Transcriber,
    close_adapter,
    engines_of,
)
from multimodal_kit.usage import Usage

_MAX_TEXT = 4000
_Answer = str | tuple[str, float] | None
Classifier = Callable[[str], _Answer | Awaitable[_Answer]]
"""From the user's words to an intent's name, alone or with a confidence from 0 to 1."""


class Guess(NamedTuple):
    intent: str | None
    confidence: float = 1
    usage: Usage | None = None


async def classify(classifier: Classifier | ModelAdapter, text: str, names: Sequence[str]) -> Guess:
    if callable(classifier):
        answer: _Answer = await maybe_await(classifier(text))
        return Guess(*answer) if isinstance(answer, tuple) else Guess(answer)
    fields = {
        "intent": {"type": "string", "enum": [*names, "other"]},
        "confidence": {"type": "number"},
    }
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    task = f"Classify the user's message, with a confidence from 0 to 1, as JSON: {to_json(schema).decode()}"
    request = GenerateRequest(
        [Message.system(task), Message.user(text[:_MAX_TEXT])],
        output_schema=schema,
    )
    response = await classifier.generate(request)
    try:
        found = from_json(response.message.text)
        return Guess(str(found["intent"]), float(found["confidence"]), response.usage)
    except (ValueError, KeyError, TypeError):
        return Guess(None, 0, response.usage)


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


Models = ModelAdapter | str | Sequence[ModelAdapter | str]


class ModalityRouter:
    """Plans each turn from its media, the wanted output and the models' capabilities.

    Among `models`, those that take the input as it is come first, and otherwise the order stands.
    The rest are backups. One that is rate-limited or down goes last for `rest` seconds.

    With `intents`, `classifier` picks the models to put in front of them, if it is at least
    `threshold` sure. With `parallel`, a turn's transcription and OCR steps run together.
    """

    def __init__(
        self,
        models: Models,
        *,
        transcriber: Transcriber | None = None,
        ocr: OcrEngine | None = None,
        speaker: Speaker | None = None,
        intents: Mapping[str, Models] | None = None,
        classifier: Classifier | ModelAdapter | None = None,
        threshold: float = 0.5,
        parallel: bool = False,
        rest: float = 30,
    ) -> None:
        if bool(intents) != (classifier is not None):
            raise ConfigurationError("Intent routing needs both intents= and classifier=.")
        for name, engine, method in (
            ("ocr", ocr, "read"),
            ("transcriber", transcriber, "transcribe"),
            ("speaker", speaker, "synthesize"),
        ):
            is_model = isinstance(engine, str) or hasattr(engine, "generate")
            if is_model and not hasattr(engine, method):
                raise ConfigurationError(
                    f"{name}= takes an engine with a {method} method, not a chat model or a name. "
                    "multimodal_kit.adapters has local and hosted ones."
                )
        self._owned: list[ModelAdapter] = []
        self.models = self._resolve(models)
        self.intents = {name: self._resolve(chosen) for name, chosen in (intents or {}).items()}
        self.transcriber, self.ocr, self.speaker = transcriber, ocr, speaker
        self.parallel = parallel
        self._classifier, self._threshold, self._rest = classifier, threshold, rest
        self._cooldown_until: dict[int, float] = {}

    async def plan(
        self,
        text: str = "",
        media: Sequence[AssetInfo] = (),
        *,
        output_modalities: Sequence[Modality] = ("text",),
        tools: bool = False,
        earlier: Sequence[AssetInfo] = (),
        charge: Callable[[Usage], None] | None = None,
    ) -> Plan:
        """What would run. `earlier` media, which a follow-up may be about, only sways the choice.

        With `tools`, models that cannot call them are passed over.
        """
        intent = await self._intent(text, charge) if self.intents and text.strip() else None
        listed = list(
            {id(m): m for m in [*self.intents.get(intent or "", ()), *self.models]}.values()
        )
        if tools:
            listed = [model for model in listed if model.capabilities.tools] or listed
        capable = self._capable_models(listed, output_modalities)
        capable.sort(key=lambda model: shortfall(model, media or earlier))
        first = capable[0]
        if first is not listed[0]:
            reason = f"{listed[0].id} cannot take or give this media as it is"
        else:
            reason = f"the intent is {intent}" if intent else "the first model"
        # Text can stand in for speech, as a last resort, but not for an image.
        rest = [] if "image" in output_modalities else [m for m in listed if m not in capable]
        return Plan(self._stages(first, media, output_modalities), capable + rest, reason, intent)

    def check_outputs(self, output_modalities: Sequence[Modality]) -> None:
        """Raise `ConfigurationError` if no model, with its speaker, can give these."""
        self._capable_models([*self.models, *chain(*self.intents.values())], output_modalities)

    def engines_for(self, model: ModelAdapter) -> Engines:
        """The router's engines, and the model's own where the router has none."""
        return engines_of(model, Engines(self.ocr, self.transcriber, self.speaker))

    def transcriber_for(self, model: ModelAdapter) -> Transcriber | None:
        return self.engines_for(model).transcriber

    def ocr_for(self, model: ModelAdapter) -> OcrEngine | None:
        return self.engines_for(model).ocr

    def speaker_for(self, model: ModelAdapter) -> Speaker | None:
        return self.engines_for(model).speaker

    def in_cooldown(self, model: ModelAdapter) -> bool:
        return self._cooldown_until.get(id(model), 0) > time.monotonic()

    def start_cooldown(self, model: ModelAdapter, at_least: float | None) -> None:
        self._cooldown_until[id(model)] = time.monotonic() + max(self._rest, at_least or 0)

    async def aclose(self) -> None:
        """Close the adapters that were made here from names."""
        for model in self._owned:
            await close_adapter(model)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _resolve(self, models: Models) -> list[ModelAdapter]:
        listed = [models] if isinstance(models, str) or not isinstance(models, Sequence) else models
        if not listed:
            raise ConfigurationError("Name at least one model, such as 'openai:NAME' or 'local'.")
        return [self._adapter(model) for model in listed]

    def _adapter(self, model: ModelAdapter | str) -> ModelAdapter:
        if isinstance(model, str):
            self._owned.append(adapters.resolve_model(model))
            return self._owned[-1]
        if not hasattr(model, "generate"):
            raise TypeError(
                f"A model is an adapter or 'provider:name', not {type(model).__name__}."
            )
        return model

    def _capable_models(
        self, models: Sequence[ModelAdapter], outputs: Sequence[Modality]
    ) -> list[ModelAdapter]:
        if capable := [model for model in models if not self._lacks(model, outputs)]:
            return capable
        missing = " or ".join(self._lacks(models[0], outputs))
        offered = [x for x in get_args(Modality) if not all(self._lacks(m, [x]) for m in models)]
        raise ConfigurationError(
            f"{models[0].id} cannot give {missing} output, and output_modalities can hold: "
            f"{', '.join(offered)}. For audio, add speaker=adapters.LocalSpeaker() to Agent(...); "
            "for images, use an image tool."
        )

    def _lacks(self, model: ModelAdapter, outputs: Sequence[Modality]) -> list[Modality]:
        own = model.capabilities.output_modalities
        missing = [wanted for wanted in outputs if wanted != "text" and wanted not in own]
        return [wanted for wanted in missing if not (wanted == "audio" and self.speaker_for(model))]

    def _stages(
        self, model: ModelAdapter, media: Sequence[AssetInfo], outputs: Sequence[Modality]
    ) -> tuple[tuple[Step, ...], ...]:
        engines = {"asr": self.transcriber_for(model), "ocr": self.ocr_for(model)}
        reads = tuple(
            Step(kind, getattr(engines[kind], "id", None), info.key)
            for info in media
            for kind in readers_needed(info, model.capabilities)
        )
        stages = [reads] if self.parallel and reads else [(step,) for step in reads]
        stages.append((Step("llm", model.id),))
        needs_voice = "audio" in outputs and "audio" not in model.capabilities.output_modalities
        if needs_voice and (speaker := self.speaker_for(model)):
            stages.append((Step("tts", speaker.id),))
        return tuple(stages)

    async def _intent(self, text: str, charge: Callable[[Usage], None] | None) -> str | None:
        assert self._classifier is not None
        with tracing.span("intent", "route", threshold=self._threshold) as span:
            try:
                guess = await classify(self._classifier, text, list(self.intents))
            except ProviderError as error:
                span.attributes["reason"] = f"the classifier failed, so the default runs: {error}"
                return None
            if charge and guess.usage:
                charge(guess.usage)
            sure = guess.intent in self.intents and guess.confidence >= self._threshold
            reason = "confident enough" if sure else "unknown or unsure, so the default runs"
            span.attributes |= {**guess._asdict(), "reason": reason}
            return guess.intent if sure else None
