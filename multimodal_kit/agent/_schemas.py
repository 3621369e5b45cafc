"""Types that a model fills in: tool arguments and typed output.

Validation does two things beyond pydantic's. It turns keys into assets, and it maps each `Box` and
`Point` from the picture that the model was shown to the original.
"""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Self, get_args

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

from multimodal_kit.assets import Asset, AssetRegistry, ImageAsset
from multimodal_kit.assets.asset import KIND_KEYWORD
from multimodal_kit.errors import ConfigurationError, ToolError
from multimodal_kit.messages import Box, Kind, Point, Size

_SLACK = 0.05  # models overshoot an edge a little; more means they used other coordinates
_TINY = 16  # in a smaller image, a place within the first pixel may be meant


@dataclass(frozen=True)
class CoordinateMapper:
    images: Mapping[str, ImageAsset]
    shown_sizes: Mapping[str, Size]
    likely: Sequence[str]
    """The images that a place may be in when nothing says which."""

    @classmethod
    async def of(
        cls,
        registry: AssetRegistry,
        shown_sizes: Mapping[str, Size],
        current: Sequence[str],
        named: Mapping[str, Asset],
    ) -> Self:
        assets = {**await registry.find(shown_sizes), **named}
        images = {key: asset for key, asset in assets.items() if isinstance(asset, ImageAsset)}
        shown = [key for key in shown_sizes if key in images]
        return cls(images, shown_sizes, [key for key in shown if key in current] or shown)

    def to_original(self, place: Point | Box, beside: ImageAsset | None) -> None:
        """Change a place that was just validated, and that nothing else holds yet."""
        image = self._image(place.image, beside)
        shown = self._shown(image)
        xs, ys = (
            (("x",), ("y",)) if isinstance(place, Point) else (("left", "right"), ("top", "bottom"))
        )
        numbers = [getattr(place, name) for name in (*xs, *ys)]
        if (
            min(shown) > _TINY
            and max(numbers) <= 1
            and (len(numbers) > 2 or any(n % 1 for n in numbers))
        ):
            raise ToolError(f"Use {self._scale(shown)}, not fractions.")
        for names, seen, real in zip((xs, ys), shown, (image.width, image.height), strict=True):
            values = [getattr(place, name) for name in names]
            inside = isinstance(place, Point) or (values[0] < seen and values[1] > 0)
            if not (inside and all(-_SLACK <= value / seen <= 1 + _SLACK for value in values)):
                raise ToolError(f"That is outside {image.key}. Use {self._scale(shown)}.")
            for name, value in zip(names, values, strict=True):
                vars(place)[name] = min(max(value, 0), seen) * real / seen
        vars(place)["image"] = image.key

    def _image(self, key: str | None, beside: ImageAsset | None) -> ImageAsset:
        if key is not None and key in self.images:
            return self.images[key]
        if key is None and beside:
            return beside
        likely = [self.images[name] for name in self.likely]
        if key is None and len({(i.width, i.height, self._shown(i)) for i in likely}) == 1:
            return likely[-1]
        raise ToolError(
            f"Set `image` to the key of the image that is meant: {', '.join(self.images)}."
        )

    def _shown(self, image: ImageAsset) -> Size:
        """The size that the image's label gave."""
        unshown = self.shown_sizes.get("*", (image.width, image.height))
        return self.shown_sizes.get(image.key, unshown)

    def _scale(self, shown: Size) -> str:
        in_thousandths = "*" in self.shown_sizes
        return (
            "numbers from 0 to 1000" if in_thousandths else f"pixels within {shown[0]}x{shown[1]}"
        )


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


@dataclass(frozen=True)
class ValidationContext:
    """What the model had before it when it wrote."""

    assets: AssetRegistry
    shown_sizes: Mapping[str, Size]
    current_keys: Sequence[str] = ()


class Schema:
    def __init__(self, annotation: Any) -> None:
        self._adapter = TypeAdapter[Any](annotation)
        self.schema = self._adapter.json_schema(schema_generator=_NoTitles)
        kinds = _explain_keys(self.schema)
        self.asset_kinds = frozenset(get_args(Kind) if "asset" in kinds else kinds)
        """Of the assets that a value can hold."""

    async def load(self, data: object, seen: ValidationContext) -> tuple[Any, list[Asset]]:
        """The validated value and the assets in it. A `ToolError` tells the model what is wrong."""
        found = await seen.assets.find(_strings(data))
        misses: list[tuple[str, Kind | None]] = []

        def resolve(key: str, kind: Kind | None) -> Asset | None:
            asset = found.get(key.removeprefix("asset:"))
            if asset is None or kind not in (None, asset.kind):
                misses.append((key, kind))
            return asset

        context: dict[str, Any] = {"resolve_asset": resolve, "places": {}}
        try:
            value = self._adapter.validate_json(to_json(data), context=context)
        except ValidationError as error:
            hints = [await seen.assets.explain_missing(*miss) for miss in misses[:3]]
            raise ToolError(" ".join([_problems(error), *hints])) from error
        except Exception as error:  # pydantic lets a validator's KeyError and the like through
            raise ToolError(f"Invalid: {error!r}.") from error
        if context["places"]:
            places = await CoordinateMapper.of(
                seen.assets, seen.shown_sizes, seen.current_keys, found
            )
            _map_places(value, None, context["places"], places)
        return value, list(dict.fromkeys(_assets_in(value))) if found else []


def record(name: str, annotations: Mapping[str, Any]) -> Any:
    """The type of an object with just these fields, which validates to a dict."""
    make: Any = TypedDict
    return with_config(ConfigDict(extra="forbid"))(make(name, annotations))


def _explain_keys(schema: object) -> set[str]:
    """Say that a string is a key, after any words of the application's own. Returns the kinds."""
    kinds = set[str]()
    if isinstance(schema, dict) and isinstance(schema.get(KIND_KEYWORD), str):
        kinds.add(schema[KIND_KEYWORD])
        words = f"{schema.pop(KIND_KEYWORD)} key"
        schema["description"] = (
            f"{schema['description']} ({words})" if "description" in schema else words
        )
    return kinds.union(*map(_explain_keys, children(schema)))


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


def _strings(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data.removeprefix("asset:")
    for child in children(data):
        yield from _strings(child)


def _assets_in(value: object) -> Iterator[Asset]:
    if isinstance(value, Asset):
        yield value
    for child in children(value):
        yield from _assets_in(child)


def _map_places(
    value: Any, image: ImageAsset | None, written: Mapping[int, Any], places: CoordinateMapper
) -> None:
    """A place belongs to the first image beside it, or else beside what holds it."""
    if id(value) in written:
        return places.to_original(value, image)
    inside = children(value)
    beside = [
        x for child in inside for x in (child if isinstance(child, list | tuple) else [child])
    ]
    image = next((x for x in beside if isinstance(x, ImageAsset)), image)
    for child in inside:
        _map_places(child, image, written, places)
    return None


def _problems(error: ValidationError) -> str:
    lines = [
        f"{'.'.join(map(str, problem['loc'])) or 'value'}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors(include_url=False)[:_MAX_PROBLEMS]
    ]
    return f"Invalid: {'; '.join(lines)}."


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
