"""Reading a log in which some entries cannot be read, so that each costs only itself.

A lost message leaves a stand-in, because other entries refer to messages by their position and
because providers refuse a tool's call or result that has lost its partner.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile

from multimodal_kit.context.entries import Entry, MessageEntry, load_entry
from multimodal_kit.messages import Message, ToolCallPart
from multimodal_kit.messages.message import nests_too_deeply
from multimodal_kit.storage.session_sql import Tail

_LOST = "[This message was damaged in storage and cannot be read.]"
_log = logging.getLogger("multimodal_kit")


def salvaged(tail: Tail) -> list[tuple[int, Entry]]:
    entries = dict(zip(tail.seqs, map(_read, tail.entries), strict=True))
    if lost := [seq for seq, entry in entries.items() if entry is None]:
        _log.warning(
            "%d entries of a session's history cannot be read, and are left out. "
            "store.maintenance.check() names the session; restore it from a backup.",
            len(lost),
        )
    seqs = [seq for seq, kind in zip(tail.seqs, tail.kinds, strict=True) if kind == "message"]
    messages = [e.message if isinstance(e := entries[seq], MessageEntry) else None for seq in seqs]
    waiting, role = dict[str, ToolCallPart](), "assistant"
    for at, (seq, message) in enumerate(zip(seqs, messages, strict=True)):
        if message is None:
            following = (messages[n] for n in range(at + 1, len(messages)))
            results = takewhile(lambda it: it is not None and it.role == "tool", following)
            message = _stand_in(role, waiting, list(filter(None, results)))
            fixed = {"id": f"lost-{seq}", "created_at": datetime.fromtimestamp(0, UTC)}
            entries[seq] = MessageEntry(
                message=message.model_copy(update=fixed), starts_turn=message.role == "user"
            )
        role = message.role
        waiting |= {call.id: call for call in message.tool_calls}
        for result in message.tool_results:
            waiting.pop(result.call_id, None)
    return [(seq, entry) for seq, entry in entries.items() if entry]


def _read(data: bytes) -> Entry | None:
    with suppress(ValueError):
        return load_entry(data)
    # Format 1 let in arguments that are nested too deeply for the usual parser.
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        fields = json.loads(data)
        for part in fields["message"]["parts"]:
            if nests_too_deeply(part.get("arguments")):
                part["malformed"] = json.dumps(part.pop("arguments"))
        return load_entry(json.dumps(fields).encode())
    return None


def _stand_in(after: str, waiting: dict[str, ToolCallPart], later: Sequence[Message]) -> Message:
    """`after` is the role before it, and `later` are the tools' messages that follow it."""
    results = {result.call_id: result for message in later for result in message.tool_results}
    if unanswered := [call for call in waiting.values() if call.id not in results]:
        parts = (Message.tool(call, _LOST, is_error=True).parts[0] for call in unanswered)
        return Message(role="tool", parts=tuple(parts))
    calls = [ToolCallPart(id=id, name=it.name) for id, it in results.items() if id not in waiting]
    if calls or after in ("user", "tool"):
        return Message.assistant(_LOST, *calls)
    return Message.user(_LOST)
