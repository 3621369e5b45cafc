"""Types that a model fills in: tool arguments and typed output.

Validation does two things beyond pydantic's. It turns keys into assets, and it maps each `Box` and
`Point` from the picture that the model was shown to the original, or binds it to a document's page.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from multimodal_kit.agent._places import CoordinateMapper
from multimodal_kit.assets import Asset, AssetRegistry, DocumentAsset, ImageAsset
from multimodal_kit.assets.asset import KIND_KEYWORD
from multimodal_kit.errors import ConfigurationError, ToolError
from multimodal_kit.events import PartialOutput
from multimodal_kit.messages import Kind, Size


@dataclass(frozen=True)
class ValidationContext:
    """What the model had before it when it wrote."""

    assets: AssetRegistry
    shown_sizes: Mapping[str, Size]
    current_keys: Sequence[str] = ()
    documents: Sequence[str] = ()
    """The keys of all the conversation's documents."""
    deps: Any = None
    """The run's. A pydantic validator finds it in `info.context["deps"]`."""
    withdrawn_keys: Set[str] = frozenset()
    """Of assets that were refused, which a model cannot bring back by naming them."""


_MAX_PROBLEMS = 8


class _NoTitles(GenerateJsonSchema):
    """Titles repeat names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        generated = super().generate(schema, mode)
        for definition in [generated, *generated.get("$defs", {}).values()]:
            definition.pop("title", None)
        return generated


class Schema:
    def __init__(self, annotation: Any) -> None:
        self._adapter = TypeAdapter[Any](annotation)
        self.schema = self._adapter.json_schema(schema_generator=_NoTitles)
        kinds = explain_keys(self.schema)
        self.asset_kinds = frozenset(get_args(Kind) if "asset" in kinds else kinds)
        """Of the assets that a value can hold."""

    async def load(self, data: object, seen: ValidationContext) -> tuple[Any, list[Asset]]:
        """The validated value and the assets in it. A `ToolError` tells the model what is wrong."""
        found = await seen.assets.find(strings_in(data))
        misses: list[tuple[str, Kind | None]] = []

        def resolve(key: str, kind: Kind | None) -> Asset | None:
            asset = found.get(key.removeprefix("asset:"))
            if asset is None or kind not in (None, asset.kind):
                misses.append((key, kind))
            return asset

        context: dict[str, Any] = {"resolve_asset": resolve, "places": {}, "deps": seen.deps}
        try:
            value = self._adapter.validate_json(to_json(data), context=context)
        except ValidationError as error:
            hints = [await seen.assets.explain_missing(*miss) for miss in misses[:3]]
            raise ToolError(" ".join([_problems(error), *hints])) from error
        except Exception as error:  # pydantic lets a validator's KeyError and the like through
            raise ToolError(f"Invalid: {error!r}.") from error
        if context["places"]:
            known = {**await seen.assets.find([*seen.shown_sizes, *seen.documents]), **found}
            places = CoordinateMapper(known, seen.shown_sizes, seen.current_keys, seen.documents)
            _map_places(value, (), context["places"], places)
        assets = list(dict.fromkeys(_assets_in(value))) if found else []
        if refused := [asset.key for asset in assets if asset.key in seen.withdrawn_keys]:
            raise ToolError(f"{refused[0]} was refused by moderation, and cannot be used.")
        return value, assets


def record(name: str, annotations: Mapping[str, Any]) -> Any:
    """The type of an object with just these fields, which validates to a dict."""
    make: Any = TypedDict
    return with_config(ConfigDict(extra="forbid"))(make(name, annotations))


def explain_keys(schema: object) -> set[str]:
    """Say that a string is a key, after any words of the application's own. Returns the kinds."""
    kinds = set[str]()
    if isinstance(schema, dict) and isinstance(schema.get(KIND_KEYWORD), str):
        kinds.add(schema[KIND_KEYWORD])
        words = f"{schema.pop(KIND_KEYWORD)} key"
        schema["description"] = (
            f"{schema['description']} ({words})" if "description" in schema else words
        )
    return kinds.union(*map(explain_keys, children(schema)))


def children(value: object) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | deque | ValuesView):
        return list(value)
    if isinstance(value, BaseModel):
        return list(value.__dict__.values())
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value)]
    return ()


def strings_in(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data.removeprefix("asset:")
    for child in children(data):
        yield from strings_in(child)


def _assets_in(value: object) -> Iterator[Asset]:
    if isinstance(value, Asset):
        yield value
    for child in children(value):
        yield from _assets_in(child)


def _map_places(
    value: Any, near: Sequence[Asset], written: Mapping[int, Any], places: CoordinateMapper
) -> None:
    """`near` has the images and documents beside what holds the value, the nearest first."""
    if id(value) in written:
        return places.to_original(value, near)
    inside = children(value)
    beside = [
        x for child in inside for x in (child if isinstance(child, list | tuple) else [child])
    ]
    near = [x for x in beside if isinstance(x, ImageAsset | DocumentAsset)] or near
    for child in inside:
        _map_places(child, near, written, places)
    return None


def _problems(error: ValidationError) -> str:
    lines = [
        f"{'.'.join(map(str, problem['loc'])) or 'value'}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors(include_url=False)[:_MAX_PROBLEMS]
    ]
    return f"Invalid: {'; '.join(lines)}."


_EVERY_DELTA = 1000  # characters; past them, parsing at each delta would take quadratic time
_JSON_START = re.compile(r"\A\s*(?=[{\[\"\d])|```(?:json)?\s*")
_CODE_BLOCK = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Output:
    def __init__(self, annotation: Any) -> None:
        try:
            self._shape = Schema(annotation)
        except PydanticUserError as error:
            raise ConfigurationError(
                f"The output_type {annotation!r} has no JSON Schema. Use JSON types, pydantic "
                "models, dataclasses or asset types."
            ) from error
        # Providers take only an object with named fields at the top.
        self._wrapped = "properties" not in self._shape.schema
        if self._wrapped:
            self._shape = Schema(record("Output", {"value": annotation}))
        self.schema = self._shape.schema

    async def load(self, text: str, seen: ValidationContext) -> Any:
        """A `ToolError` tells the model what is wrong."""
        block = None if text.lstrip().startswith(("{", "[")) else _CODE_BLOCK.search(text)
        try:
            data = from_json(block[1] if block else text)
        except ValueError as error:
            raise ToolError(f"That is not JSON: {error}.") from error
        if self._wrapped and not (isinstance(data, dict) and data.keys() == {"value"}):
            data = {"value": data}
        value, _ = await self._shape.load(data, seen)
        return value["value"] if self._wrapped else value

    def so_far(self, text: str) -> Any:
        """The JSON values in the start of an answer, or `None` if there are none yet."""
        if (start := _JSON_START.search(text)) is None:
            return None
        try:
            data = from_json(text[start.end() :], allow_partial="trailing-strings")
        except ValueError:
            return None
        if self._wrapped and isinstance(data, dict) and data.keys() <= {"value"}:
            return data.get("value")
        return data


class PartialReader:
    """Follows one attempt at a typed output as it streams."""

    def __init__(self, output: Output, attempt: int) -> None:
        self._output, self._attempt = output, attempt
        self._pieces: list[str] = []
        self._length = self._parsed = 0
        self._last: Any = None

    def feed(self, text: str) -> list[PartialOutput]:
        self._pieces.append(text)
        self._length += len(text)
        is_due = self._length < _EVERY_DELTA or self._length > self._parsed * 1.02
        return self.flush() if is_due else []

    def flush(self) -> list[PartialOutput]:
        """An event, if the output has grown since the last."""
        self._pieces, self._parsed = ["".join(self._pieces)], self._length
        value = self._output.so_far(self._pieces[0])
        if value is None or value == self._last:
            return []
        self._last = value
        return [PartialOutput(output=value, attempt=self._attempt)]
