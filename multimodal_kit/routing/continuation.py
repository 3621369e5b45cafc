"""Finishing an answer whose start has already reached the user."""

from dataclasses import replace

from multimodal_kit.errors import ProviderConnectionError
from multimodal_kit.messages import GenerateRequest, GenerateResponse, Message, TextPart

# Without an overlap, a cut between words could not be told from one inside a word.
_ASK = "Your answer was cut off there. Write only the rest of it, starting with these last words:\n"
_SAME = 12  # characters in common that are not chance
_REPEATED = 2 * _SAME


def asking_for_the_rest(request: GenerateRequest, delivered: str) -> GenerateRequest:
    if request.output_schema or not delivered.strip():
        return request
    ask = Message.user(_ASK + _last_words(delivered))
    return replace(request, messages=[*request.messages, Message.assistant(delivered), ask])


def _last_words(text: str) -> str:
    """At least `_REPEATED` characters, from the start of a word if one is near."""
    start = len(text) - _REPEATED
    if start < _REPEATED:
        return text
    space = text.rfind(" ", start - _REPEATED, start)
    return text[start if space < 0 else space + 1 :]


def the_rest(delivered: str, text: str, *, restarted: bool) -> str:
    """What `text` adds to `delivered`, whether the model went on, backed up or began again."""
    if text.startswith(delivered):
        return text[len(delivered) :]
    if restarted or (len(delivered) > _SAME and text.startswith(delivered[:_SAME])):
        raise ProviderConnectionError(
            "The answer broke off, and the second attempt began a different one. Run the turn again.",
            retryable=True,
        )
    overlaps = range(min(len(delivered), len(text), 2000), _SAME - 1, -1)
    return text[next((n for n in overlaps if delivered.endswith(text[:n])), 0) :]


def with_text(response: GenerateResponse, text: str) -> GenerateResponse:
    """The response, with all that the user was given as its text."""
    others = [part for part in response.message.parts if part.type != "text"]
    reasoning = [part for part in others if part.type == "reasoning"]
    parts = (
        *reasoning,
        TextPart(text=text),
        *(part for part in others if part.type != "reasoning"),
    )
    return replace(response, message=response.message.model_copy(update={"parts": parts}))
