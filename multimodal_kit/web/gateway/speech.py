"""A spoken reply reaches the client as `AudioDelta` events, however it was made."""

import asyncio
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import BinaryIO

from multimodal_kit import media
from multimodal_kit._tasks import uninterrupted
from multimodal_kit.agent import TurnStream
from multimodal_kit.assets import Asset
from multimodal_kit.errors import MissingExtraError
from multimodal_kit.events import AssetAdded, AudioDelta, Degraded, Event, TurnEnd
from multimodal_kit.messages import AssetInfo, Degradation

_RATE = 24_000
_CHUNK = _RATE  # bytes: half a second


async def turn_events(stream: TurnStream, *, spoken: bool) -> AsyncGenerator[Event, None]:
    """Speech that arrived whole is played just before `TurnEnd`, when the session is free."""
    streamed, speaking = set[str](), False
    async with stream:
        async for event in stream:
            if isinstance(event, AudioDelta):
                speaking = True
            elif speaking and isinstance(event, AssetAdded) and _is_speech(event.asset):
                streamed.add(event.asset.key)
                speaking = False
            elif spoken and isinstance(event, TurnEnd) and event.finish_reason != "abort":
                for asset in event.reply.assets:
                    if _is_speech(asset.info) and asset.key not in streamed:
                        async with aclosing(_played(asset)) as deltas:
                            async for delta in deltas:
                                yield delta
            yield event


def _is_speech(asset: AssetInfo) -> bool:
    return asset.kind == "audio" and asset.tool == "model"


async def _played(asset: Asset) -> AsyncGenerator[Event, None]:
    try:
        async with asset.open() as file:
            with closing(_chunks(file)) as chunks:
                while pcm := await uninterrupted(asyncio.to_thread(next, chunks, b"")):
                    yield AudioDelta(data=pcm, sample_rate=_RATE)
    except MissingExtraError as error:
        reason = f"The speech is stored, but was not streamed. {error}"
        yield Degraded(degradation=Degradation(kind="fallback", reason=reason, key=asset.key))


def _chunks(file: BinaryIO) -> Generator[bytes, None, None]:
    pcm = b""
    for piece in media.decode_audio(file, sample_rate=_RATE):
        pcm += piece
        if len(pcm) >= _CHUNK:
            yield pcm
            pcm = b""
    yield pcm
