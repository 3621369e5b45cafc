"""The string fields of a tool's schema and arguments, at any depth. Fields go by name."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any

Schema = dict[str, Any]


def string_fields(schema: Any) -> Iterator[tuple[str, Schema, Schema]]:
    """Each field that takes a string or a list of them: its name, its schema and the string's."""
    if isinstance(schema, dict):
        properties = schema.get("properties")
        for name, field in properties.items() if isinstance(properties, dict) else ():
            if string := _string_in(field):
                yield name, field, string
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        yield from string_fields(child)


async def replace_fields(
    value: Any, names: Collection[str], change: Callable[[str, Any], Awaitable[Any]], name: str = ""
) -> Any:
    """A copy of the arguments, in which `change` has had each value of the named fields."""
    if isinstance(value, Mapping):
        return {key: await replace_fields(item, names, change, key) for key, item in value.items()}
    if isinstance(value, list):
        return [await replace_fields(item, names, change, name) for item in value]
    return await change(name, value) if name in names and value is not None else value


def _string_in(field: Any) -> Schema | None:
    if not isinstance(field, dict) or "enum" in field or "const" in field:
        return None
    kinds = field.get("type")
    if "string" in (kinds if isinstance(kinds, list) else [kinds]):
        return field
    choices = [field.get("items"), *field.get("anyOf", ()), *field.get("oneOf", ())]
    return next(filter(None, map(_string_in, choices)), None)
