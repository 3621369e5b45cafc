"""OpenAI Chat Completions messages, into a session and out of it.

An application that keeps its own list and its own client syncs the list with a session, has the
session prepare a request, and sends that in place of the list. One that moves here for good
imports its lists once.
"""

from base64 import b64encode
from collections.abc import AsyncIterator, Iterable
from typing import Any

from multimodal_kit.adapters.catalog import look_up
from multimodal_kit.adapters.presets import PRESETS, split_prefix
from multimodal_kit.assets import Media
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.events import StreamEvent
from multimodal_kit.messages import Capabilities, GenerateRequest, GenerateResponse, Message
from multimodal_kit.net import Base64
from multimodal_kit.sessions import Session
from multimodal_kit.sessions.lining_up import append_posted, check_posted, check_results, line_up
from multimodal_kit.sessions.posted import match
from multimodal_kit.web.chat_completions import read_messages


async def sync_openai_messages(session: Session, messages: Iterable[Any]) -> list[Message]:
    """Make the session hold this list, and return the messages that were new to it.

    What it has already is skipped. Where the list differs, as after an edit, it is rewound.
    """
    before = {message.id for message in await session.messages()}
    found = await line_up(session, read_messages(messages))
    return [message for message in found.stored.values() if message.id not in before]


async def import_openai_messages(session: Session, messages: Iterable[Any]) -> list[Message]:
    """Append Chat Completions messages, with their images, audio and files stored under keys.

    Nothing is ever rewound. If the session began with this list, only what the list has gained
    since is added. A list that is refused stores nothing.
    """
    posted = read_messages(messages, strict=True)
    found = await match(session, posted)
    is_repeat = not found.lost_oldest and (found.known == len(posted) or found.cut is None)
    start = found.known if is_repeat else 0
    check_posted(posted)
    check_results(posted, start)
    files = [
        file for message in posted[start:] for file in message.files if isinstance(file, Media)
    ]
    assets = dict(zip(files, await session.assets.add_all(files), strict=True))
    stored = await append_posted(session, posted, start, len(posted), assets=assets)
    return list(stored.values())


def to_openai_messages(request: GenerateRequest) -> list[Any]:
    """A prepared request as the `messages` of a Chat Completions call, with its media inline."""
    from multimodal_kit.adapters.chat.encoder import EncodingTarget
    from multimodal_kit.adapters.openai_chat import ChatEncoder

    target = EncodingTarget(
        "openai-chat",
        "",
        "",
        PRESETS["openai"],
        *look_up("openai", ""),
        cache=False,
        cite=False,
        headers={},
    )
    encoder = ChatEncoder(target, GenerateRequest(request.messages, request.media), {})
    return [_plain(message) for message in encoder.encode(stream=False).json["messages"]]


def _plain(value: Any) -> Any:
    """The encoder leaves media as bytes, for its own transport to write."""
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_plain(inner) for inner in value]
    if isinstance(value, Base64):
        return value.prefix + b64encode(value.data).decode()
    return value


class ExternalModel:
    """A model that your own client calls, described so that `Session.prepare` can fit a request to it.

    `name` is `"provider:model"`, and the catalogue supplies `capabilities` unless you give them.
    """

    def __init__(self, name: str, capabilities: Capabilities | None = None) -> None:
        provider, _, model = name.partition(":")
        self.id = name
        self.capabilities = capabilities or look_up(split_prefix(provider)[0], model or name)[0]

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        raise self._not_callable()

    def stream(self, request: GenerateRequest) -> AsyncIterator[StreamEvent]:
        raise self._not_callable()

    def _not_callable(self) -> ConfigurationError:
        return ConfigurationError(
            f"An ExternalModel only describes a model. To call it, use Agent({self.id!r})."
        )
