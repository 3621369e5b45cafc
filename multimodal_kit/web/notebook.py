"""Rich display of assets, messages, replies, sessions and traces in Jupyter.

A notebook has no server to fetch media from, so previews are embedded in the output. They are
small, and each output has a budget of bytes, so that the notebook's file stays light.
"""

import asyncio
import sys
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from io import SEEK_END, BytesIO
from typing import Any, BinaryIO

from multimodal_kit import media
from multimodal_kit._tasks import run_sync
from multimodal_kit.agent import Reply
from multimodal_kit.assets import LIBRARY_PREFIX, Asset, Derived
from multimodal_kit.errors import AssetNotFoundError, MultimodalKitError
from multimodal_kit.messages import Attachment, Measures, Message, View
from multimodal_kit.sessions import Session, Store
from multimodal_kit.tracing import Trace
from multimodal_kit.tracing.spans import plain_attributes
from multimodal_kit.web.viewer import html
from multimodal_kit.web.viewer.html import Child, Html, bundled, tag
from multimodal_kit.web.viewer.rendering import (
    MessageRenderer,
    call_tree,
    degradation_facts,
    finish_badge,
    outcome,
    recalled_items,
)

Shown = Asset | Message | Reply[Any] | Session | Trace

_SIDE = 320
_SECONDS = 20
_SMALL_VIDEO = 150_000
_BUDGET = 300_000  # bytes of media in one output
_MESSAGES = 30
_CHARACTERS = 4000


def register(shell: Any = None) -> None:
    """Teach an IPython shell, by default the running one, to display the library's values.

    Importing `multimodal_kit` under IPython does this.
    """
    shell = shell or sys.modules["IPython"].get_ipython()
    formatter = shell and shell.display_formatter.formatters["text/html"]
    if formatter and formatter.enabled:  # a terminal shows no HTML
        for kind in Asset, Message, Reply, Session, Trace:
            formatter.for_type(kind, lambda value: run_sync(_html(value, dict(shell.user_ns))))


async def _html(value: Shown, variables: Mapping[str, object]) -> str:
    try:
        body = await _body(value, variables)
    except MultimodalKitError as error:  # a closed store is no reason for a traceback
        body = html.absent("unreadable", str(error))
    return str(tag("div.mk", tag("style", bundled("parts.css")), body))


async def _body(value: Shown, variables: Mapping[str, object]) -> Child:
    if isinstance(value, Asset):
        return await _Previews(None).asset(value)
    if isinstance(value, Reply):
        return await _reply(value)
    if isinstance(value, Session):
        return await _session(value)
    if isinstance(value, Trace):
        return await _trace(value, variables)
    # A message holds only keys. They are looked up in the session that holds this very object.
    holders = (s for s in _sessions(variables) if s.holds(value))
    return await _Previews(next(holders, None)).renderer.message(value)


def _sessions(variables: Mapping[str, object]) -> Iterator[Session]:
    for value in variables.values():
        if isinstance(value, Session | Reply):
            yield value.session if isinstance(value, Reply) else value


async def _reply(reply: Reply[Any]) -> Child:
    previews = _Previews(reply.session)
    text = await previews.renderer.text(reply.text)
    made = [await previews.asset(a) for a in reply.assets if a.key not in previews.shown]
    return [
        tag("div.parts", text, made),
        html.facts(
            [
                reply.model,
                finish_badge(reply.finish_reason) or reply.finish_reason,
                *html.usage_facts(vars(reply.usage)),
            ]
        ),
        [degradation_facts(each.model_dump()) for each in reply.degradations],
    ]


async def _session(session: Session) -> Child:
    messages = await session.messages()
    # The newest have first call on the budget.
    shown = await _Previews(session).renderer.messages(messages[: -_MESSAGES - 1 : -1])
    count = html.counted(len(messages), "message")
    part = f"the last {len(shown)} are shown" if len(shown) < len(messages) else None
    return [html.facts([tag("b", session.id), f"of {session.user}", count, part]), shown[::-1]]


async def _trace(trace: Trace, variables: Mapping[str, object]) -> Child:
    calls = [span for span in trace.spans if span.kind == "model"]
    last = plain_attributes(calls[-1]) if calls else {}
    if last.get("media_altered"):
        return [outcome(trace.spans[0]), call_tree(trace), html.altered_notice()]
    sent_media = last.get("media", [])
    previews = _Previews(await _session_of(trace, variables) if sent_media else None)
    sent = [await previews.sent(item) for item in sent_media[: -_MESSAGES - 1 : -1]]
    title = tag("p.quiet", "What the last model call was sent") if sent else None
    shown = [title, tag("div.parts", sent[::-1]), recalled_items(last)]
    return [outcome(trace.spans[0]), call_tree(trace), shown]


async def _session_of(trace: Trace, variables: Mapping[str, object]) -> Session | None:
    """The trace's session, in whichever store among the notebook's variables holds the trace."""
    candidates = [*variables.values(), *(session.store for session in _sessions(variables))]
    for store in {value for value in candidates if isinstance(value, Store)}:
        with suppress(MultimodalKitError):  # one that is closed
            if session := await store.session_of(trace.id):
                return session
    return None


class _Previews:
    """Embeds the media of one output. Once the budget is spent, an asset gets only its caption."""

    def __init__(self, session: Session | None) -> None:
        self._assets, self._left = session.assets if session else None, _BUDGET
        self.renderer = MessageRenderer(self.key, self._assets, _CHARACTERS)
        self.shown: set[str] = set()

    async def key(self, key: str, view: View | None) -> Html:
        found = await self._find(key)
        if not isinstance(found, Asset):
            return found
        piece = html.piece_of(view)
        return html.joined([await self.asset(found), piece and tag("p.quiet", f"Only {piece}.")])

    async def asset(self, asset: Asset) -> Html:
        async def make() -> Derived:
            return Derived(await asset.process(partial(_preview, info=asset.info)))

        wanted = self._left > 0 and asset.key not in self.shown
        self.shown.add(asset.key)
        try:
            files = (await asset.derive("notebook", make)).pieces if wanted else ()
        except AssetNotFoundError:
            return html.deleted_notice(asset.key)
        except MultimodalKitError as error:
            return html.absent("unreadable", tag("code", asset.key), f": {error}")
        cut = (asset.info.duration or 0) > _SECONDS and any("audio" in f.mime_type for f in files)
        note = tag("small", f"The player has the first {_SECONDS} seconds.") if cut else None
        return tag("figure", self._embedded(files, asset.key), html.caption(asset.info), note)

    async def sent(self, item: Mapping[str, Any]) -> Html:
        """A preview of the first file that was sent of an asset."""
        key, found = tag("code", item["key"]), await self._find(item["key"])
        if item["form"] == "label":
            return html.absent("not-sent", key, f": {item['reason']}")
        if not isinstance(found, Asset):
            return found
        if item["form"] == "original":
            return await self.asset(found)
        kept = await found.derived(item["renditions"][0]) if item["renditions"] else None
        if not (kept and kept.pieces):
            return tag("figure", key, " ", html.badge("sent as text" if kept else "not captured"))
        first, more = kept.pieces[0], len(kept.pieces) - 1
        files = await asyncio.to_thread(_preview_of, first) if self._left > 0 else []
        facts = tag("small", html.measures(first), f", and {more} more" if more else None)
        return tag("figure", self._embedded(files, item["key"]), tag("figcaption", key, facts))

    async def _find(self, key: str) -> Asset | Html:
        assets = self._assets
        if assets is None or (key.startswith(LIBRARY_PREFIX) and assets.library is None):
            return tag("figure", html.badge(key))
        return (await assets.find([key])).get(key) or html.deleted_notice(key)

    def _embedded(self, files: Sequence[Attachment], name: str) -> Iterator[Html]:
        for file in files:
            self._left -= len(file.data)
            kind = file.mime_type.partition("/")[0]
            source = f"data:{file.mime_type};base64,{b64encode(file.data).decode()}"
            if kind == "image":
                yield tag("img", src=source, alt=name)
            else:
                yield tag(kind, src=source, controls=True, width=_SIDE, aria_label=name)


def _preview_of(file: Attachment) -> list[Attachment]:
    return _preview(BytesIO(file.data), media.inspect(BytesIO(file.data)))


def _preview(file: BinaryIO, info: Measures) -> list[Attachment]:
    """A short video as it is, or else a thumbnail, the start of the sound, or both."""
    if info.mime_type in ("video/mp4", "video/webm") and file.seek(0, SEEK_END) <= _SMALL_VIDEO:
        return [Attachment(media.strip_location(file, mime_type=info.mime_type), info.mime_type)]
    files = [*filter(None, [media.thumbnail(file, info, max_side=_SIDE)])]
    if info.kind == "audio" or info.has_audio:
        files.append(media.encode_audio(file, "audio/mpeg", seconds=(0, _SECONDS)))
    return files
