"""A turn's model calls: how they are traced, and what the session learns when one fails.

A provider does not say which part of a request it objects to. So the suspects are left out one
group at a time, the least needed first, and a group that turns out to be innocent is put back.
`context/corrections.py` says how long each lesson holds.
"""

import re
import time
from typing import NamedTuple

from multimodal_kit.context import History, Prepared
from multimodal_kit.context.corrections import Corrections
from multimodal_kit.context.entries import Entry, RefusalEntry, WithdrawalEntry
from multimodal_kit.errors import MediaRejectedError, ProviderError, ProviderOverflowError
from multimodal_kit.messages import GenerateRequest, GenerateResponse
from multimodal_kit.sessions._rules import is_closing
from multimodal_kit.tracing import Span
from multimodal_kit.tracing.outline import Outline

_SHRINK = 0.7
_SHRINK_BYTES = 0.5  # a picture's bytes fall much faster than its sides
_BAD_REQUEST = (400, 415, 422)
_MAY_BE_THE_MEDIA = (403, 500)  # from a firewall, or from a decoder that crashed


class PreparedCall(NamedTuple):
    """A request that was prepared in this turn."""

    model: str
    prepared: Prepared
    at: float
    outline: Outline


class ModelCalls:
    """A turn's requests, kept so that each response or failure is traced with its request."""

    def __init__(self) -> None:
        self.latest: dict[str, PreparedCall] = {}
        """By model id."""
        self.untraced: PreparedCall | None = None
        """Prepared, with no span yet: the application may be sending it on its own transport."""

    def add(self, model: str, prepared: Prepared, outline: Outline) -> None:
        self.latest[model] = self.untraced = PreparedCall(model, prepared, time.time(), outline)

    def start_span(self, parent: Span, model: str, request: GenerateRequest) -> Span:
        self.untraced = None
        span = parent.child(
            model,
            "model",
            messages=len(request.messages),
            tools=[tool.name for tool in request.tools],
            estimated_tokens=request.estimated_tokens,
            media=request.sightings,
            degradations=request.degradations,
        )
        if request.recalled:
            span.attributes["recalled"] = request.recalled
        span.request = request
        if call := self.latest.get(model):
            span.assets = call.prepared.assets.values()
            span.outline = call.outline
            if request.sightings != call.prepared.request.sightings:
                span.outline = None  # erasure finds each label's key by its place among these
            elif request.messages != call.prepared.request.messages:
                span.outline = call.outline | {"altered": True}
            if request.media != call.prepared.request.media:
                span.attributes["media_altered"] = True
        return span

    def backdated_span(self, parent: Span) -> Span | None:
        """The span of the untraced call, if there is one, starting when it was prepared."""
        if (call := self.untraced) is None:
            return None
        span = self.start_span(parent, call.model, call.prepared.request)
        span.started_at = call.at
        return span


def end_model_span(span: Span, response: GenerateResponse) -> None:
    span.attributes |= {
        "usage": response.usage,
        "finish_reason": response.finish_reason,
        "provider_request_id": response.provider_request_id,
    }
    if response.provider_response_id:
        span.attributes["provider_response_id"] = response.provider_response_id
    if response.degradations:
        span.attributes["degradations"] = [*span.attributes["degradations"], *response.degradations]
    span.response = response
    span.end()


class Lesson(NamedTuple):
    entries: list[Entry]
    try_again: bool
    """The next request will differ, and may work."""


class Failures:
    """Works out what each failed request of one turn teaches."""

    def __init__(self) -> None:
        self._undo: Entry | None = None
        """Puts back what the last request left out on suspicion."""
        self._tried: dict[str, set[str]] = {}
        """By model id, the keys that this turn has already left out on suspicion."""

    def answered(self) -> None:
        """What was left out was the cause, and stays out."""
        self._undo = None

    def after_error(
        self, error: ProviderError, history: History, call: PreparedCall, will_retry: bool
    ) -> Lesson:
        undo, self._undo = self._undo, None
        undone, model = [undo] if undo else [], call.model
        learned = history.corrections.get(model) or Corrections()
        turns = 0 if will_retry else 1  # without a retry, it is the next turn that tries the lesson
        is_overflow = isinstance(error, ProviderOverflowError)
        over_bytes = is_overflow and _is_about_bytes(error)
        suspects = _suspects(history, call.prepared.request, learned)
        if isinstance(error, MediaRejectedError):
            group = suspects.blamed or suspects.unanswered or suspects.recalled or suspects.attached
            keys = tuple(sorted(group - learned.refused.keys()))
            entries = [RefusalEntry(model=model, keys=keys, turns=turns)] if keys else []
            return Lesson([*undone, *entries], bool(keys))
        groups = []
        if over_bytes or error.status in _BAD_REQUEST + _MAY_BE_THE_MEDIA * will_retry:
            # The cause may lie elsewhere, so blame only media that has already failed in a past turn.
            groups = [suspects.blamed, suspects.blamed | (suspects.unanswered & suspects.earlier)]
            if not is_overflow and _last_turn_failed(history):
                groups.append(suspects.earlier)
        tried = self._tried.setdefault(model, set())
        for group in groups if over_bytes or not is_overflow else ():
            if group - tried:
                tried |= group
                keys = tuple(sorted(group))
                self._undo = RefusalEntry(model=model, cleared=keys)
                blame = RefusalEntry(model=model, keys=keys, turns=turns, suspected=True)
                return Lesson([*undone, blame], True)
        if is_overflow:
            return Lesson([*undone, _lower_limit(call, learned, over_bytes, turns)], True)
        return Lesson(undone, False)

    def after_refusal(self, history: History, call: PreparedCall, will_retry: bool) -> Lesson:
        """Moderation or a hook has refused the request's content."""
        undo, self._undo = self._undo, None
        undone, rows = [undo] if undo else [], _never_accepted(history)
        if will_retry and call.prepared.request.recalled:
            return Lesson([*undone, WithdrawalEntry(recalled=True)], True)
        earlier = tuple(row for row in rows if row < history.turn_start)
        if will_retry and earlier and not undo and len(earlier) < len(rows):
            self._undo = WithdrawalEntry(restored=earlier)
            return Lesson([WithdrawalEntry(rows=earlier)], True)
        return Lesson([*undone, WithdrawalEntry(rows=rows)] if rows else undone, False)


class _Suspects(NamedTuple):
    """The keys of a request's media, and some groups among them."""

    attached: set[str]
    earlier: set[str]
    """Not of this turn."""
    blamed: set[str]
    """Those of the earlier ones that were left out once, and have been let back in."""
    unanswered: set[str]
    recalled: set[str]


def _suspects(history: History, request: GenerateRequest, learned: Corrections) -> _Suspects:
    def keys_from(start: int) -> set[str]:
        return {ref.key for row in history.rows[start:] for ref in row.refs}

    attached = {s.key for s in request.sightings if s.form in ("original", "rendition")}
    earlier = attached - keys_from(history.turn_start)
    return _Suspects(
        attached,
        earlier,
        blamed=earlier & learned.blamed.keys(),
        unanswered=attached & keys_from(history.last_answer_index + 1),
        recalled=attached & {s.key for s in request.sightings if s.recalled},
    )


def _last_turn_failed(history: History) -> bool:
    return history.last_answer_index < history.turn_start - 1


def _is_about_bytes(error: ProviderError) -> bool:
    """Groq's 413 is about tokens, and Gemini's limit on bytes comes as a 400."""
    words = str(error).lower()
    says_bytes = re.search(r"bytes|payload|request[_ ]too[_ ]large", words) is not None
    return (error.status == 413 or says_bytes) and "token" not in words


def _lower_limit(
    call: PreparedCall, learned: Corrections, over_bytes: bool, turns: int
) -> RefusalEntry:
    """A body that is mostly text can only be made smaller by sending fewer tokens."""
    prepared = call.prepared
    if over_bytes and prepared.inline_bytes > prepared.text_bytes / 2:
        size = prepared.text_bytes + int(prepared.inline_bytes * _SHRINK_BYTES)
        size = min(size, learned.bytes.lapsed or size)
        return RefusalEntry(model=call.model, max_request_bytes=size, turns=turns)
    tokens = max(int(prepared.request.estimated_tokens * _SHRINK), 1)
    tokens = min(tokens, learned.tokens.lapsed or tokens)
    return RefusalEntry(model=call.model, max_input_tokens=tokens, turns=turns)


def is_blocked(response: GenerateResponse) -> bool:
    """Whether moderation refused the request in the form of an answer, as Gemini and Anthropic do.

    A model that refuses in words of its own has accepted the request.
    """
    if response.finish_reason != "refusal" or response.message.tool_calls:
        return False
    written = response.usage.output_tokens
    return written == 0 if written is not None else not response.message.text.strip()


def after_block(history: History) -> WithdrawalEntry:
    """Withdraws what was blocked, and the answer that is about to be stored, which only says so."""
    return WithdrawalEntry(rows=(*_never_accepted(history), len(history.rows)))


def _never_accepted(history: History) -> tuple[int, ...]:
    """The rows of users and tools since the model last wrote anything."""
    found = []
    for row in reversed(history.rows):
        was_blocked = row.withdrawn and row.finish_reason == "refusal"
        if (row.message.role == "assistant" and not was_blocked) or row.index < 0:
            break
        is_ours = row.is_internal or row.message.role == "system" or is_closing(row.message)
        if not (is_ours or row.withdrawn):
            found.append(row.index)
    return tuple(reversed(found))
