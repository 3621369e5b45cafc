"""Puts any history in an order and shape that providers accept.

A session may have been written by other models, cut short or edited, and each API refuses some of
what results: blank text, two turns by one speaker, a message between a call and its result, another
model's reasoning. `arrange` mends all of it by an API's `HistoryRules`, without losing any content.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from multimodal_kit.messages import (
    AnyMediaPart,
    ContentPart,
    GenerateRequest,
    MediaPart,
    Message,
    Role,
    TextPart,
    ToolResultPart,
)
from multimodal_kit.messages.message import with_provider_tools_as_text

WireMessage = tuple[Role, list[Any]]
"""A role and its parts, as one message of an API. One of the role "tool" has a whole round."""


def _never(part: AnyMediaPart) -> bool:
    return False


@dataclass(frozen=True)
class HistoryRules:
    """What one API allows."""

    provider_id: str
    """The `Echo.provider` of this model's own signatures."""
    late_system: bool = False
    """Whether a system message may follow other messages."""
    strict_turns: bool = False
    """Whether the user must speak first and last."""
    in_result: Callable[[AnyMediaPart], bool] = _never
    """Whether a tool's result can hold this media."""
    in_answer: Callable[[AnyMediaPart], bool] = _never
    """Whether an assistant message can hold this media."""
    checks_reasoning_layout: bool = False
    """Whether it refuses reasoning blocks that are side by side but were not written so."""
    can_return: Callable[[Sequence[Message]], Collection[int]] | None = None
    """Given the answers in which this model ran its provider's tools, the `id()` of each whose
    blocks the provider would still accept. By default that is all of them."""


def echoed(part: Any, provider_id: str) -> dict[str, Any]:
    """What this model asked to have back with the part. Empty for anyone else's part."""
    echo = part.echo
    return echo.data if echo and echo.provider == provider_id else {}


def arrange(
    request: GenerateRequest, rules: HistoryRules, note: str | None
) -> tuple[str, list[WireMessage]]:
    """The system text, which ends with `note`, and the turns.

    Neighbours of one role are merged, and blank text and foreign reasoning are left out. Media
    that cannot stay where it is moves to a user turn, after every result of its round. The blocks
    of a provider's tools become text, unless they can return to that provider.
    """
    system: list[str] = []
    turns: list[WireMessage] = []
    waiting: list[WireMessage] = []  # what must not come between a call and its results
    returning: Collection[int] | None = None
    offered = {tool.name for tool in request.tools}
    for message in request.messages:
        role, parts = message.role, message.parts
        if role == "system":
            if turns and rules.late_system and message.text.strip():
                waiting.append((role, [TextPart(text=message.text)]))
            else:
                system.append(message.text)
        elif role == "tool":
            results = (_well_named(part, offered) for part in message.tool_results)
            _add(turns, role, [_result(part, rules, waiting) for part in results])
        else:
            while waiting:
                _add(turns, *waiting.pop(0))
            first = parts[0] if len(parts) == 1 else None
            if type(first) is TextPart and first.text.strip():  # nearly every message
                _add(turns, role, [first])
            elif role == "user":
                _add(turns, role, [part for part in parts if _is_content(part)])
            else:
                if any(part.type == "provider_tool" for part in parts):
                    returning = _returning(request, rules) if returning is None else returning
                    if id(message) not in returning:
                        parts = with_provider_tools_as_text(message).parts
                kept = _answer(parts, rules, waiting)
                _add(turns, role, [_well_named(part, offered) for part in kept])
    for turn in waiting:
        _add(turns, *turn)
    _order_results(turns)
    if not turns or (rules.strict_turns and turns[0][0] != "user"):
        turns.insert(0, ("user", [TextPart(text="Begin.")]))
    if rules.strict_turns and turns[-1][0] == "assistant":
        turns.append(("user", [TextPart(text="Continue.")]))
    return "\n\n".join([text for text in (*system, note) if text and text.strip()]), turns


def call_id(original: str, *, short: bool = False) -> str:
    """An id that every API takes, and always the same one for the same call."""
    if re.fullmatch(r"[a-zA-Z0-9]{9}" if short else r"[a-zA-Z0-9_-]{1,40}", original):
        return original
    from hashlib import sha256

    return sha256(original.encode()).hexdigest()[: 9 if short else 24]


def _well_named(part: Any, offered: Collection[str]) -> Any:
    """A model can make up a tool's name that its own API then refuses in every later request."""
    if part.type not in ("tool_call", "tool_result") or part.name in offered:
        return part
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", part.name[:64]) or "unnamed"
    return part if name == part.name else part.model_copy(update={"name": name})


def result_text(result: ToolResultPart) -> str:
    """A result as plain text, for the APIs that have no flag for a failed tool."""
    text = result.text
    if result.is_error and not text.lower().startswith("error"):
        return f"Error: {text}"
    return text or "(no output)"


def _returning(request: GenerateRequest, rules: HistoryRules) -> Collection[int]:
    own = []
    for message in request.messages:
        steps = [part for part in message.parts if part.type == "provider_tool"]
        if steps and all(echoed(step, rules.provider_id) for step in steps):
            own.append(message)
    return rules.can_return(own) if rules.can_return else {id(message) for message in own}


def _add(turns: list[WireMessage], role: Role, parts: list[Any]) -> None:
    if not parts:
        return
    if not turns or turns[-1][0] != role:
        turns.append((role, parts))
        return
    earlier = turns[-1][1]
    if role == "assistant" and earlier[-1].type == parts[0].type == "text" and not parts[0].echo:
        parts[0] = TextPart(text=f"\n\n{parts[0].text}")  # an answer's texts are joined as they are
    earlier += parts


def _is_content(part: ContentPart) -> bool:
    return bool(part.text.strip()) if part.type == "text" else isinstance(part, MediaPart)


def _answer(
    parts: tuple[ContentPart, ...], rules: HistoryRules, waiting: list[WireMessage]
) -> list[Any]:
    """The parts of an assistant message that can go back to this model."""
    kept: list[Any] = []
    previous = None
    for part in parts:
        joins_reasoning = part.type == "reasoning" and kept and kept[-1].type == "reasoning"
        after_gap, previous = bool(kept) and previous is not kept[-1], part
        if rules.checks_reasoning_layout and joins_reasoning and after_gap:
            continue
        if isinstance(part, MediaPart) and not rules.in_answer(part):
            waiting.append(("user", [TextPart(text=f"Your output {part.key}:"), part]))
        elif part.type == "tool_call" or _is_content(part) or echoed(part, rules.provider_id):
            kept.append(part)
        elif part.type == "text" and part.text and kept and kept[-1].type == "text":
            # The space between two cited stretches is a block of its own, which no API takes back.
            kept[-1] = kept[-1].model_copy(update={"text": kept[-1].text + part.text})
    while kept and kept[-1].type == "reasoning":  # reasoning must lead to something
        kept.pop()
    acts = ("tool_call", "provider_tool")
    return kept if any(part.type in acts or _is_content(part) for part in kept) else []


def _result(
    result: ToolResultPart, rules: HistoryRules, waiting: list[WireMessage]
) -> ToolResultPart:
    kept = []
    for part in result.content:
        if part.type != "text" and not rules.in_result(part):
            waiting.append(("user", [TextPart(text=f"Tool result {part.key}:"), part]))
        elif _is_content(part):
            kept.append(part)
    if len(kept) == len(result.content):
        return result
    return result.model_copy(update={"content": tuple(kept)})


def _order_results(turns: list[WireMessage]) -> None:
    """Results go in the order of their calls, which is how some models pair them."""
    for index, (role, results) in enumerate(turns):
        if role == "tool" and len(results) > 1:
            calls = [part for part in turns[index - 1][1] if part.type == "tool_call"]
            order = {call.id: place for place, call in enumerate(calls)}
            results[:] = sorted(results, key=lambda result: order.get(result.call_id, 0))
