"""Choosing models by what the user wants."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from multimodal_kit._tasks import resolved
from multimodal_kit.messages import GenerateRequest, Message
from multimodal_kit.protocols import ModelAdapter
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
        answer: _Answer = await resolved(classifier(text))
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
