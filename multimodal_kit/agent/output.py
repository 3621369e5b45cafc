"""A typed result from the model's last words."""

import re
from typing import Any

from pydantic import PydanticUserError
from pydantic_core import from_json

from multimodal_kit.agent.shapes import Scene, Shape, record
from multimodal_kit.errors import ConfigurationError, ToolError

_CODE_BLOCK = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Output:
    def __init__(self, annotation: Any) -> None:
        try:
            self._shape = Shape(annotation)
        except PydanticUserError as error:
            raise ConfigurationError(
                f"The output_type {annotation!r} has no JSON Schema. Use JSON types, pydantic "
                "models, dataclasses or asset types."
            ) from error
        # Providers take only an object with named fields at the top.
        self._wrapped = "properties" not in self._shape.schema
        if self._wrapped:
            self._shape = Shape(record("Output", {"value": annotation}))
        self.schema = self._shape.schema

    async def load(self, text: str, scene: Scene) -> Any:
        """A `ToolError` tells the model what is wrong."""
        block = None if text.lstrip().startswith(("{", "[")) else _CODE_BLOCK.search(text)
        try:
            data = from_json(block[1] if block else text)
        except ValueError as error:
            raise ToolError(f"That is not JSON: {error}.") from error
        if self._wrapped and not (isinstance(data, dict) and data.keys() == {"value"}):
            data = {"value": data}
        value, _ = await self._shape.load(data, scene)
        return value["value"] if self._wrapped else value
