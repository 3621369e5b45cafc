"""What a provider's refusal teaches, so that later requests do not fail the same way."""

from multimodal_kit.context import History
from multimodal_kit.context.entries import RefusalEntry
from multimodal_kit.errors import (
    ContentFilterError,
    MediaRejectedError,
    ProviderError,
    ProviderOverflowError,
)
from multimodal_kit.sessions.turn import Call

_SHRINK = 0.7


def lesson_from(error: ProviderError, history: History, call: Call) -> RefusalEntry | None:
    request = call.prepared.request
    if isinstance(error, ProviderOverflowError):
        tokens = max(int(request.estimated_tokens * _SHRINK), 1)
        return RefusalEntry(model=call.model, max_input_tokens=tokens)
    attached = {s.key for s in request.sightings if s.form in ("original", "rendition")}
    unanswered = [slot for row in history.rows[history.answered + 1 :] for slot in row.slots]
    if isinstance(error, MediaRejectedError):
        suspects = attached & {slot.key for slot in unanswered} or attached
    elif isinstance(error, ContentFilterError) or error.status in (400, 415, 422):
        # The cause may lie elsewhere, so blame only media that has already failed in a past turn.
        suspects = attached & {slot.key for slot in unanswered if slot.row < history.turn}
    else:
        return None
    suspects -= history.refused.get(call.model, set())
    return RefusalEntry(model=call.model, keys=tuple(sorted(suspects))) if suspects else None
