"""The names of assets in what a model writes: links, as `![alt](asset:KEY)`, and aliases."""

import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from multimodal_kit._tasks import maybe_await
from multimodal_kit.agent._run import Run
from multimodal_kit.agent._schemas import ValidationContext, strings_in
from multimodal_kit.agent.tools import Tool
from multimodal_kit.assets import Asset, AssetRegistry
from multimodal_kit.assets.keys import KEY
from multimodal_kit.errors import ToolError
from multimodal_kit.events import AssetReferenced, Event, TextDelta
from multimodal_kit.messages import ContentPart, GenerateRequest, GenerateResponse, ToolCallPart

_Path = tuple[str | int, ...]
_LINK = "sandbox:"
_MAX_ALT = 300
_LONGEST = _MAX_ALT + 120
_REFERENCE = re.compile(rf"!?\[([^\[\]\n]{{0,{_MAX_ALT}}})\]\(asset:(?://)?({KEY.pattern})\)")


async def find_references(
    text: str, assets: AssetRegistry, offset: int = 0
) -> list[AssetReferenced]:
    """The references in `text` whose keys resolve. A made-up key is left out."""
    matches = list(_REFERENCE.finditer(text))
    found = await assets.find(match[2] for match in matches)
    return [
        AssetReferenced(
            asset=found[m[2]].info, start=offset + m.start(), end=offset + m.end(), alt=m[1]
        )
        for m in matches
        if m[2] in found
    ]


async def replace_references(
    text: str, assets: AssetRegistry, address: Callable[[Asset], str | Awaitable[str]]
) -> str:
    """The text with each valid `asset:KEY` target replaced by `address(asset)`, such as a URL."""
    pieces, done = [], 0
    for reference in await find_references(text, assets):
        target: str = await maybe_await(address(await assets.get(reference.asset.key)))
        pieces += [text[done : text.rindex("](", 0, reference.end) + 2], target]
        done = reference.end - 1
    return "".join([*pieces, text[done:]])


class ReferenceScanner:
    """Finds references in streamed text, however they are split between deltas."""

    def __init__(self, assets: AssetRegistry) -> None:
        self._assets = assets
        self._pieces: list[str] = []
        self._offset = 0

    @property
    def length(self) -> int:
        """How many characters it has been fed."""
        return self._offset + sum(map(len, self._pieces))

    def feed(self, text: str) -> bool:
        """True if this delta may have completed a reference, so that `scan` is worth calling."""
        self._pieces.append(text)
        return ")" in text

    async def scan(self) -> list[AssetReferenced]:
        text = "".join(self._pieces)
        found = await find_references(text, self._assets, self._offset)
        done = max(len(text) - _LONGEST, found[-1].end - self._offset if found else 0)
        self._pieces = [text[done:]]
        self._offset += done
        return found


class LinkHold:
    """Holds streamed text back from its first `sandbox:` link on, until the answer is stored.

    The link then has an asset's key in its place, so the deltas still add up to the reply's text.
    """

    def __init__(self) -> None:
        self._passed = 0
        self._held = ""
        self._has_link = False

    async def events(self, source: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
        async with aclosing(source):
            async for event in source:
                if not isinstance(event, TextDelta):
                    yield event
                elif not self._has_link and (text := self._before_link(self._held + event.text)):
                    yield TextDelta(text=text)

    def _before_link(self, text: str) -> str:
        cut = text.find(f"{_LINK}/")
        self._has_link = cut >= 0
        if cut < 0:  # the text may end in the start of a link
            tails = range(max(len(text) - len(_LINK), 0), len(text) + 1)
            cut = next(at for at in tails if _LINK.startswith(text[at:]))
        self._held, self._passed = text[cut:], self._passed + cut
        return text[:cut]

    def rest(self, stored_text: str) -> str:
        """What is still to be passed on."""
        return stored_text[self._passed :] if self._has_link else self._held


async def with_keys(
    run: Run, request: GenerateRequest, response: GenerateResponse
) -> GenerateResponse:
    """The response with keys in place of the aliases that the model wrote.

    An alias can move. If history kept it, an old message would come to mean another file, and a call
    could be approved for one file and run on another.
    """
    parts, is_changed = list[ContentPart](), False
    for written in response.message.parts:
        part = written
        if (
            part.type == "tool_call"
            and (tool := run.tools.get(part.name))
            and tool.spec.takes_media
        ):
            seen = replace(run.validation_context(), shown_sizes=request.shown_sizes)
            part = await _call_with_keys(part, tool, seen)
        # Citations and signatures hold only for the text as it was written.
        elif part.type == "text" and "](asset:" in part.text and not (part.citations or part.echo):
            text = await replace_references(
                part.text, run.session.assets, lambda a: f"asset:{a.key}"
            )
            part = part if text == part.text else part.model_copy(update={"text": text})
        parts.append(part)
        is_changed |= part is not written
    if not is_changed:
        return response
    return replace(response, message=response.message.model_copy(update={"parts": tuple(parts)}))


async def _call_with_keys(call: ToolCallPart, tool: Tool, seen: ValidationContext) -> ToolCallPart:
    """A string is replaced only if the tool then receives the same, so plain text is left alone."""
    found = await seen.assets.find(strings_in(call.arguments))
    if not (keys := {name: asset.key for name, asset in found.items() if asset.key != name}):
        return call
    arguments = call.arguments
    with suppress(ToolError):  # the model is told when the call is run
        received, _ = await tool.parse(arguments, seen)
        for path, key in list(_places_of(keys, arguments, ())):
            changed = _replaced(arguments, path, key)
            with suppress(ToolError):
                arguments = (
                    changed if (await tool.parse(changed, seen))[0] == received else arguments
                )
    return call.model_copy(update={"arguments": arguments})


def _places_of(keys: Mapping[str, str], data: Any, path: _Path) -> Iterator[tuple[_Path, str]]:
    if isinstance(data, str) and (key := keys.get(data.removeprefix("asset:"))):
        yield path, key
    elif isinstance(data, dict | list):
        for step, child in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _places_of(keys, child, (*path, step))


def _replaced(data: Any, path: _Path, key: str) -> Any:
    if not path:
        return key
    copy = data.copy()
    copy[path[0]] = _replaced(data[path[0]], path[1:], key)
    return copy
