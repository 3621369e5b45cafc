"""Types that a model fills in: their schemas, and validation that resolves keys and places."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json
from typing_extensions import TypedDict

from multimodal_kit.agent.places import Places
from multimodal_kit.assets import Asset, AssetRegistry, ImageAsset
from multimodal_kit.assets.asset import KIND_KEYWORD
from multimodal_kit.errors import ToolError
from multimodal_kit.messages import Kind, Size

_MAX_PROBLEMS = 8


class _NoTitles(GenerateJsonSchema):
    """Titles repeat names, and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def generate(self, schema: Any, mode: Any = "validation") -> dict[str, Any]:
        generated = super().generate(schema, mode)
        for definition in [generated, *generated.get("$defs", {}).values()]:
            definition.pop("title", None)
        _explain_keys(generated)
        return generated


@dataclass(frozen=True)
class Scene:
    """What the model had before it when it wrote."""

    assets: AssetRegistry
    shown_sizes: Mapping[str, Size]
    current_keys: Sequence[str] = ()


class Shape:
    def __init__(self, annotation: Any) -> None:
        self._adapter = TypeAdapter[Any](annotation)
        self.schema = self._adapter.json_schema(schema_generator=_NoTitles)

    async def load(self, data: object, scene: Scene) -> tuple[Any, list[Asset]]:
        """The validated value and the assets in it. A `ToolError` tells the model what is wrong."""
        found = await scene.assets.find(_strings(data))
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
            hints = [await scene.assets.explain_missing(*miss) for miss in misses[:3]]
            raise ToolError(" ".join([_problems(error), *hints])) from error
        except Exception as error:  # pydantic lets a validator's KeyError and the like through
            raise ToolError(f"Invalid: {error!r}.") from error
        if context["places"]:
            places = await Places.of(scene.assets, scene.shown_sizes, scene.current_keys, found)
            _map_places(value, None, context["places"], places)
        return value, list(dict.fromkeys(_assets_in(value))) if found else []


def record(name: str, annotations: Mapping[str, Any]) -> Any:
    """The type of an object with just these fields, which validates to a dict."""
    make: Any = TypedDict
    return with_config(ConfigDict(extra="forbid"))(make(name, annotations))


def _explain_keys(schema: object) -> None:
    """Say that a string is a key, after any words of the application's own."""
    if isinstance(schema, dict) and isinstance(schema.get(KIND_KEYWORD), str):
        words = f"{schema.pop(KIND_KEYWORD)} key"
        schema["description"] = (
            f"{schema['description']} ({words})" if "description" in schema else words
        )
    for child in children(schema):
        _explain_keys(child)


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
    value: Any, image: ImageAsset | None, written: Mapping[int, Any], places: Places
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
