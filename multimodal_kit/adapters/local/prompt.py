"""A history rewritten for models whose templates know only a system, a user and an assistant.

Such a template silently drops tool calls and their results. So the history is regrouped into
`PlainTurn`s, and each becomes one user message, with the results as words, and one answer.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from multimodal_kit.messages import (
    ContentPart,
    MediaPart,
    Message,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)

_LABEL = re.compile(r'\[(image|audio|video|document|file) ([^\s,;\]]+)(?:[^"\]]*file "([^"]+))?')
_NOT_WORDS = re.compile(r"\[[a-z]+ [^\n]*\]|(\[[^\n]*\]\s*)?<content .*</content>", re.S)
_CONTROL = re.compile(r"<(?=[|｜]|(?:end|start)_of_\w+>|/?(?:s|bos|eos|image)>|__media)")


@dataclass
class PlainTurn:
    """What the user sent, what tools gave for it, and the answer."""

    context: list[ContentPart] = field(default_factory=list)
    words: str = ""
    calls: list[ToolCallPart] = field(default_factory=list)
    failed: bool = False
    answer: str = ""


def plain_turns(messages: Sequence[Message]) -> list[PlainTurn]:
    found = [PlainTurn()]
    for message in messages:
        if message.role == "user" and (found[-1].answer or found[-1].calls):
            found.append(PlainTurn())
        current = found[-1]
        if message.role == "user":
            _add_input(current, message.parts)
        elif message.role == "assistant":
            current.calls += message.tool_calls
            current.context += message.media
            if not message.tool_calls:
                current.answer = f"{current.answer}\n{message.text}".strip()
        for result in message.tool_results:
            _add_result(current, result)
    return found


def plain_messages(messages: Sequence[Message], note: str = "") -> list[Message]:
    """Put media and tool results before the words that ask about them, and `note` after.

    Small models answer what they read last. Calls are not shown as the assistant's words, or the
    model would imitate them in place of an answer.
    """
    plain = [Message.system(escape_control_tokens(m.text)) for m in messages if m.role == "system"]
    history = plain_turns(messages)
    for turn in history:
        last = turn is history[-1]
        words = f"{turn.words}\n{note}".strip() if last else turn.words
        if parts := _joined([*turn.context, TextPart(text=words)]):
            plain.append(Message.user(*parts))
        if not last and (turn.answer or turn.calls):
            plain.append(Message.assistant(escape_control_tokens(turn.answer) or "(no answer)"))
    return plain


def question_and_results(messages: Sequence[Message]) -> list[Message]:
    """Only the instructions, the user's last words, and the calls and results that answer them.

    A tiny model that is shown more copies out an earlier picture's text in place of the result.
    """
    words = plain_turns(messages)[-1].words
    if not words:  # the question is in the media, as in a voice note
        return list(messages)
    asked = max(place for place, message in enumerate(messages) if message.role == "user")
    instructions = [message for message in messages[:asked] if message.role == "system"]
    return [*instructions, Message.user(words), *messages[asked + 1 :]]


def asset_kinds(
    messages: Sequence[Message], words: str, *, only_named: bool = False
) -> dict[str, str]:
    """The kind of each asset in the request, by key, as a tiny model should be offered them.

    It tends to take the first, so those that `words` name lead, and then the newest.
    """
    found: list[tuple[str, str, str]] = []
    for turn in plain_turns(messages):
        for part in turn.context:
            if isinstance(part, TextPart):
                found += _LABEL.findall(part.text)
            elif isinstance(part, MediaPart):
                found.append((part.type, part.key.partition("#")[0], ""))

    def mention(entry: tuple[str, str, str]) -> int:
        places = [re.search(rf"(?<!\w){re.escape(n)}(?!\w)", words) for n in entry[1:] if n]
        return min([place.start() for place in places if place], default=len(words))

    found = [entry for entry in reversed(found) if not only_named or mention(entry) < len(words)]
    kinds: dict[str, str] = {}
    for kind, key, _ in sorted(found, key=mention):
        kinds.setdefault(key, kind)
    return kinds


def escape_control_tokens(text: str) -> str:
    """Stop llama.cpp from reading text as the tokens that end a turn or stand for a picture."""
    return _CONTROL.sub("< ", text)


def with_plain_text(message: Message) -> Message:
    """The message with control tokens escaped in its text and that of its tool results."""

    def plain(part: ContentPart) -> ContentPart:
        if isinstance(part, ToolResultPart):
            return part.model_copy(update={"content": tuple(map(plain, part.content))})
        return (
            TextPart(text=escape_control_tokens(part.text)) if isinstance(part, TextPart) else part
        )

    return message.model_copy(update={"parts": tuple(map(plain, message.parts))})


def _add_input(turn: PlainTurn, parts: Sequence[ContentPart]) -> None:
    """Words between media stay there, as they may be captions."""
    is_words = [_is_words(part) for part in parts]
    start = is_words.index(False) if False in is_words else len(parts)
    end = max(start, len(parts) - [*reversed(is_words), False].index(False))
    if any(is_words[start:end]):
        start = 0
    turn.context += parts[start:end]
    texts = [part.text for part in (*parts[:start], *parts[end:]) if isinstance(part, TextPart)]
    turn.words = "\n".join([turn.words, *texts]).strip()


def _is_words(part: ContentPart) -> bool:
    return isinstance(part, TextPart) and not _NOT_WORDS.fullmatch(part.text)


def _add_result(turn: PlainTurn, result: ToolResultPart) -> None:
    arguments = next((c.arguments for c in turn.calls if c.id == result.call_id), {})
    call = f"{result.name}({json.dumps(arguments, ensure_ascii=False)[1:-1]})"
    outcome = "failed with this error" if result.is_error else "has been run. Its result"
    turn.context.append(TextPart(text=f"{call} {outcome}:"))
    shown = {part.key for part in result.content if isinstance(part, MediaPart)}
    for part in result.content:
        label = _LABEL.match(part.text) if isinstance(part, TextPart) else None
        if not (label and label[2] in shown):  # the model would answer with the label
            turn.context.append(part)
    turn.failed |= result.is_error


def _joined(parts: Sequence[ContentPart]) -> list[ContentPart]:
    """Templates run text parts together, so neighbours become one part with line breaks."""
    joined: list[ContentPart] = []
    for part in parts:
        if not isinstance(part, TextPart):
            joined.append(part)
        elif part.text:
            before = joined[-1] if joined else None
            if isinstance(before, TextPart):
                joined[-1] = TextPart(text=f"{before.text}\n{escape_control_tokens(part.text)}")
            else:
                joined.append(TextPart(text=escape_control_tokens(part.text)))
    return joined
