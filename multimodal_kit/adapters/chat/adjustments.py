"""Changes to a request that a provider has asked for, and the memory of those that worked.

An adjustment is either a `Workaround`, which has the request written another way, or a `FieldEdit`,
which changes one setting in the finished body. `rejections` chooses them. This module holds them,
because every call must look for remembered ones, while few calls are ever rejected.

The memory belongs to the process, since applications often make a new adapter for each request. It
never holds a provider's message, which may quote one user's text.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

FieldPath = tuple[str, ...]
Traits = frozenset[str]
"""Which of `"tools"` and `"reasoning"` a request has. Some settings are refused only beside them."""

_LIFETIME = 3600  # seconds; after that the provider is asked again, in case it has changed
_MAX_MODELS = 1000
_MAX_PER_MODEL = 200

# The keys that lead to the library's own markup, and never into a tool's arguments or schema.
_MESSAGE_LISTS = ("messages", "input", "system", "tools")
_INSIDE_MESSAGES = ("content", "output", "image_url", "tool_calls", "function")

WorkaroundKind = Literal[
    "other_api",
    "no_streaming",
    "only_streaming",
    "system_as_user",
    "no_reasoning_replay",
    "tool_choice_in_words",
    "local_stop",
    "no_citations",
    "adaptive_thinking",
    "output_schema_in_prompt",
    "plain_tool_schema",
    "tool_schema_in_words",
]


@dataclass(frozen=True)
class Workaround:
    kind: WorkaroundKind
    scope: frozenset[bytes] = frozenset()
    """The schemas or the tool choice, as JSON, that a request must have for this to apply."""


@dataclass(frozen=True)
class FieldEdit:
    """A change to the field at `path`. With "strip", to every such field inside the messages."""

    path: FieldPath
    action: Literal["drop", "set", "at_most", "at_least", "rename", "strip"]
    value: Any = None
    """The new value, the bound, or the new name."""
    refused: Any = None
    """If given, the edit applies only while the field has this value."""
    beside: FieldPath | None = None
    """If given, the edit applies only while the body has this field too."""

    def apply(self, body: dict[str, Any]) -> tuple[dict[str, Any], str] | None:
        """A changed copy of the body and what was done to it, or `None` if nothing needs doing."""
        name = ".".join(self.path)
        if self.action == "strip":
            stripped = _without(body, name, _MESSAGE_LISTS)
            return None if stripped == body else (stripped, f"{name} was left out")
        old = value_at(body, self.path)
        if old is None or self.refused not in (None, old):
            return None
        if self.beside and value_at(body, self.beside) is None:
            return None
        if self.action == "drop":
            return _with_value(body, self.path, None), f"{name} was left out"
        if self.action == "rename":
            moved = _with_value(body, (*self.path[:-1], self.value), old)
            return _with_value(moved, self.path, None), f"{name} was sent as {self.value}"
        if self.action != "set":
            bound = min if self.action == "at_most" else max
            if not isinstance(old, int | float) or bound(old, self.value) == old:
                return None
        return _with_value(body, self.path, self.value), f"{name}={old!r} became {self.value!r}"


Adjustment = Workaround | FieldEdit

_memory: dict[str, tuple[tuple[Adjustment, Traits, float], ...]] = {}
"""For each model, address and credential: its adjustments, each with the traits that a request
must have for it to apply, and the time at which it expires."""


def remembered(key: str, traits: Traits) -> list[Adjustment]:
    now = time.monotonic()
    return [known for known, needed, end in _memory.get(key, ()) if end > now and needed <= traits]


def has_memories() -> bool:
    return bool(_memory)


def remember(key: str, adjustments: Iterable[tuple[Adjustment, Traits]]) -> None:
    """Keep the adjustments of a call that succeeded. Entries are replaced whole, for threads."""
    now = time.monotonic()
    kept = [entry for entry in _memory.pop(key, ()) if entry[2] > now]
    for adjustment, needed in adjustments:
        # Bad reasoning is a fault of one conversation, and says nothing about the model.
        lasting = adjustment != Workaround("no_reasoning_replay")
        if lasting and all(entry[:2] != (adjustment, needed) for entry in kept):
            kept.append((adjustment, needed, now + _LIFETIME))
    _memory[key] = tuple(kept[-_MAX_PER_MODEL:])
    for oldest in list(_memory)[:-_MAX_MODELS]:
        _memory.pop(oldest, None)


def value_at(body: Any, path: FieldPath) -> Any:
    for name in path:
        body = body.get(name) if isinstance(body, Mapping) else None
    return body


def _with_value(body: Mapping[str, Any], path: FieldPath, value: Any) -> dict[str, Any]:
    """A copy with the field set. `None` removes it, and any object that is left empty."""
    name, rest = path[0], path[1:]
    if rest:
        value = _with_value(body.get(name, {}), rest, value) or None
    copy = {**body, name: value}
    if value is None:
        del copy[name]
    return copy


def _without(node: Any, name: str, follow: tuple[str, ...]) -> Any:
    if isinstance(node, list):
        return [_without(item, name, follow) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: _without(value, name, _INSIDE_MESSAGES) if key in follow else value
        for key, value in node.items()
        if key != name
    }
