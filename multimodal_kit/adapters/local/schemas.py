"""JSON Schemas, narrowed and put in words for a model that only a grammar holds to them."""

import re
from collections.abc import Mapping
from typing import Any

_KEY_FIELD = re.compile(r"\b(image|audio|video|document|asset) key\b")


def with_known_keys(schema: Any, kinds: Mapping[str, str]) -> Any:
    """Limit each field that takes an asset's key to the keys of the right kind."""
    if isinstance(schema, list):
        return [with_known_keys(inner, kinds) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    if keys := _keys_for(schema, kinds):
        return {**schema, "enum": keys}
    return {name: with_known_keys(inner, kinds) for name, inner in schema.items()}


def lacks_asset(schema: Mapping[str, Any], kinds: Mapping[str, str]) -> bool:
    """Whether a required field takes a kind of asset that is not there."""
    fields = schema.get("properties", {})
    return any(_keys_for(fields.get(name), kinds) == [] for name in schema.get("required", ()))


def takes_just_one_of(schema: Mapping[str, Any], kinds: Mapping[str, str]) -> bool:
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
