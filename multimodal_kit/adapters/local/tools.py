"""Tool calls from a model whose chat template would drop the tools without a word.

`GuidedCall` makes a call in two steps that a small model can manage. First a tool is chosen: by the
model from a list, or for the smallest by `ToolMatcher`, which compares embeddings. Then the model
writes the arguments under a grammar, in which an asset parameter can only be a key that exists.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import mul
from typing import Any

from multimodal_kit.adapters.local.prompt import (
    asset_kinds,
    escape_control_tokens,
    plain_messages,
    plain_turns,
)
from multimodal_kit.errors import ConfigurationError
from multimodal_kit.messages import (
    GenerateRequest,
    GenerateResponse,
    Message,
    TextPart,
    ToolCallPart,
    ToolSpec,
)
from multimodal_kit.protocols import Embedder, ModelAdapter
from multimodal_kit.usage import Usage

_KEY_FIELD = re.compile(r"\b(image|audio|video|document|asset) key\b")
_LEAST_SIMILARITY = 0.2
_BENEFIT_OF_DOUBT = 0.1  # short everyday sentences resemble each other more than a description
_NEEDS_NO_TOOL = (
    "Hi there, how are you?",
    "Great, thank you.",
    "What does the photo show?",
    "Describe this picture.",
    "What colour is the car?",
    "How many things are in the image?",
    "What does the text in the image say?",
)
_NEXT_STEP = re.compile(r"(?:[,.;]|\band)\s+then\b,?", re.I)
_NO_TOOL = "no tool"
# A tool, its fields, a request and the right arguments, for a tiny model to imitate.
_EXAMPLES: Sequence[tuple[str, str, str, dict[str, Any]]] = (
    (
        "find_flight: Search for flights.",
        "destination, passengers",
        "Two of us need to get to Rome",
        {"destination": "Rome", "passengers": 2},
    ),
    (
        "translate: Translate text.",
        "text, language",
        "How do you say good night in German?",
        {"text": "good night", "language": "German"},
    ),
    (
        "add_border: Frame an image.",
        "image (scan_7), color, width",
        "Give it a 12 pixel orange frame",
        {"image": "scan_7", "color": "orange", "width": 12},
    ),
)


def forced_tools(request: GenerateRequest) -> Sequence[ToolSpec]:
    """The tools of which `tool_choice` demands one; empty when it demands nothing."""
    choice = request.settings.tool_choice
    if choice in (None, "auto", "none"):
        return ()
    tools = [tool for tool in request.tools if choice in (tool.name, "required")]
    if not tools:
        names = ", ".join(tool.name for tool in request.tools) or "none"
        raise ConfigurationError(
            f"tool_choice is {choice!r}, but the request's tools are: {names}."
        )
    return tools


class ToolMatcher:
    """Chooses a tool by the meaning of its description, for a model too small to choose."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._known: dict[str, Sequence[float]] = {}

    async def choose(
        self, words: str, tools: Sequence[ToolSpec], *, required: bool
    ) -> ToolSpec | None:
        """The tool nearest in meaning to `words`, unless none is near and none is `required`."""
        summaries = [_summary(tool) for tool in tools]
        vectors = await self._vectors([words, *summaries, *_NEEDS_NO_TOOL])
        nearness = {text: sum(map(mul, vectors[words], vectors[text])) for text in vectors}
        best = max(summaries, key=nearness.__getitem__)
        chat = max(nearness[text] for text in _NEEDS_NO_TOOL)
        if required or nearness[best] >= max(_LEAST_SIMILARITY, chat - _BENEFIT_OF_DOUBT):
            return tools[summaries.index(best)]
        return None

    async def _vectors(self, texts: Sequence[str]) -> dict[str, Sequence[float]]:
        """Only the last call's vectors are kept; the next usually has the same tools."""
        known = self._known
        missing = [text for text in texts if text not in known]
        fresh = dict(zip(missing, (await self._embedder.embed(missing)).vectors, strict=True))
        self._known = {text: known.get(text) or fresh[text] for text in texts}
        return self._known


class GuidedCall:
    """One round: choose a tool, then have the model fill in its arguments under a grammar.

    A message gets one call for each of its steps ("crop it, then tint it") and none after a
    failure, so calls cannot loop. Without a `matcher`, the model chooses.
    """

    def __init__(
        self, chat: ModelAdapter, request: GenerateRequest, matcher: ToolMatcher | None
    ) -> None:
        self._chat, self._request, self._matcher = chat, request, matcher
        self._turn = plain_turns(request.messages)[-1]
        self._kinds = asset_kinds(request.messages, "")
        self.usage = Usage.zero()

    async def run(self) -> GenerateResponse | None:
        """The response that calls a tool, or `None` when it is time to answer."""
        forced = forced_tools(self._request)
        tools = [t for t in forced or self._request.tools if self._is_possible(t)] or forced
        if not tools:
            return None
        steps = [step.strip() for step in _NEXT_STEP.split(self._turn.words)]
        done = len(self._turn.calls)
        if forced:
            step = steps[min(done, len(steps) - 1)]
            return await self._call(
                step, await self._choose(step, tools, required=True) or tools[0]
            )
        if self._turn.failed or done >= len(steps):
            return None
        # The plan is made afresh, as a step that needed no tool has left no call to count.
        plan = [(step, await self._choose(step, tools, required=False)) for step in steps if step]
        left = [(step, tool) for step, tool in plan if tool][done:]
        return await self._call(*left[0]) if left else None

    def _is_possible(self, tool: ToolSpec) -> bool:
        return not _lacks_asset(tool.parameters, self._kinds)

    async def _choose(
        self, step: str, tools: Sequence[ToolSpec], *, required: bool
    ) -> ToolSpec | None:
        if required and len(tools) == 1:
            return tools[0]
        if self._matcher:
            return await self._matcher.choose(step, tools, required=required)
        names = [tool.name for tool in tools] + [_NO_TOOL] * (not required)
        menu = "\n".join(f"{tool.name}: {tool.description}" for tool in tools)
        question = f'\nTools:\n{menu}\nWhich of {json.dumps(names)} is needed for "{step}"?'
        schema = {"type": "object", "properties": {"tool": {"enum": names}}, "required": ["tool"]}
        answer = await self._ask(plain_messages(self._request.messages, question), schema)
        name = (_parsed(answer.message.text) or {}).get("tool")
        return next((tool for tool in tools if tool.name == name), None)

    async def _call(self, step: str, tool: ToolSpec) -> GenerateResponse:
        schema = with_known_keys(tool.parameters, self._candidates(step, tool))
        text, cut_off = "{}", False
        if schema.get("properties"):
            answer = await self._ask(self._argument_prompt(step, tool, schema), schema)
            text, cut_off = answer.message.text, answer.finish_reason == "length"
        arguments = _parsed(text)
        call = ToolCallPart(
            id=f"call_{os.urandom(12).hex()}",
            name=tool.name,
            arguments=arguments or {},
            malformed=text if arguments is None else None,
        )
        return GenerateResponse(
            Message.assistant(call),
            finish_reason="length" if cut_off else "tool_calls",
            usage=self.usage,
            model=self._chat.id,
            measures_request=False,
        )

    def _candidates(self, step: str, tool: ToolSpec) -> dict[str, str]:
        """A tiny model often passes over the asset that the user named, so it gets no other."""
        named = asset_kinds(self._request.messages, step, only_named=True)
        if self._matcher and _takes_just_one_of(tool.parameters, named):
            return named
        return asset_kinds(self._request.messages, step)

    def _argument_prompt(
        self, step: str, tool: ToolSpec, schema: Mapping[str, Any]
    ) -> list[Message]:
        task = _task(f"{tool.name}: {tool.description}", describe_fields(schema), step)
        if not self._matcher:
            return plain_messages(self._request.messages, f"\n{task}")
        # A tiny model copies well from one short example after another, and badly from a history.
        messages = []
        for summary, fields, words, arguments in _EXAMPLES:
            messages += [
                Message.user(_task(summary, fields, words)),
                Message.assistant(json.dumps(arguments)),
            ]
        read = [part.text for part in self._turn.context if isinstance(part, TextPart)]
        return [*messages, Message.user(escape_control_tokens("\n".join([*read, task])))]

    async def _ask(
        self, messages: Sequence[Message], schema: Mapping[str, Any]
    ) -> GenerateResponse:
        settings = replace(self._request.settings, tool_choice=None, stop=(), temperature=0)
        shown = {part.key for message in messages for part in message.media}
        media = {key: item for key, item in self._request.media.items() if key in shown}
        request = GenerateRequest(messages, media, settings=settings, output_schema=schema)
        response = await self._chat.generate(request)
        self.usage += response.usage
        return response


def _task(summary: str, fields: str, words: str) -> str:
    return f"Tool {summary}\nArguments: {fields}\nRequest: {words}\nGive the arguments as JSON."


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _summary(tool: ToolSpec) -> str:
    return f"{tool.name.replace('_', ' ')}: {tool.description}"


def with_known_keys(schema: Any, kinds: Mapping[str, str]) -> Any:
    """Limit each field that takes an asset's key to the keys of the right kind."""
    if isinstance(schema, list):
        return [with_known_keys(inner, kinds) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    if keys := _keys_for(schema, kinds):
        return {**schema, "enum": keys}
    return {name: with_known_keys(inner, kinds) for name, inner in schema.items()}


def _lacks_asset(schema: Mapping[str, Any], kinds: Mapping[str, str]) -> bool:
    """Whether a required field takes a kind of asset that is not there."""
    fields = schema.get("properties", {})
    return any(_keys_for(fields.get(name), kinds) == [] for name in schema.get("required", ()))


def _takes_just_one_of(schema: Mapping[str, Any], kinds: Mapping[str, str]) -> bool:
    """Whether it has a single place for an asset, which one of `kinds` can fill."""
    fits = any(_keys_for(field, kinds) for field in schema.get("properties", {}).values())
    return fits and len(_KEY_FIELD.findall(str(schema))) == 1


def describe_fields(schema: Mapping[str, Any]) -> str:
    """For example `city (its English name), unit (C or F)`."""
    described = []
    for name, field in schema.get("properties", {}).items():
        hints = field if isinstance(field, Mapping) else {}
        hint = " or ".join(map(str, hints.get("enum", ()))) or hints.get("description")
        described.append(f"{name} ({hint})" if hint else name)
    return ", ".join(described)


def _keys_for(field: Any, kinds: Mapping[str, str]) -> list[str] | None:
    if not isinstance(field, Mapping) or field.get("type") != "string" or "enum" in field:
        return None
    wanted = _KEY_FIELD.search(field.get("description", ""))
    return [key for key, kind in kinds.items() if wanted[1] in (kind, "asset")] if wanted else None
