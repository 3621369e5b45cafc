"""Putting keys in place of the aliases that a model wrote, before its message is stored.

An alias can move. If history kept it, an old message would come to mean another file, and a call
could be approved for one file and run on another.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from multimodal_kit.agent._references import replace_references
from multimodal_kit.agent._run import Run
from multimodal_kit.agent._schemas import ValidationContext, strings_in
from multimodal_kit.agent.tools import Tool
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import ContentPart, GenerateRequest, GenerateResponse, ToolCallPart

_Path = tuple[str | int, ...]


async def with_keys(
    run: Run, request: GenerateRequest, response: GenerateResponse
) -> GenerateResponse:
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
